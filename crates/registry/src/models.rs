//! A `[models.NAME]` that workers run.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aloft_types::{
    AdapterSlots, BatchSettings, EngineKind, KvPrecision, Named, Pool, Precision, Replication, SamplingDefaults,
    Schedule, Slo, Source, Speculation, TokenPrices, ToolFormat,
};

use crate::Problem;
use crate::engines::{Engine, engine, in_pool};
use crate::pools::MAX_MACHINES;
use crate::sampling::sampling;
use crate::schedule::schedule;
use crate::sections::SLO;
use crate::source::{at_revision, parse_source, resolve_path};
use crate::table::{Entry, Table};
use crate::values::{boolean, bytes, count, duration, factor, name, not_one_of, string, strings};

const MAX_BATCH_TOKENS: usize = 65_536;
const MAX_TEMPLATE_BYTES: u64 = 1 << 20;
/// With a fallback at hand, a request should not wait long for this model.
pub const QUEUE_TIMEOUT_WITH_FALLBACK: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq)]
pub struct Model {
    pub name: String,
    pub aliases: Vec<String>,
    pub source: Source,
    /// `None` for aloft's own.
    pub engine: Option<Engine>,
    pub precision: Precision,
    pub kv_precision: KvPrecision,
    pub context: Option<usize>,
    pub kv_cache_bytes: Option<u64>,
    pub batch: BatchSettings,
    /// The default depends on what the model does.
    pub max_queue: Option<usize>,
    pub queue_timeout: Duration,
    /// In an overload that machines are being launched for. It is `queue_timeout`, where that is given.
    pub overflow_timeout: Duration,
    pub replication: Replication,
    /// Raises `min_replicas` at certain times.
    pub schedule: Schedule,
    pub slo: Slo,
    /// How many times as long its live tokens may take because of background work.
    pub background_slowdown: Option<f32>,
    /// Where it may run. `None` for every pool that it fits.
    pub pools: Option<Vec<String>>,
    /// The name of a model or an upstream. No chain of these comes back on itself.
    pub fallback: Option<String>,
    /// Those of a fallback that is paid by the token, and so can take overflow while machines boot.
    pub fallback_prices: Option<TokenPrices>,
    /// Both are otherwise told from the chat template.
    pub tool_format: Option<ToolFormat>,
    pub reasoning: Option<bool>,
    /// In place of all the checkpoint's own.
    pub chat_template: Option<TemplateFile>,
    /// For the fields that a request leaves out.
    pub sampling: SamplingDefaults,
    /// The model's `generation_config.json` has the defaults that `sampling` lacks.
    pub generation_config: bool,
    /// An input to embed or rerank that is too long is cut, unless its request says otherwise.
    pub truncate: bool,
    /// `None` if it is not set, which is as `auto`.
    pub speculation: Option<Speculation>,
    /// A small model that drafts for it.
    pub draft: Option<Source>,
    /// For its adapters, on each device. These two are completed once the adapters' files have been read.
    pub adapter_bytes: Option<u64>,
    pub adapter_slots: Option<AdapterSlots>,
}

/// It is read with the registry, so that a reload sees a change to it.
#[derive(Debug, Clone, PartialEq)]
pub struct TemplateFile {
    pub path: PathBuf,
    pub source: String,
}

impl Model {
    pub fn new(name: String, source: Source) -> Self {
        Self {
            name,
            aliases: Vec::new(),
            precision: source.default_precision(),
            kv_precision: KvPrecision::Auto,
            source,
            engine: None,
            context: None,
            kv_cache_bytes: None,
            batch: BatchSettings::default(),
            max_queue: None,
            queue_timeout: Duration::from_secs(300),
            overflow_timeout: Duration::from_secs(30),
            replication: Replication::default(),
            schedule: Schedule::default(),
            slo: Slo::default(),
            background_slowdown: None,
            pools: None,
            fallback: None,
            fallback_prices: None,
            tool_format: None,
            reasoning: None,
            chat_template: None,
            sampling: SamplingDefaults::default(),
            generation_config: false,
            truncate: false,
            speculation: None,
            draft: None,
            adapter_bytes: None,
            adapter_slots: None,
        }
    }

    /// With a managed engine, which takes the checkpoint as it is.
    #[must_use]
    pub fn with_engine(self, engine: Engine) -> Self {
        Self { engine: Some(engine), precision: Precision::Stored, ..self }
    }

    pub fn engine_name(&self) -> &'static str {
        self.engine.as_ref().map_or("aloft", |engine| engine.settings.kind.name())
    }

    /// Whether a request can have its engine cut an input that is too long.
    pub fn can_truncate(&self) -> bool {
        self.engine.as_ref().is_none_or(|engine| engine.settings.kind == EngineKind::Vllm)
    }

    /// A managed engine converts only between kinds of float. An error completes a sentence as the next one does.
    pub fn check_engine_precision(kind: EngineKind, precision: Precision) -> Result<Precision, Problem> {
        match (kind, precision) {
            (_, Precision::Stored) | (EngineKind::Vllm | EngineKind::Sglang, Precision::Bf16 | Precision::F32) => {
                Ok(precision)
            }
            _ => Err(Problem::new(format!("cannot be {} with {}", precision.name(), kind.name()))
                .hint("leave it out, and name a checkpoint that is quantized as you want")),
        }
    }

    /// An error completes a sentence that starts with the setting's name.
    pub fn check_precision(source: &Source, precision: Precision) -> Result<Precision, Problem> {
        if precision == Precision::Stored && source.default_precision() != precision {
            return Err(Problem::new("can be `stored` only for a GGUF file").hint("choose from: q4, q8, bf16, f32"));
        }
        Ok(precision)
    }

    /// Likewise. The reference arithmetic of f32 has no 8-bit cache.
    pub fn check_kv_precision(precision: Precision, kv_precision: KvPrecision) -> Result<KvPrecision, Problem> {
        if (precision, kv_precision) == (Precision::F32, KvPrecision::Q8) {
            return Err(Problem::new("cannot be q8 beside f32 weights").hint("use bf16 weights, or lower"));
        }
        Ok(kv_precision)
    }

    pub fn may_speculate(&self) -> bool {
        self.speculation != Some(Speculation::Off)
    }

    pub fn may_run_on(&self, pool: &Pool) -> bool {
        self.pools.as_ref().is_none_or(|names| names.contains(&pool.name))
    }
}

pub fn model(entry: &Entry<'_>, table: &Table<'_>, pools: &[Pool], base: &Path) -> Result<Model, Problem> {
    let Some(source) = table.get("source", |value| parse_source(&string(value)?, base))? else {
        return Err(entry
            .problem(format!("the model `{}` has no `source`", entry.key))
            .hint("give it a hub id, a folder or a GGUF file; or an `upstream`"));
    };
    let source = table.get("revision", |value| at_revision(source.clone(), string(value)?))?.unwrap_or(source);
    let known: Vec<&str> = pools.iter().map(|pool| &*pool.name).collect();
    let allowed = table.get("pools", |value| match strings(value)? {
        names if names.is_empty() => Err(Problem::new("is empty, so the model could run nowhere")),
        names => match names.iter().find(|name| !known.contains(&name.as_str())) {
            Some(name) => Err(not_one_of(name, &known)),
            None => Ok(names),
        },
    })?;

    let default = Model { pools: allowed, ..Model::new(entry.key.to_owned(), source) };
    let default = match engine(table, base)? {
        Some(engine) => default.with_engine(engine),
        None => default,
    };
    let kind = default.engine.as_ref().map(|engine| engine.settings.kind);
    if kind == Some(EngineKind::LlamaServer) && default.source.default_precision() != Precision::Stored {
        let problem = table.entry("source").unwrap_or(entry).problem("llama-server reads only GGUF files");
        return Err(problem.hint("name one, like \"org/repo/file.gguf\", or use engine = \"vllm\""));
    }
    let machines = pools.iter().filter(|pool| default.may_run_on(pool)).map(|pool| pool.max_machines).sum();
    if machines == 0 && table.entry("min_replicas").is_none() {
        let problem = entry
            .problem(format!("the model `{}` could run nowhere, since its pools have `max_machines = 0`", entry.key));
        return Err(problem.hint("if that is meant, set `min_replicas = 0`"));
    }
    let tokens = table.get("batch_tokens", count(1..=MAX_BATCH_TOKENS))?;
    let sequences = table.get("batch_sequences", |value| {
        count(1..=tokens.unwrap_or(MAX_BATCH_TOKENS))(value)
            .map_err(|problem| problem.hint("each sequence needs one of `batch_tokens` in every step"))
    })?;
    let precision = table.get("precision", |value| match kind {
        Some(kind) => Model::check_engine_precision(kind, name(value)?),
        None => Model::check_precision(&default.source, name(value)?),
    })?;
    let kv_precision = table
        .get("kv_precision", |value| Model::check_kv_precision(precision.unwrap_or(default.precision), name(value)?))?;
    let draft = table.get("draft", |value| match kind {
        Some(kind) => Err(Problem::new(format!("cannot be used with {}", kind.name()))
            .hint("give the engine its own flags for speculation, in `engine.args`")),
        None => parse_source(&string(value)?, base),
    })?;
    let default = with_request_settings(default, table, base)?;
    let replication = replication(table, machines)?;
    Ok(Model {
        precision: precision.unwrap_or(default.precision),
        kv_precision: kv_precision.unwrap_or_default(),
        context: table.get("context", count(2..=1 << 26))?,
        kv_cache_bytes: table.get("kv_cache", bytes)?,
        batch: BatchSettings { tokens, sequences },
        max_queue: table.get("max_queue", count(0..=1_000_000))?,
        replication,
        schedule: schedule(
            table,
            replication.max.min(machines),
            "`max_replicas` and its pools' `max_machines` limit it",
        )?,
        slo: slo(table)?,
        background_slowdown: table.get("background_slowdown", factor(1.1..=10.0))?,
        draft,
        adapter_bytes: table.get("adapter_memory", bytes)?,
        ..default
    })
}

/// Reads the keys that only change how requests are handled. An adapter has these too, over its base's.
pub fn with_request_settings(default: Model, table: &Table<'_>, base: &Path) -> Result<Model, Problem> {
    let kind = default.engine.as_ref().map(|engine| engine.settings.kind);
    let chat_template = table.get("chat_template", |value| match kind {
        // The engine renders some requests itself, on a machine that may not have the file.
        Some(kind) => Err(Problem::new(format!("cannot be used with {}", kind.name()))
            .hint("give the engine its own flag for a chat template, in `engine.args`")),
        None => template_file(resolve_path(&string(value)?, base)),
    })?;
    let generation_config = table.get("generation_config", |value| match boolean(value)? {
        true if default.source.default_precision() == Precision::Stored => {
            Err(Problem::new("cannot be true for a GGUF file, which has no generation_config.json")
                .hint("give the values in `sampling`"))
        }
        is_read => Ok(is_read),
    })?;
    let queue_timeout = table.get("queue_timeout", duration)?;
    Ok(Model {
        overflow_timeout: queue_timeout.unwrap_or(default.overflow_timeout),
        queue_timeout: queue_timeout
            .unwrap_or(table.entry("fallback").map_or(default.queue_timeout, |_| QUEUE_TIMEOUT_WITH_FALLBACK)),
        tool_format: table.get("tool_format", name)?.or(default.tool_format),
        reasoning: table.get("reasoning", boolean)?.or(default.reasoning),
        chat_template: chat_template.or(default.chat_template),
        sampling: sampling(table)?.or(&default.sampling),
        generation_config: generation_config.unwrap_or(default.generation_config),
        truncate: table.get("truncate", boolean)?.unwrap_or(default.truncate),
        speculation: table.get("speculation", name)?.or(default.speculation),
        ..default
    })
}

fn template_file(path: PathBuf) -> Result<TemplateFile, Problem> {
    let mut source = String::new();
    let problem = match File::open(&path).and_then(|file| file.take(MAX_TEMPLATE_BYTES + 1).read_to_string(&mut source))
    {
        Ok(bytes) if bytes as u64 > MAX_TEMPLATE_BYTES => format!("is larger than {} MiB", MAX_TEMPLATE_BYTES >> 20),
        Ok(_) => return Ok(TemplateFile { source: source.trim_start_matches('\u{feff}').into(), path }),
        Err(error) => format!("cannot be read: {error}"),
    };
    Err(Problem::new(format!("names the file {}, which {problem}", path.display())))
}

/// Reads each `[pools.NAME.models]`, and marks the pools where a managed engine may run.
pub fn assign_engines(
    tables: &Table<'_>,
    pools: &mut [Pool],
    models: &mut [Model],
    base: &Path,
) -> Result<(), Problem> {
    for pool in pools {
        let changes = tables.table(&pool.name, "pools.NAME")?.table("models", "pools.NAME.models.NAME")?;
        for entry in &changes.entries {
            let model = models.iter_mut().find(|model| model.name == entry.key && model.may_run_on(pool));
            let Some(engine) = model.and_then(|model| model.engine.as_mut()) else {
                let problem = format!("no model `{}` with an `engine` may run in the pool `{}`", entry.key, pool.name);
                return Err(entry.problem(problem).hint("check the name, and the model's `engine` and `pools`"));
            };
            let settings = in_pool(&engine.settings, &entry.table("pools.NAME.models.NAME")?, base)?;
            engine.by_pool.insert(pool.name.clone(), settings);
        }
        pool.hardware.runs_engines = models.iter().any(|model| model.engine.is_some() && model.may_run_on(pool));
    }
    Ok(())
}

/// `machines` is the most that the model's pools can have.
fn replication(table: &Table<'_>, machines: usize) -> Result<Replication, Problem> {
    let default = Replication::default();
    let min = table.get("min_replicas", |value| match count(0..=MAX_MACHINES)(value)? {
        min if min > machines => {
            Err(Problem::new(format!("is {min}, but `max_machines` in the model's pools adds up to {machines}"))
                .hint("a machine holds one replica; lower it, or raise a pool's `max_machines`"))
        }
        min => Ok(min),
    })?;
    let min = min.unwrap_or(default.min);
    let idle_timeout = table.get("idle_timeout", |value| match min {
        0 => duration(value),
        _ => Err(Problem::new("applies only to a model that loads on demand").hint("set `min_replicas = 0`")),
    })?;
    Ok(Replication {
        min,
        max: table.get("max_replicas", count(min.max(1)..=MAX_MACHINES))?.unwrap_or(default.max),
        idle_timeout: idle_timeout.unwrap_or(default.idle_timeout),
    })
}

fn slo(model: &Table<'_>) -> Result<Slo, Problem> {
    let example =
        |problem: Problem| problem.hint("write it like: slo = { first_token = \"2s\", per_token = \"100ms\" }");
    let table = model.table("slo", "").map_err(example)?;
    let default = Slo::default();
    SLO.check(&table)?;
    Ok(Slo {
        first_token: table.get("first_token", duration)?.unwrap_or(default.first_token),
        per_token: table.get("per_token", duration)?.unwrap_or(default.per_token),
    })
}
