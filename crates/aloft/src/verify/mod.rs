//! `aloft verify`.

mod local;
mod options;
mod report;
mod served;

use std::path::Path;

use aloft_checkpoint::Task;
use aloft_registry::{Model, Registry};
use aloft_verify::{Case, Transcript, parse_cases, sample_cases};
use anyhow::{Context, Result, anyhow, bail, ensure};

pub use options::Options;

use crate::{Config, output};
use local::{Candidate, Host};
use report::{Backend, Report, Row};
use served::{CONCURRENT_REQUESTS, Reached, Served};

const MAX_PROMPTS_BYTES: u64 = 64 << 20;

/// One side of a comparison.
enum Side {
    Local(Box<Candidate>),
    Served(Box<Reached>),
}

pub fn run(config: &Config, options: &Options) -> Result<()> {
    let cases = options.prompts.as_deref().map_or_else(|| Ok(sample_cases()), read_cases)?;
    ensure!(
        options.limits.min_accuracy.is_none() || cases.iter().any(|case| !case.expected.is_empty()),
        "--min-accuracy needs prompts that have an `expected` answer"
    );
    for (&precision, &kv_precision) in
        options.precision.iter().flat_map(|own| options.kv_precision.iter().map(move |kv| (own, kv)))
    {
        Model::check_kv_precision(precision, kv_precision).map_err(|problem| anyhow!("--kv-precision {problem}"))?;
    }
    let registry = config.read_or_default(None)?;
    let adapter =
        registry.adapters.iter().find(|own| is_named(&own.settings.name, &own.settings.aliases, &options.model));
    let (model, other) = match (adapter, &options.against) {
        (Some(adapter), None) => (&adapter.base, Some(&options.model)),
        (_, against) => (&options.model, against.as_ref()),
    };
    let model = Side::open(config, &registry, model, options)?;
    let other = other.map(|name| Side::open(config, &registry, name, options)).transpose()?;
    let tried = other.as_ref().unwrap_or(&model);
    ensure!(tried.task() == model.task(), "the two models do not do the same kind of work");
    ensure!(
        matches!(tried, Side::Local(_)) || (options.precision.is_empty() && options.kv_precision.is_empty()),
        "--precision and --kv-precision are for a model that aloft's own engine runs, and `{}` is not one",
        options.against.as_ref().unwrap_or(&options.model)
    );

    let host = || Host::new(&registry, options);
    let (rows, gaps) = match (&model, &other) {
        (Side::Local(model), None) => (local::measure(&host()?, model, None, &cases, options)?, Vec::new()),
        (Side::Local(model), Some(Side::Local(other))) => {
            (local::measure(&host()?, model, Some(other), &cases, options)?, Vec::new())
        }
        _ => compare_transcripts(&registry, &model, other.as_ref(), &cases, options)?,
    };
    let has_answers = options.prompts.is_some() && rows[0].outcome.accuracy.is_some_and(|accuracy| accuracy > 0.0);
    let has_recommendation = adapter.is_none() || options.against.is_some() || has_answers;
    let advice = "An adapter is meant to diverge from its base. To judge it by its answers, give --prompts that have `expected` ones.";
    let advice = Vec::from_iter((!has_recommendation).then(|| advice.into()));
    let report = Report {
        caveats: [caveats(&model, &rows[0], &cases), gaps, advice].concat(),
        has_recommendation,
        rows,
        prompts: cases.len(),
        is_sample: options.prompts.is_none(),
        is_embedding: model.task() == Task::Embed,
        limits: options.limits,
    };
    if options.json { output::print_json(&report.as_json()) } else { output::print(&report.as_text()) }?;
    report.verdict()
}

impl Side {
    fn open(config: &Config, registry: &Registry, name: &str, options: &Options) -> Result<Self> {
        let is_named = |own: &str, aliases: &[String]| is_named(own, aliases, name);
        let through_gateway = |name| Served::through_gateway(registry, name, options.url.as_deref());
        let served = if let Some(upstream) = registry.upstreams.iter().find(|own| is_named(&own.name, &own.aliases)) {
            Served::upstream(upstream.clone())
        } else if let Some(split) = registry.splits.iter().find(|own| is_named(&own.name, &own.aliases)) {
            through_gateway(&split.name)?
        } else if let Some(model) =
            registry.models.iter().find(|own| is_named(&own.name, &own.aliases) && own.engine.is_some())
        {
            // Only the gateway's workers run managed engines.
            through_gateway(&model.name)?
        } else if let Some(adapter) =
            registry.adapters.iter().find(|own| is_named(&own.settings.name, &own.settings.aliases))
        {
            match adapter.settings.engine {
                Some(_) => through_gateway(&adapter.settings.name)?,
                None => return Ok(Self::Local(Candidate::of_adapter(adapter)?.into())),
            }
        } else {
            return Ok(Self::Local(Candidate::open(config.model(name)?.1)?.into()));
        };
        Ok(Self::Served(served.reach()?.into()))
    }

    fn task(&self) -> Task {
        match self {
            Self::Local(candidate) => candidate.task(),
            Self::Served(served) => served.task(),
        }
    }

    /// A reference has exactly one.
    fn transcripts(
        &self,
        registry: &Registry,
        is_reference: bool,
        cases: &[Case],
        options: &Options,
    ) -> Result<Vec<(Row, Transcript)>> {
        match self {
            Self::Local(candidate) => Host::new(registry, options)?.transcribe(candidate, is_reference, cases, options),
            Self::Served(served) => Ok(vec![served.run(cases, options.max_tokens)?]),
        }
    }
}

fn is_named(own: &str, aliases: &[String], name: &str) -> bool {
    own == name || aliases.iter().any(|alias| alias == name)
}

/// For when either side is served. Returns the rows, with the reference's first, and what could not be compared.
fn compare_transcripts(
    registry: &Registry,
    model: &Side,
    other: Option<&Side>,
    cases: &[Case],
    options: &Options,
) -> Result<(Vec<Row>, Vec<String>)> {
    let (row, reference) = model.transcripts(registry, true, cases, options)?.remove(0);
    let mut rows = vec![Row { is_judged: other.is_none(), ..row }];
    let mut gaps = Vec::new();
    let tried = other.map_or(Ok(Vec::new()), |other| other.transcripts(registry, false, cases, options))?;
    for (row, transcript) in tried {
        let (outcome, obstacle) = transcript.compare(&reference, cases);
        rows.push(Row { outcome, is_judged: true, ..row });
        gaps.extend(match (obstacle, model.task()) {
            (Some(obstacle), _) => Some(format!("Divergence and top-1 could not be compared, because {obstacle}.")),
            (None, Task::Generate) => Some(
                "The API shows only a model's own answer and its likeliest tokens. So divergence and top-1 cover each \
                 answer up to the first token that differs, and assume that the two models share a tokenizer."
                    .into(),
            ),
            (None, Task::Embed) => Some("Embeddings agree only if both sides run the same model.".into()),
            (None, Task::Rerank) => None,
        });
    }
    gaps.dedup();
    if other.is_none() {
        gaps.push("Nothing was compared: a server has one precision. Name a second model with --against.".into());
    }
    for Row { model, .. } in rows.iter().filter(|row| !matches!(row.backend, Backend::Local { .. })) {
        gaps.push(format!(
            "The precision and the weights of {model} are not known. Its speed is that of {CONCURRENT_REQUESTS} requests \
             at a time, beside whatever else its server was doing."
        ));
    }
    Ok((rows, gaps))
}

fn caveats(model: &Side, reference: &Row, cases: &[Case]) -> Vec<String> {
    let all = [
        if let Side::Local(candidate) = model { candidate.caveat() } else { None },
        (reference.outcome.accuracy == Some(0.0)).then(|| {
            "The reference gave no expected answer, so accuracy says nothing. Is --max-tokens too low?".into()
        }),
        (model.task() == Task::Rerank && cases.iter().all(|case| case.expected.is_empty()))
            .then(|| "No prompt has `documents`, so only unrelated pairs were scored, and those hide a loss.".into()),
    ];
    all.into_iter().flatten().collect()
}

fn read_cases(path: &Path) -> Result<Vec<Case>> {
    use std::io::Read;

    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_PROMPTS_BYTES + 1).read_to_end(&mut bytes));
    if read.with_context(|| format!("cannot read {}", path.display()))? as u64 > MAX_PROMPTS_BYTES {
        bail!("{} is larger than {} MiB", path.display(), MAX_PROMPTS_BYTES >> 20);
    }
    parse_cases(&bytes, &path.extension().unwrap_or_default().to_string_lossy())
        .map_err(|problem| anyhow!("{} {problem}", path.display()))
}
