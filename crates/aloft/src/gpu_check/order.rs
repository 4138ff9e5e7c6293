//! The stages of the check, from cheap to dear.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use aloft_models::gpu::Operation;
use aloft_models::gpu::check::TOLERANCE;
use aloft_models::{AVOID_VARIABLE, Processor};
use aloft_types::{Device, Named, Precision};
use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use super::options::{Options, Part};
use super::process::Runner;
use super::random_model::{RandomModel, Shape};
use super::serving;
use super::stage::{self, Stage};
use super::timings::{ATTENTION_CASES, HEADS};
use super::trials::DECODE_TOKENS;
use crate::machine;
use crate::output::{cell, items};

const GPU_TIME_LIMIT: Duration = Duration::from_secs(5 * 60);
const CPU_TIME_LIMIT: Duration = Duration::from_secs(24 * 60 * 60);
/// These stages are not timed, and most of each is the start of CUDA.
const KERNELS_AT_ONCE: usize = 4;

struct Check<'a> {
    options: &'a Options,
    runner: &'a Runner,
    /// By name. Later stages do without the operations that have failed.
    avoided: Vec<&'static str>,
}

/// It is an error only if the device cannot be used at all.
pub fn runner(options: &Options) -> Result<Runner> {
    let usual_limit = match stage::processor(options)? {
        Processor::Metal => bail!("Metal runs the plain candle path, and has no kernels to check"),
        Processor::Cuda(_) => GPU_TIME_LIMIT,
        Processor::Cpu(_) => CPU_TIME_LIMIT,
    };
    Ok(Runner::new(options.time_limit.unwrap_or(usual_limit)))
}

/// The findings are left in the runner's report.
pub async fn check(options: &Options, runner: &Runner) -> Result<()> {
    let avoided = machine::unwanted_operations(!options.no_cuda_graphs)?.into_iter().map(Named::name).collect();
    let mut check = Check { options, runner, avoided };
    let is_gpu = options.device() != Device::Cpu;
    let scratch = TempDir::with_prefix("aloft-gpu-check-").context("cannot make a folder; set TMPDIR")?;
    let shape = if options.layers == 0 { Shape::Tiny } else { Shape::Llama8b(options.layers) };
    let timed = RandomModel::new(shape, options.keep_model.clone().unwrap_or(scratch.path().join("timed")));
    let about = json!({ "model": shape.name(), "layers": shape.layers(), "prompt_tokens": options.prompt_tokens });
    runner.report.borrow_mut().add(json!({ "timed": about }));
    runner.is_serving_to_come.set(options.includes(Part::Serve));

    check.stage("device", &Stage::Device).await;
    if is_gpu && options.includes(Part::Kernels) {
        check.kernels().await;
    }
    if options.includes(Part::Logits) {
        for shape in [Shape::Tiny, Shape::TinyMixture] {
            let model = RandomModel::new(shape, scratch.path().join(shape.name()));
            if check.write(&model).await {
                check.logits(&model).await;
            }
        }
    }
    if is_gpu && options.includes(Part::Timings) {
        check.timings().await;
    }
    let uses_model = [Part::Logits, Part::Speeds, Part::Serve, Part::Transformers].map(|part| options.includes(part));
    if (uses_model.contains(&true) || options.keep_model.is_some()) && check.write(&timed).await {
        check.large_model(&timed, &scratch.path().join("data")).await;
    }
    Ok(())
}

impl Check<'_> {
    async fn kernels(&mut self) {
        let is_wanted = |name: &&str| !self.avoided.contains(name);
        let check = async |name: &'static str| {
            let outcome = self.try_stage(&format!("kernel {name}"), &Stage::Kernel(name.into())).await;
            if let Err(error) = outcome {
                let problem = format!("{error:#}");
                let finding = json!({ "operation": name, "error": null, "problem": problem, "tolerance": TOLERANCE, "ok": false });
                self.runner.publish(json!({ "kernels": [finding] }));
            }
        };
        let names = Operation::names();
        futures_util::stream::iter(names.iter().copied().filter(is_wanted))
            .for_each_concurrent(KERNELS_AT_ONCE, check)
            .await;

        let report = self.runner.report.borrow();
        let failures = || items(&report.0["kernels"]).filter(|finding| finding["ok"] != true);
        self.avoided
            .extend(names.iter().filter(|&&name| failures().any(|finding| cell(&finding["operation"]) == name)));
    }

    async fn logits(&self, model: &RandomModel) {
        for &precision in &self.options.precision {
            let name = format!("logits of {} at {}", model.shape.name(), precision.name());
            self.stage(&name, &Stage::Logits(model.clone(), precision)).await;
        }
    }

    async fn timings(&self) {
        self.stage("attention", &Stage::Attention).await;
        self.stage("products", &Stage::Products).await;
        self.peer("pytorch", json!({ "heads": [HEADS.query, HEADS.kv, HEADS.dim], "cases": ATTENTION_CASES })).await;
    }

    async fn large_model(&self, model: &RandomModel, data_dir: &Path) {
        let options = self.options;
        if options.includes(Part::Logits) && model.shape != Shape::Tiny {
            self.logits(model).await;
        }
        for &precision in options.precision.iter().filter(|_| options.includes(Part::Speeds)) {
            let peak = serde_json::from_value(self.runner.report.borrow().0["peak"].clone()).ok();
            self.stage(&format!("speeds at {}", precision.name()), &Stage::Speeds(model.clone(), precision, peak))
                .await;
        }
        if self.runner.is_serving_to_come.replace(false) {
            self.serve(model, data_dir).await;
        }
        if options.includes(Part::Transformers) {
            let job = json!({
                "folder": model.folder,
                "sequences": options.sequences,
                "prompt_tokens": options.prompt_tokens,
                "answer_tokens": DECODE_TOKENS,
            });
            self.peer("transformers", job).await;
        }
    }

    /// Once, since a load is slow and the speeds have run each precision. q8 is what users get by default.
    async fn serve(&self, model: &RandomModel, data_dir: &Path) {
        let precisions = &self.options.precision;
        let device = self.options.device().to_string();
        let precision = if precisions.contains(&Precision::Q8) { Precision::Q8 } else { precisions[0] };
        let name = format!("serving at {}", precision.name());
        let requests = async {
            let words = ["serve", "--listen", "127.0.0.1:0", "--log-format", "json", "--precision", precision.name()];
            let mut arguments = Vec::from_iter(words.into_iter().chain(["--device", &device]).map(OsString::from));
            arguments.extend(["--model".into(), std::path::absolute(&model.folder)?.into()]);
            arguments.extend(["--data-dir".into(), data_dir.into()]);
            let serve = self.command(&Stage::Program(std::env::current_exe()?.into(), arguments))?;
            serving::check(serve, precision, self.runner).await
        };
        self.note_failure(&name, self.runner.stage(&name, requests).await);
    }

    /// The check still passes if a peer cannot run.
    async fn peer(&self, name: &str, mut job: Value) {
        job["peer"] = name.into();
        job["device"] = self.options.device().to_string().into();
        let timing = async {
            let arguments = ["-c", include_str!("peer.py"), &job.to_string()].map(OsString::from);
            let mut python = self.command(&Stage::Program(self.options.python.clone().into(), arguments.into()))?;
            python.env("HF_HUB_OFFLINE", "1");
            self.runner.follow(python, false).await
        };
        if let Err(error) = self.runner.stage(name, timing).await {
            self.runner.publish(json!({ name: { "problem": format!("{error:#}") } }));
        }
    }

    async fn write(&self, model: &RandomModel) -> bool {
        self.stage(&format!("writing {}", model.shape.name()), &Stage::Write(model.clone())).await
    }

    /// Whether it ran to its end.
    async fn stage(&self, name: &str, stage: &Stage) -> bool {
        self.note_failure(name, self.try_stage(name, stage).await)
    }

    async fn try_stage(&self, name: &str, stage: &Stage) -> Result<()> {
        self.runner.stage(name, self.runner.follow(self.command(stage)?, true)).await
    }

    fn note_failure(&self, name: &str, outcome: Result<()>) -> bool {
        let Err(error) = outcome else { return true };
        self.runner.publish(json!({ "problems": [format!("in {name}: {error:#}")] }));
        false
    }

    /// This program, with this check's options.
    fn command(&self, stage: &Stage) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe().context("cannot find this program")?);
        command.args(std::env::args_os().skip(1)).arg("--stage").arg(serde_json::to_string(stage)?);
        command.env(AVOID_VARIABLE, self.avoided.join(","));
        Ok(command)
    }
}
