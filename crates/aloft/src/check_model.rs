//! What `aloft check` warns of in a model that can be served.

use aloft_checkpoint::Architecture;
use aloft_fleet::{Description, SizedModel};
use aloft_registry::Model;
use aloft_types::{Kernels, Pool, Precision, Task};

use crate::check_engine;
use crate::machine::kernels;

/// Settings that would do nothing, or not what they seem to.
pub fn warnings(model: &SizedModel, pools: &[Pool]) -> Vec<String> {
    let mut warnings = check_engine::warnings(model, pools);
    if let Description::Architecture(architecture) = &model.description {
        warnings.extend(unknown_keys(architecture));
        let on_gpus = pools.iter().filter(|pool| model.settings.may_run_on(pool) && kernels(pool) == Kernels::Cuda);
        warnings.extend(on_gpus.filter_map(|pool| gpu_limit(model, architecture, pool)));
    }
    let has_sampling = model.settings.generation_config || model.settings.sampling.iter().next().is_some();
    if has_sampling && model.description.task() != Task::Generate {
        warnings.push("`sampling` and `generation_config` do nothing, since this model writes no text".into());
    }
    let Model { speculation, draft, engine, .. } = &model.settings;
    if speculation.is_some() && engine.is_some() {
        warnings.push(
            "`speculation` does nothing, since a managed engine takes its own flags for that, in `engine.args`".into(),
        );
    } else if draft.is_some() && !model.settings.may_speculate() {
        warnings.push("`draft` takes memory and does nothing, since `speculation` is off".into());
    }
    if model.settings.truncate && model.description.task() == Task::Generate {
        warnings.push("`truncate` does nothing, since only inputs to embed or rerank are ever cut".into());
    } else if model.settings.truncate && !model.settings.can_truncate() {
        warnings.push(format!(
            "`truncate` does nothing, since a request cannot ask {} for it",
            model.settings.engine_name()
        ));
    }
    warnings
}

fn unknown_keys(architecture: &Architecture) -> Option<String> {
    let keys: Vec<String> = architecture.ignored_keys.iter().map(|key| format!("`{key}`")).collect();
    (!keys.is_empty())
        .then(|| format!("its config has keys that aloft does not know, and ignores: {}", keys.join(", ")))
}

fn gpu_limit(model: &SizedModel, architecture: &Architecture, Pool { name: pool, .. }: &Pool) -> Option<String> {
    let slow = architecture.slow_on_gpu(model.context());
    if model.settings.precision == Precision::F32 {
        None
    } else if architecture.has_gpu_kernels() {
        let parts = slow.join(" and ");
        (!slow.is_empty()).then(|| format!("in the pool `{pool}` its {parts} will take the plain path, which is slow"))
    } else {
        Some(format!(
            "it will not load in the pool `{pool}`, since the GPU kernels cannot run it; set `precision = \"f32\"`, or \
             `engine = \"vllm\"`"
        ))
    }
}
