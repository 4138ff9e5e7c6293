//! Counters and histograms. Every label's value comes from the registry or from us, so clients cannot add series.

use std::collections::HashMap;
use std::time::Duration;

use aloft_ledger::{Labels, Machine, PER_TOKEN, Recorder, RequestRow};
use aloft_types::{Activity, DeviceTime, Limit, Named, NanoUsd};
use aloft_wire::admin::BootPhases;
use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{Counter, CounterVec, Histogram, HistogramOpts, HistogramVec, Opts, Registry};
use tokio::time::{Instant, sleep};

const REQUEST_SECONDS: &[f64] =
    &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0, 60.0, 120.0, 300.0];
const TOKEN_SECONDS: &[f64] = &[0.0025, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5];
const BATCH_SIZES: &[f64] = &[1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0];
const TICK_SECONDS: &[f64] = &[0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0];
const BOOT_SECONDS: &[f64] = &[0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 60.0, 120.0, 300.0, 900.0];
const BILLING_INTERVAL: Duration = Duration::from_secs(1);

pub struct Metrics {
    registry: Registry,
    requests: CounterVec,
    tokens: CounterVec,
    prefix_tokens: CounterVec,
    drafted: CounterVec,
    accepted: CounterVec,
    cache: CounterVec,
    duration: HistogramVec,
    first_token: HistogramVec,
    queue: HistogramVec,
    per_token: HistogramVec,
    batch: HistogramVec,
    busy: CounterVec,
    limited: CounterVec,
    preemptions: CounterVec,
    decisions: CounterVec,
    ticks: Histogram,
    boots: HistogramVec,
    billed: CounterVec,
    used: CounterVec,
    idle: CounterVec,
    /// By pool and tier: dollars of use that the idle counter has yet to allow for. A request's cost is known only
    /// at its end, and a counter cannot go back.
    credit: Mutex<HashMap<(String, String), f64>>,
}

/// One pool's series, looked up once so that a step takes no lock to count itself.
pub struct LinkMetrics {
    batch: Histogram,
    prefill: Counter,
    decode: Counter,
    limited: Vec<Counter>,
    preemptions: Counter,
}

/// Names and labels are constants, so a failure here is a bug.
pub fn register<C: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<C>) -> C {
    metric.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric)).expect("the metric is valid")
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new();
        #[cfg(target_os = "linux")]
        let _ = registry.register(Box::new(prometheus::process_collector::ProcessCollector::for_self()));
        let counter = |name: &str, labels: &[&str], help: &str| {
            register(&registry, CounterVec::new(Opts::new(name, help), labels))
        };
        let histogram = |name: &str, label: &str, buckets: &[f64], help: &str| {
            register(&registry, HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.into()), &[label]))
        };
        let time = |name: &str, help: &str| histogram(name, "model", REQUEST_SECONDS, help);
        let ticks = HistogramOpts::new("aloft_control_tick_seconds", "The time to plan and publish a routing table.");
        let boots =
            HistogramOpts::new("aloft_boot_phase_seconds", "Each phase from a machine's launch to its first token.");
        Self {
            boots: register(&registry, HistogramVec::new(boots.buckets(BOOT_SECONDS.into()), &["pool", "phase"])),
            requests: counter("aloft_requests_total", &["model", "workload", "outcome"], "Requests that have ended."),
            tokens: counter("aloft_tokens_total", &["model", "workload", "direction"], "Tokens in and out."),
            prefix_tokens: counter(
                "aloft_prefix_cached_tokens_total",
                &["model"],
                "Input tokens found in the prefix cache.",
            ),
            drafted: counter(
                "aloft_draft_tokens_total",
                &["model"],
                "Tokens that speculation drafted, and had checked.",
            ),
            accepted: counter("aloft_accepted_draft_tokens_total", &["model"], "Those of them that were right."),
            cache: counter(
                "aloft_response_cache_total",
                &["model", "result"],
                "Requests, by what the response cache did.",
            ),
            duration: time("aloft_request_duration_seconds", "From arrival to the end of an answer."),
            first_token: time("aloft_first_token_seconds", "TTFT: from arrival to the first token."),
            queue: time("aloft_queue_seconds", "From admission to the first step."),
            per_token: histogram(
                "aloft_per_token_seconds",
                "model",
                TOKEN_SECONDS,
                "TPOT: each answer's mean time between tokens.",
            ),
            batch: histogram("aloft_batch_sequences", "pool", BATCH_SIZES, "Sequences in each step."),
            busy: counter(
                "aloft_busy_seconds_total",
                &["pool", "work"],
                "Workers' time on prefill (`reading`) and decode (`writing`).",
            ),
            limited: counter(
                "aloft_limited_seconds_total",
                &["pool", "limit"],
                "Busy time, by what held each step back.",
            ),
            preemptions: counter(
                "aloft_preemptions_total",
                &["pool"],
                "Sequences that gave up their place in the batch or their KV cache.",
            ),
            decisions: counter("aloft_decisions_total", &["action"], "The fleet's decisions."),
            ticks: register(&registry, Histogram::with_opts(ticks.buckets(TICK_SECONDS.into()))),
            billed: counter(
                "aloft_billed_usd_total",
                &["pool", "tier"],
                "Machines' time at their rates, and upstreams' charges.",
            ),
            used: counter(
                "aloft_used_usd_total",
                &["pool", "tier", "model", "workload"],
                "The part of the bill that requests used.",
            ),
            idle: counter("aloft_idle_usd_total", &["pool", "tier"], "The rest of the bill."),
            credit: Mutex::default(),
            registry,
        }
    }

    pub fn gather(&self) -> Vec<MetricFamily> {
        self.registry.gather()
    }

    pub fn count_drafts(&self, model: &str, time: DeviceTime) {
        if time.drafted_tokens > 0 {
            self.drafted.with_label_values(&[model]).inc_by(time.drafted_tokens as f64);
            self.accepted.with_label_values(&[model]).inc_by(time.accepted_tokens as f64);
        }
    }

    pub fn count_request(&self, legs: &[RequestRow]) {
        legs.iter().filter(|leg| leg.measures.used_nano_usd > 0).for_each(|leg| self.count_use(leg));
        let Some(request) = legs.first().filter(|request| request.measures.requests > 0) else { return };
        let (model, workload) = (&*request.labels.model, &*request.labels.workload);
        let output_tokens: u64 = legs.iter().map(|leg| leg.measures.output_tokens).sum();
        self.requests.with_label_values(&[model, workload, &request.outcome]).inc();
        self.tokens.with_label_values(&[model, workload, "input"]).inc_by(request.measures.input_tokens as f64);
        self.tokens.with_label_values(&[model, workload, "output"]).inc_by(output_tokens as f64);
        self.prefix_tokens.with_label_values(&[model]).inc_by(request.measures.prefix_tokens as f64);
        request.cache.iter().for_each(|result| self.cache.with_label_values(&[model, result]).inc());

        // Nobody waits for a batch's lines, and a refusal or a cache hit would flatter the model.
        if request.custom_id.is_none() && request.measures.cache_hits == 0 {
            let whole = (request.measures.failures == 0).then_some(request.total);
            let decode = whole
                .zip(request.first_token)
                .filter(|_| output_tokens > 1)
                .map(|(end, first)| end.saturating_sub(first));
            let per_token = decode.map(|time| time.div_f64((output_tokens - 1) as f64));
            let times = [
                (&self.duration, whole),
                (&self.first_token, request.first_token),
                (&self.queue, request.queued),
                (&self.per_token, per_token),
            ];
            for (histogram, time) in times {
                time.inspect(|time| histogram.with_label_values(&[model]).observe(time.as_secs_f64()));
            }
        }
    }

    pub fn for_link(&self, pool: &str) -> LinkMetrics {
        LinkMetrics {
            batch: self.batch.with_label_values(&[pool]),
            prefill: self.busy.with_label_values(&[pool, "reading"]),
            decode: self.busy.with_label_values(&[pool, "writing"]),
            limited: Limit::ALL.iter().map(|limit| self.limited.with_label_values(&[pool, limit.name()])).collect(),
            preemptions: self.preemptions.with_label_values(&[pool]),
        }
    }

    /// Advances the counters of money, for ever.
    pub async fn count_costs(&self, recorder: &Recorder) {
        let mut counted_until = Instant::now();
        loop {
            sleep(BILLING_INTERVAL).await;
            let time = counted_until.elapsed();
            counted_until += time;
            for machine in recorder.running() {
                self.count_time(machine, time);
            }
        }
    }

    pub fn count_boot(&self, pool: &str, phases: BootPhases) {
        for (phase, seconds) in phases.named() {
            self.boots.with_label_values(&[pool, phase]).observe(seconds);
        }
    }

    pub fn count_tick(&self, time: Duration) {
        self.ticks.observe(time.as_secs_f64());
    }

    pub fn count_decision(&self, action: &str) {
        self.decisions.with_label_values(&[action]).inc();
    }

    fn count_use(&self, leg: &RequestRow) {
        let (Labels { pool, tier, model, workload, .. }, usd) =
            (&leg.labels, NanoUsd(leg.measures.used_nano_usd).usd());
        self.used.with_label_values(&[pool, tier, model, workload]).inc_by(usd);
        if tier == PER_TOKEN {
            self.billed.with_label_values(&[pool, tier]).inc_by(usd);
        } else {
            *self.credit.lock().entry((pool.clone(), tier.clone())).or_default() += usd;
        }
    }

    fn count_time(&self, Machine { pool, tier, rate, .. }: Machine, time: Duration) {
        let Some(usd) = rate.map(|rate| rate.cost(time).usd()) else { return };
        let (billed, idle) =
            (self.billed.with_label_values(&[&pool, &tier]), self.idle.with_label_values(&[&pool, &tier]));
        let mut credits = self.credit.lock();
        let credit = credits.entry((pool, tier)).or_default();
        billed.inc_by(usd);
        idle.inc_by((usd - *credit).max(0.0));
        *credit = (*credit - usd).max(0.0);
    }
}

impl LinkMetrics {
    pub fn count_step(&self, sequences: usize) {
        self.batch.observe(sequences as f64);
    }

    pub fn count_activity(&self, activity: &Activity) {
        self.prefill.inc_by(activity.prefill.as_secs_f64());
        self.decode.inc_by(activity.decode.as_secs_f64());
        for (counter, time) in self.limited.iter().zip(activity.limited) {
            counter.inc_by(time.as_secs_f64());
        }
        self.preemptions.inc_by(activity.preemptions as f64);
    }
}
