//! A driver for each engine.

mod llama_gaps;
mod llama_server;
mod llama_slots;
mod openai;
mod sglang;
mod sglang_port;
mod sglang_rerank;
#[cfg(test)]
mod sglang_tests;
mod vllm;
mod vllm_adapters;
mod vllm_plugin;

use std::sync::Arc;

use aloft_types::EngineKind;
use tokio::process::Command;

use crate::driver::{Driver, Setup};

/// The operator's `command`, then the flags that aloft needs, then the operator's `args`. And the driver for it.
pub fn prepare(setup: &Setup<'_>) -> Result<(Command, Arc<dyn Driver>), String> {
    let settings = &setup.launch.settings;
    let (program, arguments) = settings.command.split_first().ok_or("its `command` is empty")?;
    let mut command = Command::new(program);
    let gpus: Vec<&str> = setup.gpus.iter().map(|gpu| gpu.id.as_str()).collect();
    command.args(arguments).env("CUDA_VISIBLE_DEVICES", gpus.join(","));
    let driver: Arc<dyn Driver> = match settings.kind {
        EngineKind::Vllm => Arc::new(vllm::Vllm::prepare(setup, &mut command)?),
        EngineKind::Sglang => Arc::new(sglang::Sglang::prepare(setup, &mut command)?),
        EngineKind::LlamaServer => Arc::new(llama_server::LlamaServer::prepare(setup, &mut command)?),
    };
    command.args(&settings.args).envs(&settings.env);
    if settings.kind == EngineKind::Vllm {
        vllm_plugin::make_importable(setup, &mut command)?;
    }
    Ok((command, driver))
}
