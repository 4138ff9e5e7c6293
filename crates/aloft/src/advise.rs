//! `aloft advise`, and the same advice for a running gateway.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aloft_capacity::advice::{Advice, History, PastPool, PastRequest, advise};
use aloft_capacity::tables::dollars;
use aloft_checkpoint::Hub;
use aloft_gateway::Adviser;
use aloft_ledger::Ledger;
use aloft_ledger::report::{Dimension, Query};
use aloft_registry::{Registry, parse_duration, read_text};
use aloft_types::{ErrorKind, Span};
use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::output::{self, cell, items, printable};
use crate::{Config, block_on, data_dir, machine, startup};

const DAY: Duration = Duration::from_secs(86_400);
const WEEK: Duration = Duration::from_secs(7 * 86_400);
/// Machines' lifetimes are stored a little behind the requests.
const LAST_SEEN_LAG: Duration = Duration::from_secs(5);
const USUAL_REQUESTS: usize = 1_000_000;
/// A pool's preemption rate is believed after this many.
const LEAST_PREEMPTIONS: f64 = 3.0;
/// For a model that is not priced: how many prefill tokens take the time of one decode token.
const PREFILL_PER_DECODE: f64 = 10.0;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    window: Window,
    /// What a spot machine costs, as a share of on-demand, for pools that have no spot pool beside them [default: 0.5 on EC2]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    spot_share: Option<f64>,
    /// In place of the registry's data_dir
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args, Clone, Copy, Default)]
pub struct Window {
    /// How much of the latest traffic to replay [default: 7d]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    last: Option<Duration>,
    /// Give no advice on less history than this [default: 24h, or --last if that is less]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    min_history: Option<Duration>,
    /// Replay at most this many requests, the latest [default: 1000000]
    #[arg(long, value_name = "N")]
    max_requests: Option<usize>,
}

pub fn run(config: &Config, options: &Options) -> Result<()> {
    let server = config.read_or_default(options.data_dir.clone())?.server;
    let advice = block_on(async {
        match data_dir::existing_ledger(&server).await? {
            Some(ledger) => read(config.path(), &ledger, options.window, options.spot_share).await,
            None => {
                Ok(no_advice(format!("There is too little history: {} has no ledger yet.", server.data_dir.display())))
            }
        }
    })?;
    Ok(if options.json { output::print_json(&advice) } else { output::print(&as_text(&advice)) }?)
}

pub fn adviser(path: &Path) -> Adviser {
    let path: Arc<Path> = path.into();
    Arc::new(move |ledger| {
        let path = Arc::clone(&path);
        Box::pin(
            async move { read(&path, &ledger, Window::default(), None).await.map_err(|error| format!("{error:#}")) },
        )
    })
}

/// As `--json` prints it.
pub async fn read(path: &Path, ledger: &Ledger, window: Window, spot_share: Option<f64>) -> Result<Value> {
    let now = Timestamp::now();
    let (first, last) = (ledger.first_activity().await?.unwrap_or(now), ledger.last_activity().await?.unwrap_or(now));
    let wanted = window.last.unwrap_or(WEEK);
    let (least, age) = (window.min_history.unwrap_or(DAY.min(wanted)), last.duration_since(first).unsigned_abs());
    if age < least || age.is_zero() {
        let age = Span(Duration::from_secs(age.as_secs()));
        return Ok(no_advice(format!(
            "There is too little history: the ledger covers {age}, and advice needs {}.",
            Span(least)
        )));
    }
    let text = read_text(path)
        .map_err(|problem| anyhow!("advice is about the registry, and {} {}", path.display(), problem.message))?;
    let registry = Registry::parse(&text, path)?;
    let length = whole_days(age.min(wanted).min(registry.retention));
    let most = window.max_requests.unwrap_or(USUAL_REQUESTS);
    let requests = ledger.past_requests(&(last - length..last), None, most).await?;
    let length = match requests.first() {
        Some(oldest) if requests.len() == most => whole_days(last.duration_since(oldest.arrived_at).unsigned_abs()),
        _ => length,
    };
    if length < least {
        let (length, least) = (Span(Duration::from_secs(length.as_secs())), Span(least));
        return Ok(no_advice(format!(
            "There is too little history: {length} of requests can be replayed, and advice needs {least}. Raise --max-requests or `retention`."
        )));
    }

    let period = last - length..last;
    let requests = Vec::from_iter(
        requests.into_iter().filter(|own| own.arrived_at >= period.start).map(|own| replayed(own, period.start)),
    );
    let mut history = History { start: period.start, seconds: length.as_secs_f64(), requests, ..History::default() };
    let billed_usd = add_pools(&mut history, &registry, ledger).await?;
    let (path, replayed_requests) = (path.to_owned(), history.requests.len());
    let advice = in_background(move || {
        let unchecked = add_memory(&mut history, registry).err();
        let mut advice = advise(&text, &path, &history, spot_share)?;
        advice.notes.extend(unchecked.map(|error| {
            format!("Any models are taken to fit on one machine, since their sizes are not known: {error:#}")
        }));
        Ok(advice)
    });
    let mut json = json!(advice.await?);
    let about = json!({ "simulated": true, "since": period.start, "until": period.end, "requests": replayed_requests, "billed_usd": billed_usd });
    json.as_object_mut().into_iter().for_each(|fields| fields.extend(about.as_object().cloned().unwrap_or_default()));
    Ok(json)
}

/// So that nights and days count equally.
fn whole_days(length: Duration) -> Duration {
    if length < DAY { length } else { DAY * (length.as_secs() / DAY.as_secs()) as u32 }
}

fn replayed(request: aloft_ledger::PastRequest, start: Timestamp) -> PastRequest {
    let measures = request.measures;
    let prefill_tokens = measures.input_tokens.saturating_sub(measures.prefix_tokens) as f64;
    let prefill_share = match measures.used_nano_usd {
        0 => prefill_tokens / (prefill_tokens + measures.output_tokens as f64 * PREFILL_PER_DECODE).max(1.0),
        cost => measures.input_nano_usd as f64 / cost as f64,
    };
    let seconds = measures.used_ns as f64 / 1e9;
    PastRequest {
        due: request.arrived_at.duration_since(start).as_secs_f64(),
        model: request.first_model,
        answered_by: request.model,
        workload: request.workload,
        pool: request.pool,
        input_tokens: measures.input_tokens as usize,
        cached_tokens: measures.prefix_tokens as usize,
        output_tokens: measures.output_tokens as usize,
        prefill_seconds: seconds * prefill_share,
        decode_seconds: seconds * (1.0 - prefill_share),
        streaming_seconds: request.decode_time.unwrap_or_default().as_secs_f64(),
    }
}

/// Returns the period's whole bill.
async fn add_pools(history: &mut History, registry: &Registry, ledger: &Ledger) -> Result<f64> {
    let period = history.start..history.start + Duration::from_secs_f64(history.seconds);
    let for_capacity = [ErrorKind::QueueFull, ErrorKind::QueueTimeout, ErrorKind::Overloaded, ErrorKind::NoWorker];
    history.refused_requests = ledger.count_outcomes(&period, for_capacity.map(ErrorKind::code)).await?;
    let machines = ledger.machines_at(period.end - LAST_SEEN_LAG).await?;
    let (report, stored) =
        (ledger.report(&Query::over(&[Dimension::Pool], period)).await?, ledger.measurements().await?);
    // Measurements are stored for a pool's hardware as a gateway completes it. Without that, the usual figures do.
    let mut pools = registry.pools.clone();
    let _ = machine::share_out(&mut pools);
    for pool in &pools {
        let mut past = PastPool { machines: machines.get(&pool.name).copied().unwrap_or(0), ..PastPool::default() };
        for (_, bill) in report.pools().iter().filter(|((name, _), _)| *name == pool.name) {
            past.machine_seconds += bill.machine_time.as_secs_f64();
            past.used_seconds += bill.used_time.as_secs_f64();
            past.billed_usd += bill.billed.usd();
        }
        if let Some(measured) = aloft_fleet::pool_measurements(&stored, pool) {
            let preemptions = measured.preemptions;
            past.boot = measured.boot.map(|boot| boot.as_secs_f64());
            past.mean_lifetime =
                (preemptions.count >= LEAST_PREEMPTIONS).then(|| preemptions.machine_seconds / preemptions.count);
        }
        history.pools.insert(pool.name.clone(), past);
    }
    let live = history
        .requests
        .iter()
        .filter(|own| history.pools.contains_key(&*own.pool))
        .map(|own| own.prefill_seconds + own.decode_seconds);
    history.other_seconds =
        (history.pools.values().map(|past| past.used_seconds).sum::<f64>() - live.sum::<f64>()).max(0.0);
    Ok(report.all_machines().billed.usd())
}

/// It matters only to models that could share a machine.
fn add_memory(history: &mut History, mut registry: Registry) -> Result<()> {
    if registry.models.len() > 1 {
        let sizing = startup::size(&mut registry, &Hub::from_env())?;
        history.weights =
            sizing.models.iter().map(|model| (model.settings.name.clone(), model.needs.least_bytes(0))).collect();
        for pool in &registry.pools {
            history.pools.entry(pool.name.clone()).or_default().memory = pool.hardware.memory_bytes;
        }
    }
    Ok(())
}

/// On a thread that gives way to a gateway's own. Only on Linux is a priority one thread's.
async fn in_background(work: impl FnOnce() -> Result<Advice> + Send + 'static) -> Result<Advice> {
    let (sender, outcome) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().name("advice".into()).spawn(move || {
        #[cfg(target_os = "linux")]
        let _ = rustix::process::nice(19);
        let _ = sender.send(work());
    })?;
    outcome.await.context("the simulation failed")?
}

fn no_advice(reason: String) -> Value {
    json!(Advice { notes: vec![reason], ..Advice::default() })
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.01..=1.0).contains(share)).ok_or("it must be from 0.01 to 1, such as 0.4")
}

fn as_text(advice: &Value) -> String {
    let money = |value: &Value| dollars(value.as_f64().unwrap_or(0.0));
    let mut paragraphs = Vec::new();
    if advice["replayed_usd"].is_number() {
        let [since, until] = ["since", "until"].map(|field| cell(&advice[field])[..16].replace('T', " "));
        let (requests, billed, replayed) =
            (&advice["requests"], money(&advice["billed_usd"]), money(&advice["replayed_usd"]));
        paragraphs.push(format!(
            "Simulated, not measured: a replay of {requests} requests, from {since} to {until} UTC.\nThe ledger billed {billed} for that time, and the replay of the registry as it is now {replayed}."
        ));
        paragraphs.push(match items(&advice["advice"]).len() {
            0 => "No change was found that saves much and keeps the SLO.".into(),
            1 => "One change is worth making.".into(),
            count => format!("Together, these {count} changes save {} a month.", money(&advice["monthly_saving_usd"])),
        });
    }
    for (number, item) in (1..).zip(items(&advice["advice"])) {
        let mut lines = vec![format!(
            "{number}. {} a month: {}",
            money(&item["monthly_saving_usd"]),
            printable(&cell(&item["summary"]))
        )];
        let verify = item["verify"].as_str().map(|command| format!("First check the answers: {command}"));
        lines
            .extend([cell(&item["evidence"])].into_iter().chain(verify).map(|line| format!("   {}", printable(&line))));
        lines.push("   In models.toml, set:\n".into());
        lines.extend(cell(&item["edit"]).lines().map(|line| format!("   {}", printable(line)).trim_end().to_owned()));
        paragraphs.push(lines.join("\n"));
    }
    paragraphs.extend(items(&advice["notes"]).map(|note| printable(&cell(note))));
    paragraphs.join("\n\n") + "\n"
}
