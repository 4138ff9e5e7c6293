//! The flags of `aloft gpu-check`.

use std::path::PathBuf;
use std::time::Duration;

use aloft_registry::{parse_duration, parse_name};
use aloft_types::{Device, Precision};
use anyhow::{Result, bail};

#[derive(clap::Args)]
pub struct Options {
    /// cuda:N for another card, or cpu
    #[arg(long, value_name = "NAME", default_value = "cuda:0")]
    pub(super) device: Device,
    /// Of the model shaped like Llama-3-8B, which takes 2 GB of $TMPDIR and 0.44 GB a layer. 0 times the tiny one instead
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u8).range(..=128))]
    pub(super) layers: u8,
    /// Any of q4, q8 and bf16
    #[arg(long, value_name = "LIST", default_value = "bf16,q8,q4", value_delimiter = ',', value_parser = parse_precision)]
    pub(super) precision: Vec<Precision>,
    /// The batch sizes to time
    #[arg(long, value_name = "LIST", default_value = "1,16,64,256", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub(super) sequences: Vec<u16>,
    /// The length of each timed prompt, and so of the context in decoding
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u16).range(1..=8_000))]
    pub(super) prompt_tokens: u16,
    /// Launch every kernel by itself
    #[arg(long)]
    pub(super) no_cuda_graphs: bool,
    /// PyTorch's attention and transformers are timed too, if this Python has them
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    pub(super) python: PathBuf,
    /// Run only these parts [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub(super) only: Vec<Part>,
    /// Write the timed model to this folder and keep it, for `aloft serve --model`. A later check reuses it
    #[arg(long, value_name = "DIR")]
    pub(super) keep_model: Option<PathBuf>,
    /// For the whole check. One stage may take a third of it [default: 5min on a GPU, and 24h on a CPU]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub(super) time_limit: Option<Duration>,
    /// Print the result as JSON
    #[arg(long)]
    pub(super) json: bool,
    /// How the check has a process run one stage
    #[arg(long, hide = true)]
    pub(super) stage: Option<String>,
}

/// In the order in which they run.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Part {
    /// Each kernel against the plain path
    Kernels,
    /// Whole models against the CPU
    Logits,
    /// Products and attention alone, and PyTorch's attention
    Timings,
    /// Prefill and decode through the engine
    Speeds,
    /// Requests to `aloft serve`
    Serve,
    /// The same speeds from transformers
    Transformers,
}

impl Options {
    /// One device. The check never settles for the CPU.
    pub(super) fn device(&self) -> Device {
        match self.device {
            Device::Auto | Device::Cuda(None) => Device::Cuda(Some(0)),
            device => device,
        }
    }

    pub(super) fn includes(&self, part: Part) -> bool {
        self.only.is_empty() || self.only.contains(&part)
    }
}

fn parse_precision(text: &str) -> Result<Precision> {
    match parse_name(text) {
        Ok(precision @ (Precision::Q4 | Precision::Q8 | Precision::Bf16)) => Ok(precision),
        _ => bail!("the GPU's kernels run q4, q8 and bf16"),
    }
}
