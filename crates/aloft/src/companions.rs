//! What runs beside a model's own weights: its adapters, and its draft model.

use std::collections::HashMap;
use std::fs::{self, DirEntry};
use std::path::Path;
use std::sync::Once;

use aloft_checkpoint::{AdapterManifest, Architecture, Base, Checkpoint, Hub, Manifest, Paging, rounded_up};
use aloft_fleet::Description;
use aloft_registry::{Adapter, Model, Registry};
use aloft_text::{ModelText, Overrides};
use aloft_types::{AdapterSlots, Task, TokenId};
use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;

/// By default, a model has memory for this many of its adapters.
const USUAL_ADAPTERS: usize = 16;
/// Those that vLLM takes as `--max-lora-rank`. None below 16 is used, so that most new adapters need no restart.
const VLLM_RANKS: [usize; 7] = [16, 32, 64, 128, 256, 320, 512];
const MOST_VLLM_SLOTS: u64 = 256;

/// Checks each adapter against its base, and gives each base the memory for its own. `descriptions` are the models'.
pub fn read_adapters(registry: &mut Registry, descriptions: &[Description], hub: &Hub) -> Result<Vec<AdapterManifest>> {
    let mut manifests = vec![None; registry.adapters.len()];
    for (model, description) in registry.models.iter_mut().zip(descriptions) {
        let own =
            Vec::from_iter(registry.adapters.iter().enumerate().filter(|(_, adapter)| adapter.base == model.name));
        let architecture = match description {
            _ if own.is_empty() => None,
            Description::Architecture(architecture) => Some((**architecture).clone()),
            Description::Outline(_) => Checkpoint::describe_unquantized(&model.source, hub),
        };
        let mut by_source = HashMap::<_, AdapterManifest>::new();
        for (index, adapter) in own {
            let key = (format!("{:?}", adapter.source), adapter.checks_base);
            let manifest =
                by_source.get(&key).cloned().map_or_else(|| read_adapter(adapter, architecture.as_ref(), hub), Ok)?;
            manifests[index] = Some(by_source.entry(key).or_insert(manifest).clone());
        }
        give_memory(model, by_source.into_values().collect()).with_context(|| format!("model `{}`", model.name))?;
    }
    Ok(manifests.into_iter().flatten().collect())
}

pub fn read_adapter(adapter: &Adapter, architecture: Option<&Architecture>, hub: &Hub) -> Result<AdapterManifest> {
    let Model { name, source, precision, engine, .. } = &adapter.settings;
    let source = adapter.checks_base.then_some(source);
    let base = Base { source, architecture, precision: *precision, is_managed: engine.is_some() };
    AdapterManifest::of(&adapter.source, &base, hub).with_context(|| format!("model `{name}`"))
}

/// Has each local adapter served from a copy in `data_dir`. Copies from before this process began, and no longer in use, are deleted.
pub fn copy_adapters(manifests: Vec<AdapterManifest>, data_dir: &Path) -> Result<Vec<AdapterManifest>> {
    static PRUNED: Once = Once::new();
    let copies = data_dir.join("adapters");
    PRUNED.call_once(|| {
        let is_unused = |entry: &DirEntry| manifests.iter().all(|manifest| entry.file_name() != *manifest.identity);
        let unused = fs::read_dir(&copies).into_iter().flatten().flatten().filter(is_unused);
        // One that stays costs only disk.
        unused.for_each(|entry| _ = fs::remove_dir_all(entry.path()));
    });
    manifests.into_iter().map(|manifest| Ok(manifest.copied_to(&copies)?)).collect()
}

fn give_memory(model: &mut Model, mut adapters: Vec<AdapterManifest>) -> Result<()> {
    adapters.sort_by_key(|adapter| std::cmp::Reverse(adapter.bytes));
    let Some(largest) = adapters.first().map(|adapter| adapter.bytes.max(1)) else { return Ok(()) };
    // While one is replaced, both of its versions are in use.
    let usual = [largest].into_iter().chain(adapters.iter().map(|adapter| adapter.bytes));
    let usual = usual.skip(usize::from(adapters.len() >= USUAL_ADAPTERS)).take(USUAL_ADAPTERS).sum();
    let usual = if model.engine.is_some() { largest * USUAL_ADAPTERS as u64 } else { usual };
    let bytes = *model.adapter_bytes.get_or_insert(usual);
    ensure!(
        bytes >= largest,
        "its `adapter_memory` is {}, and its largest adapter needs {}\n  help: set `adapter_memory = \"{}\"` or more",
        ByteSize(bytes),
        ByteSize(largest),
        rounded_up(largest)
    );
    if model.engine.is_some() {
        let highest = adapters.iter().map(|adapter| adapter.rank).max().unwrap_or(1);
        let Some(rank) = VLLM_RANKS.into_iter().find(|&rank| rank >= highest) else {
            bail!("one of its adapters has a rank of {highest}, which is more than vLLM takes");
        };
        model.adapter_slots = Some(AdapterSlots { rank, count: (bytes / largest).min(MOST_VLLM_SLOTS) as usize });
    }
    Ok(())
}

/// Reads the config of a model's draft, if it has one.
pub fn describe_draft(model: &Model, description: &Description, hub: &Hub) -> Result<Option<Architecture>> {
    let Some(source) = &model.draft else { return Ok(None) };
    let about = || format!("model `{}`: its `draft`", model.name);
    let draft = Checkpoint::describe(source, hub).with_context(about)?;
    // `check` downloads no tokenizer. Models that share one differ only in how far their tables are padded.
    let is_foreign = matches!(description, Description::Architecture(own) if own.vocabulary.abs_diff(draft.vocabulary) * 20 > own.vocabulary);
    let problem = if description.task() != Task::Generate || draft.task() != Task::Generate {
        "only a model that writes text can draft, or have a draft"
    } else if is_foreign {
        "its tokenizer is not the model's, since its vocabulary has another size\n  help: choose a small model of the same family"
    } else if Paging::of(&draft).layout(16).state_pages > 0 {
        "it has linear attention, whose state cannot go back over a rejected draft\n  help: leave out `draft`; drafts from the text itself still apply"
    } else {
        return Ok(Some(draft));
    };
    Err(anyhow::Error::msg(problem)).with_context(about)
}

/// Names the files of a model's draft, if it has one. `text` is the model's own.
pub fn read_draft(model: &Model, text: &ModelText, hub: &Hub) -> Result<Option<Manifest>> {
    let Some(source) = &model.draft else { return Ok(None) };
    let read = || {
        let manifest = Manifest::of(source, hub)?;
        let own = ModelText::new(&manifest.text_origin, &manifest.text, Overrides::default())?;
        let [own, theirs] = [own.vocabulary(), text.vocabulary()];
        // Models of one family may differ in their special tokens, which only costs a few guesses.
        let differs =
            |&id: &TokenId| own.bytes(id) != theirs.bytes(id) && !own.is_special(id) && !theirs.is_special(id);
        let shared = own.size().min(theirs.size());
        let different = (0..shared as TokenId).filter(differs).count();
        ensure!(
            different * 100 <= shared,
            "its tokenizer is not the model's: {different} tokens differ\n  help: choose a small model of the same family"
        );
        Ok(Some(manifest))
    };
    read().with_context(|| format!("model `{}`: its `draft`", model.name))
}
