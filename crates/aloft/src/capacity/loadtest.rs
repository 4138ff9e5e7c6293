//! `aloft loadtest`.

use std::cell::Cell;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aloft_capacity::load::{self, Server, Settings, Sweep, Target, Trial};
use aloft_capacity::tables::{self, figure};
use aloft_capacity::traffic::Arrivals;
use aloft_capacity::{Scenario, html};
use aloft_registry::{parse_duration, parse_rate, parse_url};
use aloft_types::{BatchLimits, HourlyRate};
use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::options::TrafficOptions;
use super::report::{check_writable, text, write};
use crate::{Config, check, data_dir, machine, output};

/// Between two lines of progress, where they cannot replace each other.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(after_help = "It exits 1 unless the SLO is met.")]
pub struct Options {
    /// A TOML file, such as loadtest/chat.toml
    scenario: Option<PathBuf>,
    /// The server's base URL [default: the gateway that is running on the data_dir, or the registry's `listen`]
    #[arg(long, value_parser = base_url)]
    url: Option<String>,
    /// [default: the first that the server lists]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    #[arg(long, value_name = "KEY", env = "OPENAI_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// poisson, bursty or ramp
    #[arg(long, value_name = "KIND", value_parser = arrivals)]
    arrivals: Option<Arrivals>,
    /// In place of arrivals, this many clients that each ask again at once
    #[arg(long, value_name = "N", conflicts_with_all = ["rate", "arrivals", "sweep"])]
    concurrency: Option<usize>,
    /// Those clients stop after so many requests in all
    #[arg(long, value_name = "N")]
    requests: Option<usize>,
    /// Find the highest rate that meets the SLO, and save a profile of the worker. Each trial lasts --duration
    #[arg(long, conflicts_with = "rate")]
    sweep: bool,
    /// Where a sweep saves its profile
    #[arg(long, value_name = "FILE", default_value = "profile.toml")]
    profile: PathBuf,
    /// For the profile: the server's tokens in one step, as vLLM's --max-num-batched-tokens [default: what `aloft check` shows, or 256]
    #[arg(long, value_name = "N", requires = "sweep", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    batch_tokens: Option<u32>,
    /// Use chat completions, though the server has plain ones
    #[arg(long)]
    chat: bool,
    /// For a server that refuses `ignore_eos`. Answers may then be shorter than asked
    #[arg(long)]
    no_ignore_eos: bool,
    /// What the server costs [default: the costs in its replies]
    #[arg(long, value_name = "USD", value_parser = parse_rate)]
    hourly_usd: Option<HourlyRate>,
    /// For one request
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "5min")]
    timeout: Duration,
    /// Write a report with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    traffic: TrafficOptions,
}

pub fn run(config: &Config, options: &Options) -> Result<()> {
    let mut scenario = options.scenario.as_deref().map_or(Ok(Scenario::default()), Scenario::read)?;
    ensure!(
        scenario.models.is_empty(),
        "a load test sends to one model, so it cannot follow [models]; take them out, and name one with --model"
    );
    scenario.traffic.arrivals = options.arrivals.unwrap_or(scenario.traffic.arrivals);
    scenario.traffic.concurrency = options.concurrency.or(scenario.traffic.concurrency);
    scenario.traffic.requests = options.requests.or(scenario.traffic.requests);
    options.traffic.apply(config, &mut scenario)?;
    ensure!(
        !(options.sweep && scenario.batch.is_some()),
        "a sweep measures a worker alone; take the [batch] out of the scenario"
    );
    options.html.iter().chain(options.sweep.then_some(&options.profile)).try_for_each(|path| check_writable(path))?;

    let registry = config.read_or_default(options.traffic.data_dir.clone())?;
    let own = data_dir::gateway_url(&registry.server.data_dir).unwrap_or(data_dir::reachable(registry.server.listen));
    let (url, key, model) =
        (options.url.clone().unwrap_or(own + "/v1"), options.api_key.clone(), options.model.clone());
    let target =
        Target { url, key, model, is_chat: options.chat, ignore_eos: !options.no_ignore_eos, timeout: options.timeout };
    let (hourly_usd, progress) = (options.hourly_usd.map(HourlyRate::usd), Progress::new());
    let is_interrupted = Cell::new(false);
    machine::allow_more_files();
    let (server, trial, sweep) = tokio::runtime::Runtime::new()?.block_on(async {
        let (server, progress) = (Arc::new(Server::connect(target).await?), &|line: &str| progress.show(line));
        if !options.sweep {
            let interrupt = async { is_interrupted.set(tokio::signal::ctrl_c().await.is_ok()) };
            let trial = load::run(&server, &scenario, hourly_usd, progress, interrupt).await?;
            return Ok((server, trial, None));
        }
        let known = registry.models.iter().position(|model| model.name == server.model);
        let usual_tokens = || known.map_or(BatchLimits::default(), |model| check::batch_of(&registry, model)).tokens;
        let settings = Settings {
            batch_tokens: options.batch_tokens.map_or_else(usual_tokens, |tokens| tokens as usize),
            paced_step_ms: known
                .filter(|&model| options.batch_tokens.is_none() && registry.models[model].engine.is_none())
                .map(|model| registry.models[model].slo.per_token.as_secs_f64() * 1e3),
        };
        let sweep = load::sweep(&server, &scenario, settings, hourly_usd, progress).await?;
        let heading = format!("# Measured by `aloft loadtest --sweep`, on {:?}.\n", server.model);
        write(&options.profile, &(heading + &toml::to_string(&sweep.profile)?))?;
        let trial = sweep.best().or(sweep.trials.first()).context(sweep.explanation.clone())?.clone();
        anyhow::Ok((server, trial, Some(sweep)))
    })?;
    drop(progress);

    let title = format!("{} at {}", server.model, server.target.url);
    if let Some(path) = &options.html {
        write(path, &html::load_test(&title, &scenario.slo, &trial, sweep.as_ref()))?;
    }
    if options.json {
        let mut report = json!(trial);
        (report["url"], report["model"], report["sweep"]) =
            (json!(server.target.url), json!(server.model), json!(sweep));
        output::print_json(&report)?;
    } else {
        output::print(&as_text(&title, options, &trial, sweep.as_ref()))?;
    }
    ensure!(!is_interrupted.get(), "it was interrupted, and the requests in flight are left out");
    ensure!(trial.meets_slo, "the SLO was not met: {}", scenario.slo);
    Ok(())
}

fn as_text(title: &str, options: &Options, trial: &Trial, sweep: Option<&Sweep>) -> String {
    let summary = &trial.summary;
    let swept = sweep.map(|sweep| {
        let (table, verdict) = (text(tables::trials(sweep)), output::printable(&tables::verdict(sweep)));
        format!("{table}\n{verdict}\nThe worker's profile is in {}.\n\n", options.profile.display())
    });
    let mut lines = vec![
        format!(
            "{} requests in {:.1} s, of which {} failed. {} were within the SLO.",
            summary.requests,
            summary.seconds,
            summary.failed,
            tables::percent(summary.slo_attainment)
        ),
        format!(
            "Each second: {} answered, {} within the SLO; {} tokens in, {} out.",
            figure(summary.requests_per_second),
            figure(summary.goodput_per_second),
            figure(summary.input_tokens_per_second),
            figure(summary.output_tokens_per_second)
        ),
    ];
    lines.extend(summary.usd_per_million_tokens.map(|usd| format!("A million tokens cost ${}.", figure(usd))));
    lines.extend(tables::warnings(trial).iter().map(|warning| output::printable(warning)));
    format!(
        "{}\n\n{}{}\n\n{}",
        output::printable(title),
        swept.unwrap_or_default(),
        lines.join("\n"),
        text(tables::latencies(summary))
    )
}

/// One line that is rewritten on a terminal, and a line now and then anywhere else.
struct Progress {
    is_terminal: bool,
    shown_at: Cell<Instant>,
}

impl Progress {
    fn new() -> Self {
        Self { is_terminal: std::io::stderr().is_terminal(), shown_at: Instant::now().into() }
    }

    fn show(&self, line: &str) {
        if self.is_terminal {
            eprint!("\r\x1b[2K{line}");
        } else if self.shown_at.get().elapsed() >= LOG_INTERVAL {
            self.shown_at.set(Instant::now());
            eprintln!("{line}");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_terminal {
            self.show("");
        }
    }
}

/// One with no path gets `/v1`.
fn base_url(text: &str) -> Result<String, String> {
    let url = parse_url(text).map_err(|_| "write it like http://127.0.0.1:8000/v1")?;
    Ok(if url.matches('/').count() == 2 || text.trim_end_matches('/').ends_with("/v1") { url + "/v1" } else { url })
}

fn arrivals(text: &str) -> Result<Arrivals, &'static str> {
    serde_json::from_value(text.to_lowercase().into()).map_err(|_| "choose from: poisson, bursty, ramp")
}
