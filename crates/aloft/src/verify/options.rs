//! The flags of `aloft verify`.

use std::path::PathBuf;

use aloft_registry::{parse_name, parse_rate, parse_url};
use aloft_types::{HourlyRate, KvPrecision, Precision};

use super::report::Limits;

#[derive(clap::Args)]
pub struct Options {
    /// Any name in the registry, a hub id, a folder or a GGUF file. An adapter is compared with its base
    pub model: String,
    /// JSON lines or CSV with `prompt` and, if you have them, `expected` answers; or a prompt on each line [default: a small sample]
    #[arg(long, value_name = "FILE")]
    pub prompts: Option<PathBuf>,
    /// Try this other model in its place, at that model's own precision
    #[arg(long, value_name = "OTHER")]
    pub against: Option<String>,
    /// The precisions to try [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_name::<Precision>)]
    pub precision: Vec<Precision>,
    /// Those of the KV cache to try with each, such as auto,q8 [default: the model's own]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_name::<KvPrecision>)]
    pub kv_precision: Vec<KvPrecision>,
    /// The longest answer
    #[arg(long, value_name = "N", default_value_t = 48, value_parser = clap::value_parser!(u16).range(1..=4096))]
    pub max_tokens: u16,
    /// What this machine costs an hour [default: the embedded pool's price]
    #[arg(long, value_name = "USD", value_parser = parse_rate)]
    pub hourly_usd: Option<HourlyRate>,
    /// The gateway, for a model that only it can run [default: the one that is running on the data_dir]
    #[arg(long, value_parser = parse_url)]
    pub url: Option<String>,
    #[command(flatten)]
    pub limits: Limits,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}
