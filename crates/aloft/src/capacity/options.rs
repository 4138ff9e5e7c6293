//! The options that the commands share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use aloft_capacity::traffic::{Lengths, RequestSpec, SpotEvent, read_demand, read_requests, read_spot};
use aloft_capacity::{Offer, Profile, Scenario};
use aloft_ledger::PastRequest;
use aloft_ledger::report::Query;
use aloft_registry::parse_duration;
use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;

use crate::output::printable;
use crate::{Config, block_on, data_dir};

const MAX_LEDGER_REQUESTS: usize = 5_000_000;

/// Each replaces what the scenario says.
#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Traffic")]
pub struct TrafficOptions {
    /// Requests a second, at the peak
    #[arg(long, value_name = "N", conflicts_with_all = ["trace", "ledger"])]
    rate: Option<f64>,
    /// [default: the trace's, or 1 min]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// [default: 128]
    #[arg(long, value_name = "N", conflicts_with_all = ["trace", "ledger"])]
    input_tokens: Option<usize>,
    /// [default: 64]
    #[arg(long, value_name = "N", conflicts_with_all = ["trace", "ledger"])]
    output_tokens: Option<usize>,
    /// Replay an Azure CSV or a Mooncake JSONL file
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Replay aloft's own ledger, from a time such as 7d or today
    #[arg(long, value_name = "SINCE", conflicts_with = "trace")]
    ledger: Option<String>,
    /// Only this model's requests in the ledger
    #[arg(long, value_name = "NAME", requires = "ledger")]
    ledger_model: Option<String>,
    /// In place of the registry's data_dir
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Replay this many times faster
    #[arg(long, value_name = "X")]
    speed: Option<f64>,
    /// Multiply every length by this
    #[arg(long, value_name = "X")]
    length_scale: Option<f64>,
    /// The SLO for the first token [default: 2s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    first_token: Option<Duration>,
    /// The SLO for each later token, on average over an answer
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    per_token: Option<Duration>,
    /// The share of requests that must meet the SLO [default: 0.99]
    #[arg(long, value_name = "SHARE")]
    attainment: Option<f64>,
    /// The same one gives the same arrivals and lengths
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

#[derive(clap::Args)]
pub struct FleetOptions {
    /// A TOML file of traffic and pools, such as loadtest/two-weeks.toml. With no pools, a worker costs $1 an hour
    pub scenario: PathBuf,
    /// The shape of the demand: a CSV of start_seconds and share_of_peak, or a trace of requests
    #[arg(long, value_name = "CSV", conflicts_with_all = ["trace", "ledger"])]
    demand: Option<PathBuf>,
    /// When spot machines are granted and taken. A short one repeats
    #[arg(long, value_name = "CSV")]
    spot_trace: Option<PathBuf>,
    /// A worker's profile from `aloft loadtest --sweep`, for every pool
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

impl TrafficOptions {
    pub fn apply(&self, config: &Config, scenario: &mut Scenario) -> Result<()> {
        let Scenario { duration, seed, slo, traffic, .. } = scenario;
        let seconds = |time: Option<Duration>| time.map(|time| time.as_secs_f64());
        let is_replayed = self.trace.is_some() || self.ledger.is_some();
        *duration = seconds(self.duration).or(duration.filter(|_| !is_replayed));
        *seed = self.seed.unwrap_or(*seed);
        slo.first_token = seconds(self.first_token).unwrap_or(slo.first_token);
        slo.per_token = seconds(self.per_token).or(slo.per_token);
        slo.attainment = self.attainment.unwrap_or(slo.attainment);
        if let Some(rate) = self.rate {
            traffic.rate = rate;
            traffic.concurrency = None;
        }
        traffic.input_tokens = self.input_tokens.map_or(traffic.input_tokens, Lengths::Fixed);
        traffic.output_tokens = self.output_tokens.map_or(traffic.output_tokens, Lengths::Fixed);
        traffic.speed = self.speed.unwrap_or(traffic.speed);
        traffic.length_scale = self.length_scale.unwrap_or(traffic.length_scale);
        let replay = match (&self.ledger, self.trace.as_ref().or(traffic.trace.as_ref())) {
            (Some(since), _) => Some(self.read_ledger(config, since)?),
            (None, trace) => trace.map(|trace| read_requests(trace)).transpose()?,
        };
        if let Some(specs) = replay {
            (traffic.replay, traffic.curve) = (Some(specs.into()), Vec::new());
        }
        anyhow::ensure!(
            self.speed.is_none() || traffic.replay.is_some(),
            "--speed is for a replay; other traffic has a --rate"
        );
        scenario.check()
    }

    pub fn server(&self, config: &Config) -> Result<aloft_registry::Server> {
        Ok(config.read_or_default(self.data_dir.clone())?.server)
    }

    /// The models that have answers in the replayed part of the ledger, the busiest first. Empty unless there are several.
    pub fn mixed_models(&self, config: &Config) -> Result<Vec<String>> {
        let Some(since) = self.ledger.as_ref().filter(|_| self.ledger_model.is_none()) else { return Ok(Vec::new()) };
        Ok(Some(models_in(&self.past_requests(config, since)?)).filter(|models| models.len() > 1).unwrap_or_default())
    }

    #[must_use]
    pub fn for_model(&self, model: &str) -> Self {
        Self { ledger_model: Some(model.into()), ..self.clone() }
    }

    fn past_requests(&self, config: &Config, since: &str) -> Result<Vec<PastRequest>> {
        let server = self.server(config)?;
        let period = Query::parse(None, Some(since), None, Timestamp::now()).map_err(|error| anyhow!(error))?.period();
        block_on(async {
            let ledger = data_dir::required_ledger(&server).await?;
            Ok(ledger.past_requests(&period, self.ledger_model.as_deref(), MAX_LEDGER_REQUESTS).await?)
        })
    }

    fn read_ledger(&self, config: &Config, since: &str) -> Result<Vec<RequestSpec>> {
        let requests = self.past_requests(config, since)?;
        let model = self.ledger_model.as_ref().map(|model| format!(" by `{model}`")).unwrap_or_default();
        let first = requests
            .first()
            .with_context(|| format!("the ledger has no generated answers{model} from that time"))?
            .arrived_at;
        if let models @ [_, _, ..] = &models_in(&requests)[..] {
            eprintln!(
                "warning: this replay mixes the requests of {}; --ledger-model picks one",
                printable(&models.join(", "))
            );
        }
        let spec = |request: &PastRequest| RequestSpec {
            due: request.arrived_at.duration_since(first).as_secs_f64(),
            input_tokens: request.measures.input_tokens as usize,
            output_tokens: request.measures.output_tokens as usize,
            ..RequestSpec::default()
        };
        Ok(requests.iter().map(spec).collect())
    }
}

fn models_in(requests: &[PastRequest]) -> Vec<String> {
    let mut counts = BTreeMap::<&str, usize>::new();
    requests.iter().for_each(|request| *counts.entry(&request.model).or_default() += 1);
    let mut models = Vec::from_iter(counts);
    models.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    models.into_iter().map(|(model, _)| model.into()).collect()
}

impl FleetOptions {
    pub fn read(&self, config: &Config, traffic: &TrafficOptions) -> Result<(Scenario, Option<Vec<SpotEvent>>)> {
        let mut scenario = Scenario::read(&self.scenario)?;
        if let Some(path) = &self.demand {
            (scenario.traffic.curve, scenario.traffic.curve_step) = read_demand(path)?;
            (scenario.duration, scenario.traffic.trace) = (None, None);
        }
        if scenario.pools.is_empty() {
            scenario
                .pools
                .insert("worker".into(), Offer { max_machines: Offer::default().max_machines, ..Offer::fixed(1) });
        }
        if let Some(path) = &self.profile {
            scenario.set_profile(path.display().to_string(), Profile::read(path)?);
        }
        traffic.apply(config, &mut scenario)?;
        Ok((scenario, self.spot_trace.as_deref().map(read_spot).transpose()?))
    }
}
