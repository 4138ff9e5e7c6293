//! `aloft verify`.

mod report;

use std::path::{Path, PathBuf};

use aloft_checkpoint::{Allotment, Checkpoint, Demand, Hub, Linear, Task};
use aloft_fleet::allot;
use aloft_models::Compute;
use aloft_registry::{Model, parse_name, parse_rate};
use aloft_text::ModelText;
use aloft_types::arithmetic::Encoding;
use aloft_types::memory::DeviceSize;
use aloft_types::model::Model as Weights;
use aloft_types::{HourlyRate, KvPrecision, Named, Precision, Provider};
use aloft_verify::{Case, Outcome, Subject, parse_cases, sample_cases};
use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::{Config, machine, output, startup};
use report::{Limits, Report, Row, label};

const MAX_PROMPTS_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct Options {
    /// A model in the registry, a hub id, a folder or a GGUF file
    model: String,
    /// JSON lines or CSV with `prompt` and, if you have them, `expected` answers; or a prompt on each line [default: a small sample]
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,
    /// Try this other model in its place, at that model's own precision
    #[arg(long, value_name = "OTHER")]
    against: Option<String>,
    /// The precisions to try [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_name::<Precision>)]
    precision: Vec<Precision>,
    /// Those of the KV cache to try with each, such as auto,q8 [default: the model's own]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_name::<KvPrecision>)]
    kv_precision: Vec<KvPrecision>,
    /// The longest answer
    #[arg(long, value_name = "N", default_value_t = 48, value_parser = clap::value_parser!(u16).range(1..=4096))]
    max_tokens: u16,
    /// What this machine costs an hour [default: the embedded pool's price]
    #[arg(long, value_name = "USD", value_parser = parse_rate)]
    hourly_usd: Option<HourlyRate>,
    #[command(flatten)]
    limits: Limits,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

/// A model whose files are open.
struct Candidate {
    settings: Model,
    checkpoint: Checkpoint,
    text: ModelText,
}

/// Of the weights, and of the KV cache.
type Precisions = (Precision, KvPrecision);

/// This machine.
struct Host {
    compute: Compute,
    memory_bytes: u64,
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
    let (registry, model) = config.model(&options.model)?;
    let other = options.against.as_ref().map(|other| config.model(other)).transpose()?.map(|(_, other)| other);
    let embedded = registry.pools.iter().find(|pool| pool.provider == Provider::Embedded);
    let hardware = embedded.map(|pool| pool.hardware).unwrap_or_default();
    let compute = Compute::new(hardware.kernels, hardware.threads.unwrap_or_else(machine::cores))?;
    let host = Host { compute, memory_bytes: machine::memory(None, 1)?.max(hardware.memory_bytes.unwrap_or(0)) };

    let model = Candidate::open(model)?;
    let other = other.map(Candidate::open).transpose()?;
    let rows = measure(&host, &model, other.as_ref(), &cases, options)?;
    let report = Report {
        caveats: caveats(&model, &rows[0], &cases),
        rows,
        prompts: cases.len(),
        is_sample: options.prompts.is_none(),
        is_embedding: model.checkpoint.architecture.task() == Task::Embed,
        rate: options.hourly_usd.or(embedded.and_then(|pool| pool.rate)),
        limits: options.limits,
    };
    if options.json { output::print_json(&report.as_json()) } else { output::print(&report.as_text()) }?;
    report.verdict()
}

/// The reference's row comes first.
fn measure(
    host: &Host,
    model: &Candidate,
    other: Option<&Candidate>,
    cases: &[Case],
    options: &Options,
) -> Result<Vec<Row>> {
    let tried = other.unwrap_or(model);
    let architecture = &model.checkpoint.architecture;
    ensure!(
        tried.checkpoint.architecture.task() == architecture.task(),
        "the two models do not do the same kind of work"
    );
    let own_subject = model.subject(cases, options)?;
    let subject = tried.subject(cases, options)?;
    let precisions = match (&options.precision[..], other) {
        ([], Some(other)) => vec![other.settings.precision],
        ([], None) => Precision::ALL
            .iter()
            .copied()
            .filter(|&precision| Model::check_precision(&model.settings.source, precision).is_ok())
            .collect(),
        (asked, _) => asked
            .iter()
            .map(|&asked| Model::check_precision(&tried.settings.source, asked))
            .collect::<Result<_, _>>()?,
    };

    // Most models are published in bf16, so little is lost where f32 does not fit.
    let fits =
        |&precision: &Precision| host.allot(model, (precision, KvPrecision::Auto), own_subject.longest()).is_ok();
    let full = ([Precision::F32].into_iter().find(fits).unwrap_or(Precision::Bf16), KvPrecision::Auto);
    let (weights, memory) = host.load(model, full, own_subject.longest())?;
    let (reference, outcome) =
        own_subject.set_reference(weights, memory.batch, memory.kv_pages).map_err(|error| anyhow!(error))?;
    let mut rows = vec![model.row(full, &memory, outcome, false)];

    let is_comparable = match architecture.task() {
        Task::Generate => {
            tried.checkpoint.architecture.vocabulary == architecture.vocabulary
                && subject.shares_tokens_with(&reference)
        }
        Task::Embed => other.is_none(),
        Task::Rerank => true,
    };
    let is_worth_trying =
        |&precisions: &Precisions| other.is_some() || (precisions != full && precisions.0 != Precision::F32);
    let caches =
        if options.kv_precision.is_empty() { &[tried.settings.kv_precision] } else { &options.kv_precision[..] };
    let pairs = precisions.into_iter().flat_map(|precision| caches.iter().map(move |&cache| (precision, cache)));
    for precisions in pairs.filter(is_worth_trying) {
        let (weights, memory) = host.load(tried, precisions, subject.longest())?;
        let outcome = subject
            .compare(weights, memory.batch, memory.kv_pages, &reference, is_comparable)
            .map_err(|error| anyhow!(error))?;
        let is_judged = !options.precision.is_empty() || precisions.0 == tried.settings.precision;
        rows.push(tried.row(precisions, &memory, outcome, is_judged));
    }
    Ok(rows)
}

fn caveats(Candidate { settings, checkpoint, .. }: &Candidate, reference: &Row, cases: &[Case]) -> Vec<String> {
    let architecture = &checkpoint.architecture;
    let is_quantized = |linear: &&Linear| linear.stored.block_bytes() < Encoding::F16.block_bytes();
    let all = [
        architecture.linears().iter().any(is_quantized).then(|| {
            format!(
                "The reference is a file that is already quantized. To see what that lost: aloft verify ORIGINAL --against {}",
                settings.name
            )
        }),
        (reference.outcome.accuracy == Some(0.0))
            .then(|| "The reference gave no expected answer, so accuracy says nothing. Is --max-tokens too low?".into()),
        (architecture.task() == Task::Rerank && cases.iter().all(|case| case.expected.is_empty()))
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

impl Candidate {
    fn open(settings: Model) -> Result<Self> {
        let hub = Hub::from_env();
        Ok(Self {
            checkpoint: Checkpoint::open(&settings.source, &hub)?,
            text: startup::read_own(&settings, &hub)?.1,
            settings,
        })
    }

    fn subject<'a>(&'a self, cases: &'a [Case], options: &Options) -> Result<Subject<'a>> {
        let task = self.checkpoint.architecture.task();
        let context = self.settings.context.unwrap_or(self.checkpoint.architecture.max_context);
        let answer_tokens = if task == Task::Generate { options.max_tokens.into() } else { 0 };
        Subject::new(&self.text, cases, context, answer_tokens, task == Task::Rerank)
            .map_err(|problem| anyhow!(problem))
    }

    fn row(&self, (precision, kv_precision): Precisions, memory: &Allotment, outcome: Outcome, is_judged: bool) -> Row {
        Row {
            model: self.settings.name.clone(),
            precision,
            kv_precision,
            weights_bytes: memory.footprint.weights,
            outcome,
            is_judged,
        }
    }
}

impl Host {
    fn allot(
        &self,
        Candidate { settings, checkpoint, .. }: &Candidate,
        (precision, kv_precision): Precisions,
        context: usize,
    ) -> Result<Allotment> {
        let Model { name, batch, .. } = settings;
        let demand = Demand {
            name,
            architecture: &checkpoint.architecture,
            precision,
            kv_precision,
            context: Some(context),
            kv_bytes: None,
            batch: *batch,
        };
        let device = DeviceSize { memory_bytes: self.memory_bytes, is_gpu: false };
        Ok(allot(&[demand], device).map_err(|error| anyhow!("this machine: {}", error.problem))?[0])
    }

    fn load(
        &self,
        candidate: &Candidate,
        precisions: Precisions,
        longest: usize,
    ) -> Result<(Box<dyn Weights>, Allotment)> {
        let Candidate { settings, checkpoint, .. } = candidate;
        eprintln!("Running {} at {}.", settings.name, label(precisions.0, precisions.1));
        let memory = self.allot(candidate, precisions, longest)?;
        // The context that it is served with, since that can choose its rope.
        let served = Allotment { context: settings.context.unwrap_or(checkpoint.architecture.max_context), ..memory };
        Ok((self.compute.load(checkpoint, precisions.0, &served)?, memory))
    }
}
