//! What `aloft check` says of a model with a managed engine.

use std::path::Path;

use aloft_checkpoint::{Allotment, DoesNotFit};
use aloft_fleet::{Description, SizedModel};
use aloft_registry::{Engine, Model};
use aloft_types::model::PAGE_TOKENS;
use aloft_types::{EngineKind, EngineSettings, Kernels, Named, Pool, Task};
use bytesize::ByteSize;

/// Flags that the worker relies on, or that change what aloft has counted, each with what to do instead.
const OWN_FLAGS: [(&[&str], &str); 9] = [
    (&["--model", "--model-path", "-m", "-hf", "--revision"], "use `source` and `revision`"),
    (
        &["--host", "--port", "--uds", "--api-key", "--admin-api-key"],
        "only its worker talks to an engine, so leave it out",
    ),
    (&["--scheduler-cls", "--scheduling-policy"], "failover, cost and priorities need aloft's, so leave it out"),
    (&["--tensor-parallel-size", "-tp", "--tp", "--tp-size"], "use `gpus`, which also gives the engine that many"),
    (
        &[
            "--gpu-memory-utilization",
            "--kv-cache-memory-bytes",
            "--mem-fraction-static",
            "--max-total-tokens",
            "--ctx-size",
            "-c",
        ],
        "aloft does not count what it takes, so prefer `kv_cache`, `context`, or the pool's `memory`",
    ),
    (
        &["--data-parallel-size", "-dp", "--dp-size", "--pipeline-parallel-size", "-pp", "--pp-size"],
        "an engine sees only its `gpus`, and aloft starts one for each such group, so leave it out",
    ),
    (&["--lora-modules", "--lora-paths"], "every request goes to the base model, so leave it out"),
    (&["--structured-outputs-config.backend"], "only `guidance` reads aloft's grammars, so leave it out"),
    (&["--cache-ram", "-cram", "--cache-prompt", "--kv-unified", "-kvu"], "workloads could then share cached prompts"),
];

/// `None` where the pool's memory is not known until a worker joins.
pub type Fit = Option<Result<Allotment, DoesNotFit>>;

pub fn as_text(model: &SizedModel, fits: &[(&Pool, Fit)]) -> String {
    let Model { name, source, .. } = &model.settings;
    let at_most = if model.settings.context.is_some() { "" } else { "at most " };
    let mut text =
        format!("\nmodel {name}: {source} on {}, context {at_most}{}\n", model.settings.engine_name(), model.context());
    for (pool, fit) in fits {
        let devices = match model.needs_in(pool).gpus() {
            1 => String::new(),
            gpus => format!(" on each of {gpus} GPUs"),
        };
        text += &match fit {
            Some(Ok(memory)) => format!(
                "  fits {}: a share of {}{devices}, with weights of {} and a KV cache of about {} tokens\n",
                pool.name,
                ByteSize(memory.total_bytes()),
                ByteSize(memory.footprint.weights),
                memory.kv_pages * PAGE_TOKENS,
            ),
            Some(Err(error)) => format!("  does not fit {}\n", error.to_string().replace('\n', "\n  ")),
            None => format!("  may fit {}: set the pool's `memory` to know before a worker joins\n", pool.name),
        };
    }
    text
}

pub fn warnings(model: &SizedModel, pools: &[Pool]) -> Vec<String> {
    let (Some(engine), Description::Outline(outline)) = (&model.settings.engine, &model.description) else {
        return Vec::new();
    };
    let (kind, is_rendered) = (engine.settings.kind, outline.known_vocabulary.is_none());
    let mut warnings = flag_warnings(engine);
    let text_keys =
        [("tool_format", model.settings.tool_format.is_some()), ("reasoning", model.settings.reasoning.is_some())];
    for (key, _) in text_keys.into_iter().filter(|(_, is_set)| *is_set && is_rendered) {
        warnings.push(format!("`{key}` does nothing, since {} renders and parses this model's text", kind.name()));
    }
    if model.settings.background_slowdown.is_some() {
        warnings.push(format!(
            "`background_slowdown` does nothing, since {} schedules its own steps: background work has no guaranteed \
             share, and no limit on how much it slows live tokens",
            kind.name()
        ));
    }
    let needs_parser = kind != EngineKind::LlamaServer && !engine.has_flag(&["--tool-call-parser"]);
    if is_rendered && needs_parser && outline.task == Task::Generate {
        let also = if kind == EngineKind::Vllm { "--enable-auto-tool-choice and " } else { "" };
        warnings.push(format!(
            "{} parses this model's tool calls, and needs {also}--tool-call-parser in `args` for that",
            kind.name()
        ));
    }
    if outline.weights_bytes == 0 {
        warnings.push("aloft cannot tell the size of its weights, so they are not counted".into());
    }
    if kind == EngineKind::Sglang {
        warnings.push("the SGLang driver was written from SGLang's source, and has never run against it".into());
    }
    for pool in pools.iter().filter(|pool| model.settings.may_run_on(pool)) {
        warnings.extend(pool_warnings(pool, engine.in_pool(&pool.name)));
    }
    warnings
}

fn flag_warnings(engine: &Engine) -> Vec<String> {
    let all_args = || engine.by_pool.values().chain([&engine.settings]).flat_map(|settings| &settings.args);
    let is_passed = |flag: &&&str| {
        all_args().any(|word| word.split('=').next().is_some_and(|name| name.replace('_', "-") == **flag))
    };
    let warning = |(flags, advice): (&[&str], &str)| {
        Some(format!("`{}` in `args` overrides what aloft sets: {advice}", flags.iter().find(is_passed)?))
    };
    OWN_FLAGS.into_iter().filter_map(warning).collect()
}

fn pool_warnings(pool: &Pool, settings: &EngineSettings) -> Vec<String> {
    let (name, kind, program) = (&pool.name, settings.kind.name(), &settings.command[0]);
    let warnings = [
        (pool.hardware.kernels != Kernels::Auto)
            .then(|| format!("`kernels` of the pool `{name}` does nothing for {kind}")),
        (!pool.hardware.cuda_graphs).then(|| {
            format!("`cuda_graphs` of the pool `{name}` does nothing for {kind}; pass its own flag in `args`")
        }),
        settings.env.contains_key("CUDA_VISIBLE_DEVICES").then(|| {
            format!("CUDA_VISIBLE_DEVICES in `env` puts all engines of the pool `{name}` on the same GPUs; set it for the worker")
        }),
        (pool.provider.is_local() && !is_installed(program, settings))
            .then(|| format!("`{program}` is not installed here, and the pool `{name}` will need it")),
    ];
    warnings.into_iter().flatten().collect()
}

pub fn is_installed(program: &str, settings: &EngineSettings) -> bool {
    let path = settings.env.get("PATH").map(Into::into).or_else(|| std::env::var_os("PATH")).unwrap_or_default();
    Path::new(program).is_file() || std::env::split_paths(&path).any(|folder| folder.join(program).is_file())
}
