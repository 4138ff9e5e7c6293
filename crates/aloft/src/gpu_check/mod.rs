//! `aloft gpu-check`: whether the kernels are right on this GPU, how much of it they use, and whether it serves.
//!
//! Time on a GPU is dear. So the cheap stages come first, each stage has a process of its own, and every result is
//! printed as it comes: a kernel that crashes or hangs loses nothing else.

mod options;
mod order;
mod process;
mod random_model;
mod report;
mod serving;
mod stage;
mod text;
mod timings;
mod trials;

use anyhow::{Result, ensure};
use serde_json::json;

pub use options::Options;

use crate::signals::Signals;
use crate::{block_on, logging, output};

pub fn run(options: &Options) -> Result<()> {
    if let Some(stage) = &options.stage {
        let _flush_logs = logging::start(Some(logging::LogFormat::Text));
        return stage::run(options, serde_json::from_str(stage)?);
    }
    let runner = order::runner(options)?;
    let is_interrupted = block_on(async {
        // Dropping the check kills its processes, and removes its gigabytes of files.
        let mut signals = Signals::new()?;
        tokio::select! {
            outcome = order::check(options, &runner) => outcome.map(|()| false),
            () = signals.next() => Ok(true),
        }
    })?;
    if is_interrupted {
        runner.publish(json!({ "problems": ["in the whole check: a signal stopped it"] }));
    }
    let report = runner.report.into_inner().finish();
    if options.json { output::print_json(&report) } else { output::print(&text::render(&report)) }?;
    if is_interrupted {
        std::process::exit(130);
    }
    ensure!(report["ok"] == true, "the check failed on {}", options.device);
    Ok(())
}
