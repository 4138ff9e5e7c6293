//! A model that aloft's engine runs, in this process.

use std::path::PathBuf;

use aloft_checkpoint::{Adapter, Allotment, Checkpoint, Demand, Hub, Linear, Task};
use aloft_fleet::allot;
use aloft_models::Compute;
use aloft_registry::{Model, Registry};
use aloft_text::ModelText;
use aloft_types::arithmetic::Encoding;
use aloft_types::memory::DeviceSize;
use aloft_types::model::Model as Weights;
use aloft_types::{HourlyRate, KvPrecision, Named, Precision, Provider};
use aloft_verify::{Adapted, Case, Outcome, Subject, Transcript};
use anyhow::{Result, anyhow};

use super::options::Options;
use super::report::{Backend, Row, label};
use crate::{companions, machine, startup};

/// A model whose files are open.
pub struct Candidate {
    settings: Model,
    checkpoint: Checkpoint,
    text: ModelText,
    /// Its folder.
    adapter: Option<PathBuf>,
}

/// Of the weights, and of the KV cache.
type Precisions = (Precision, KvPrecision);

/// This machine.
pub struct Host {
    compute: Compute,
    memory_bytes: u64,
    rate: Option<HourlyRate>,
}

/// Leads each precision through the reference's answers. The reference's row comes first.
pub fn measure(
    host: &Host,
    model: &Candidate,
    other: Option<&Candidate>,
    cases: &[Case],
    options: &Options,
) -> Result<Vec<Row>> {
    let tried = other.unwrap_or(model);
    let architecture = &model.checkpoint.architecture;
    let own_subject = model.subject(cases, options)?;
    let subject = tried.subject(cases, options)?;
    let tried_precisions = tried.precisions(options, other.is_some())?;
    let full = host.full_precisions(model, own_subject.longest());
    let (weights, memory) = host.load(model, full, own_subject.longest())?;
    let (reference, outcome) =
        own_subject.set_reference(weights, memory.batch, memory.kv_pages).map_err(|error| anyhow!(error))?;
    let mut rows = vec![host.row(model, full, &memory, outcome)];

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
    for precisions in tried_precisions.into_iter().filter(is_worth_trying) {
        let (weights, memory) = host.load(tried, precisions, subject.longest())?;
        let outcome = subject
            .compare(weights, memory.batch, memory.kv_pages, &reference, is_comparable)
            .map_err(|error| anyhow!(error))?;
        let is_judged = !options.precision.is_empty() || precisions.0 == tried.settings.precision;
        rows.push(Row { is_judged, ..host.row(tried, precisions, &memory, outcome) });
    }
    Ok(rows)
}

impl Candidate {
    pub fn open(settings: Model) -> Result<Self> {
        let hub = Hub::from_env();
        Ok(Self {
            checkpoint: Checkpoint::open(&settings.source, &hub)?,
            text: startup::read_own(&settings, &hub)?.1,
            settings,
            adapter: None,
        })
    }

    pub fn of_adapter(adapter: &aloft_registry::Adapter) -> Result<Self> {
        let (base, hub) = (Self::open(adapter.settings.clone())?, Hub::from_env());
        let manifest = companions::read_adapter(adapter, Some(&base.checkpoint.architecture), &hub)?;
        Ok(Self { adapter: Some(Adapter::locate(&manifest.files, &hub)?), ..base })
    }

    fn subject<'a>(&'a self, cases: &'a [Case], options: &Options) -> Result<Subject<'a>> {
        let task = self.checkpoint.architecture.task();
        let context = self.settings.context.unwrap_or(self.checkpoint.architecture.max_context);
        let answer_tokens = if task == Task::Generate { options.max_tokens.into() } else { 0 };
        Subject::new(&self.text, cases, context, answer_tokens, task == Task::Rerank)
            .map_err(|problem| anyhow!(problem))
    }

    pub fn task(&self) -> Task {
        self.checkpoint.architecture.task()
    }

    /// Why it is a poor reference, if it is.
    pub fn caveat(&self) -> Option<String> {
        let is_quantized = |linear: &&Linear| linear.stored.block_bytes() < Encoding::F16.block_bytes();
        self.checkpoint.architecture.linears().iter().any(is_quantized).then(|| {
            format!(
                "The reference is a file that is already quantized. To see what that lost: aloft verify ORIGINAL --against {}",
                self.settings.name
            )
        })
    }

    /// Those to try it at. `is_other` says that it is not the reference's own model.
    fn precisions(&self, options: &Options, is_other: bool) -> Result<Vec<Precisions>> {
        let check = |&precision: &Precision| Model::check_precision(&self.settings.source, precision);
        let weights: Vec<Precision> = match &options.precision[..] {
            [] if is_other => vec![self.settings.precision],
            [] => Precision::ALL.iter().filter(|precision| check(precision).is_ok()).copied().collect(),
            asked => asked.iter().map(check).collect::<Result<_, _>>()?,
        };
        let own_cache = [self.settings.kv_precision];
        let caches = if options.kv_precision.is_empty() { &own_cache[..] } else { &options.kv_precision[..] };
        Ok(weights.into_iter().flat_map(|precision| caches.iter().map(move |&cache| (precision, cache))).collect())
    }
}

impl Host {
    pub fn new(registry: &Registry, options: &Options) -> Result<Self> {
        let embedded = registry.pools.iter().find(|pool| pool.provider == Provider::Embedded);
        let hardware = embedded.map(|pool| pool.hardware).unwrap_or_default();
        Ok(Self {
            compute: Compute::new(hardware.kernels, hardware.threads.unwrap_or_else(machine::cores))?,
            memory_bytes: machine::memory(None, 1)?.max(hardware.memory_bytes.unwrap_or(0)),
            rate: options.hourly_usd.or(embedded.and_then(|pool| pool.rate)),
        })
    }

    /// For a comparison with a served model: at full precision as the reference, and otherwise at each one to be tried.
    pub fn transcribe(
        &self,
        candidate: &Candidate,
        is_reference: bool,
        cases: &[Case],
        options: &Options,
    ) -> Result<Vec<(Row, Transcript)>> {
        let subject = candidate.subject(cases, options)?;
        let run = |precisions| {
            let (weights, memory) = self.load(candidate, precisions, subject.longest())?;
            let transcript =
                subject.transcribe(weights, memory.batch, memory.kv_pages).map_err(|error| anyhow!(error))?;
            Ok((self.row(candidate, precisions, &memory, transcript.outcome(cases)), transcript))
        };
        match is_reference {
            true => Ok(vec![run(self.full_precisions(candidate, subject.longest()))?]),
            false => candidate.precisions(options, true)?.into_iter().map(run).collect(),
        }
    }

    /// Most models are published in bf16, so little is lost where f32 does not fit.
    fn full_precisions(&self, candidate: &Candidate, longest: usize) -> Precisions {
        let exact = (Precision::F32, KvPrecision::Auto);
        if self.allot(candidate, exact, longest).is_ok() { exact } else { (Precision::Bf16, KvPrecision::Auto) }
    }

    fn row(
        &self,
        candidate: &Candidate,
        (precision, kv_precision): Precisions,
        memory: &Allotment,
        outcome: Outcome,
    ) -> Row {
        Row {
            model: candidate.settings.name.clone(),
            backend: Backend::Local { precision, kv_precision, weights_bytes: memory.footprint.weights },
            cost: self.rate.map(|rate| rate.cost(outcome.time)),
            outcome,
            is_judged: false,
        }
    }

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
            draft: None,
            adapter_bytes: 0,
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
        let base = self.compute.load(checkpoint, precisions.0, &served)?;
        match &candidate.adapter {
            Some(folder) => Ok((Box::new(Adapted::new(base, folder).map_err(|error| anyhow!(error))?), memory)),
            None => Ok((base, memory)),
        }
    }
}
