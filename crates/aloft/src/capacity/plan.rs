//! `aloft plan`.

use std::time::Duration;

use aloft_capacity::plan::{Comparison, FallbackUse, Holding, Mix, Plan, plan};
use aloft_capacity::tables::{dollars, figure, percent};
use aloft_capacity::{ModelFiles, Profile, Scenario};
use aloft_checkpoint::{EngineDemand, Footprint, GPUS, Hub, Load, usable_gpu_bytes};
use aloft_fleet::{Description, engine_demand};
use aloft_ledger::report::Query;
use aloft_registry::{Engine, Model, Registry};
use aloft_types::model::PAGE_TOKENS;
use aloft_types::{BatchLimits, KvPrecision, Named, Span, Tier};
use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::options::{FleetOptions, TrafficOptions};
use crate::{Config, block_on, data_dir, output, size, startup};

/// In seconds, and in requests.
const LEAST_EVIDENCE: (f64, usize) = (23.0 * 3_600.0, 1_000);

#[derive(clap::Args)]
#[command(after_help = "It exits 1 if no mix meets the SLO.")]
pub struct Options {
    #[command(flatten)]
    fleet: FleetOptions,
    #[command(flatten)]
    traffic: TrafficOptions,
}

/// A plan, as both kinds of reader get it.
struct Planned {
    json: Value,
    text: String,
}

pub fn run(config: &Config, options: &Options) -> Result<()> {
    let registry = config.read_or_default(options.traffic.data_dir.clone())?;
    let mut plans = Vec::new();
    for model in options.traffic.mixed_models(config)? {
        let planned = plan_one(config, options, Some(&model), &registry, plans.is_empty());
        plans.push(planned.with_context(|| format!("the model `{model}`"))?);
    }
    if plans.is_empty() {
        plans.push(plan_one(config, options, None, &registry, true)?);
    }
    if options.fleet.json {
        let mut report = plans[0].json.clone();
        if plans.len() > 1 {
            report["models"] = plans.iter().map(|plan| plan.json.clone()).collect();
        }
        output::print_json(&report)?;
    } else {
        output::print(&Vec::from_iter(plans.iter().map(|plan| &*plan.text)).join("\n"))?;
    }
    ensure!(
        plans.iter().all(|plan| plan.json["meets_slo"] == true),
        "no mix of these pools met the SLO; the one shown came nearest"
    );
    Ok(())
}

/// With a `name`, it is for that model's requests in the ledger.
fn plan_one(
    config: &Config,
    options: &Options,
    name: Option<&str>,
    registry: &Registry,
    is_first: bool,
) -> Result<Planned> {
    let traffic = name.map_or_else(|| options.traffic.clone(), |name| options.traffic.for_model(name));
    let (scenario, spot_trace) = options.fleet.read(config, &traffic)?;
    let warning = thin_evidence(&scenario);
    let model = scenario.model.as_ref().map(|files| describe(config, files)).transpose()?;
    let slo = scenario.slo;
    for (name, gpu) in scenario.profiles.iter().filter_map(|(name, profile)| {
        Some((name, profile.gpu.as_ref().filter(|_| model.is_some() && profile.memory.is_none())?))
    }) {
        let known = GPUS.map(|(name, _)| name).join(", ");
        ensure!(
            size::gpu(gpu).is_ok(),
            "profile `{name}` has gpu = {gpu:?}; aloft knows {known}, and any other needs `memory`"
        );
    }
    let measured = measured_utilization(config, &options.traffic)?;
    let plan = plan(scenario, spot_trace.as_deref(), |profile, longest| {
        model.as_ref().map_or(Ok(()), |(model, description)| fit(model, description, profile, longest))
    })?;
    let pools = super::pools_toml::write(&plan.best.pools, name, registry, is_first);
    let span = Span(Duration::from_secs_f64(plan.simulated_seconds));
    let heading = name.map(|name| format!("For the model {}.\n", output::printable(name))).unwrap_or_default();
    let caution = warning.as_ref().map(|warning| format!("{warning}\n")).unwrap_or_default();
    let text = format!(
        "{heading}Simulated over {span}, not measured. The SLO is {slo}.\n{caution}\n{}\nFor models.toml:\n{pools}",
        as_text(&plan, measured)
    );
    let mut json = json!(plan);
    (json["simulated"], json["measured_utilization"], json["pools_toml"]) =
        (true.into(), json!(measured), pools.into());
    (json["model"], json["warnings"]) = (name.into(), Value::from_iter(warning));
    Ok(Planned { json, text })
}

/// A short replay has no night and no weekend, and a few requests cannot show a miss rate of one in a hundred.
fn thin_evidence(scenario: &Scenario) -> Option<String> {
    let (requests, seconds) = (scenario.traffic.replay.as_ref()?.len(), scenario.seconds());
    (seconds < LEAST_EVIDENCE.0 || requests < LEAST_EVIDENCE.1).then(|| {
        let span = Span(Duration::from_secs(seconds as u64));
        format!("The evidence is thin: {requests} requests over {span} are scaled to a month, so take the bill and the share within the SLO as a guess.")
    })
}

fn describe(config: &Config, files: &ModelFiles) -> Result<(Model, Description)> {
    let (_, model) = config.model(&files.source)?;
    let mut model = files.engine.into_iter().fold(model, |model, kind| model.with_engine(Engine::new(kind)));
    model.precision = files.precision.unwrap_or(model.precision);
    if let Some(Engine { settings, .. }) = &mut model.engine {
        settings.gpus = files.gpus.map_or(settings.gpus, |gpus| gpus.get().into());
        Model::check_engine_precision(settings.kind, model.precision)
            .map_err(|problem| anyhow!("`precision` {problem}"))?;
    }
    ensure!(model.engine.is_some() || files.gpus.is_none(), "`gpus` in [model] needs an `engine`");
    let description = startup::describe(&model, &Hub::from_env())?;
    Ok((model, description))
}

/// The KV cache is at most what the weights leave.
fn fit(model: &Model, description: &Description, profile: &mut Profile, longest: usize) -> Result<(), String> {
    let gpu = profile.gpu.as_deref().filter(|_| profile.memory.is_none()).map(size::gpu).transpose()?;
    let gpu_bytes = gpu.map(|(_, bytes)| if model.engine.is_some() { usable_gpu_bytes(bytes) } else { bytes });
    let memory = profile.memory.or(gpu_bytes).ok_or("it has no `gpu` or `memory` to check the [model] against")?;
    if longest > description.max_context() {
        let trained = description.max_context();
        return Err(format!("the longest request has {longest} tokens, and the model was trained for {trained}"));
    }
    let (total_bytes, kv_bytes, kv_layout) = match (description, &model.engine) {
        (Description::Architecture(architecture), _) => {
            let batch = BatchLimits { tokens: profile.batch_tokens, sequences: profile.batch_sequences };
            let (precision, kv_precision) = (model.precision, KvPrecision::Auto);
            let one = Load { precision, kv_precision, context: longest, concurrency: 1, batch }.estimate(architecture);
            (one.total(), one.kv_cache, Footprint::of(architecture, precision, kv_precision, batch).kv_layout)
        }
        (Description::Outline(outline), Some(engine)) => {
            let demand = engine_demand(model, outline, &engine.settings);
            let needs = EngineDemand { context: Some(longest), kv_bytes: None, ..demand }.needs(None);
            let needs = needs.map_err(|error| error.problem)?;
            (needs.least_bytes(0), longest.div_ceil(PAGE_TOKENS) as u64 * needs.kv_page_bytes, needs.kv_layout)
        }
        (Description::Outline(_), None) => unreachable!("only a model with an engine is outlined"),
    };
    let spare = memory.checked_sub(total_bytes).ok_or_else(|| {
        let (precision, needed, excess) =
            (model.precision.name(), ByteSize(total_bytes), ByteSize(total_bytes - memory));
        format!("at {precision} the model needs {needed} for the longest request, which is {excess} more than it has")
    })?;
    let sequences = 1.0 + spare as f64 / kv_bytes as f64;
    // A size that a load test measured counts whole tokens, whatever the layout.
    if sequences * (longest as f64) < profile.kv_tokens() as f64 {
        profile.kv_tokens = Some((sequences * kv_layout.kv_pages_for(1, longest) as f64) as usize * PAGE_TOKENS);
        profile.kv_layout = kv_layout;
    }
    Ok(())
}

/// Of the reserved machines in the ledger, over the last 30 days.
fn measured_utilization(config: &Config, traffic: &TrafficOptions) -> Result<Option<f64>> {
    let server = traffic.server(config)?;
    let query = Query::parse(None, Some("30d"), None, Timestamp::now()).map_err(|error| anyhow!(error))?;
    block_on(async {
        let Some(ledger) = data_dir::existing_ledger(&server).await? else { return Ok(None) };
        let report = ledger.report(&query).await?;
        let reserved = report.pools().into_iter().filter(|((_, tier), _)| *tier == Tier::Reserved.name());
        let (used, billed) =
            reserved.fold((0.0, 0.0), |(used, billed), (_, bill)| (used + bill.used.usd(), billed + bill.billed.usd()));
        Ok((billed > 0.0).then_some(used / billed))
    })
}

fn as_text(Plan { best, alternatives, own_or_rent, left_out, .. }: &Plan, measured: Option<f64>) -> String {
    let share = |share: f64| format!("{:.0}%", share * 100.0);
    let pool = |pool: &Holding| {
        let (names, price) =
            ([&pool.name, &pool.profile, pool.tier].map(str::to_owned), format!("${}", figure(pool.hourly_usd)));
        names
            .into_iter()
            .chain([price, range(pool), format!("{:.1}", pool.mean_machines), dollars(pool.monthly_usd)])
            .collect()
    };
    let mut text = output::table(
        &["pool", "profile", "tier", "an hour", "machines", "on average", "a month"],
        3,
        best.pools.iter().map(pool),
    );
    let per_million = best.usd_per_million_tokens.map_or("-".into(), figure);
    text += &format!(
        "\n{} a month, or ${per_million} a million tokens, with {} of requests within the SLO.\n",
        dollars(best.monthly_usd),
        percent(best.slo_attainment)
    );
    if let Some(FallbackUse { share, monthly_usd }) = &best.fallback {
        text += &format!(
            "Of that, {} is for the {} of requests that go to the fallback. Give the model a `fallback` with those prices.\n",
            dollars(*monthly_usd),
            percent(*share)
        );
    }
    text.extend(left_out.iter().map(|(name, why)| output::printable(&format!("`{name}` is left out: {why}.")) + "\n"));

    let other = |mix: &Mix| {
        let mut pools: Vec<_> = mix.pools.iter().map(|pool| format!("{} {}", range(pool), pool.name)).collect();
        pools.extend(mix.fallback.as_ref().map(|_| "the fallback".into()));
        vec![pools.join(", "), dollars(mix.monthly_usd), percent(mix.slo_attainment)]
    };
    if !alternatives.is_empty() {
        text += &format!(
            "\n{}",
            output::table(&["also tried", "a month", "within SLO"], 1, alternatives.iter().map(other))
        );
    }
    let comparison =
        |Comparison { own, rent, break_even_utilization: break_even, simulated_utilization }: &Comparison| {
            let break_even = if *break_even > 1.0 { "never".into() } else { share(*break_even) };
            [own.clone(), rent.clone(), break_even]
                .into_iter()
                .chain([*simulated_utilization, measured].map(|used| used.map_or("-".into(), share)))
                .collect()
        };
    if !own_or_rent.is_empty() {
        let header = ["own", "or rent", "break-even utilization", "simulated", "measured, in the ledger"];
        text += &format!("\n{}", output::table(&header, 2, own_or_rent.iter().map(comparison)));
    }
    text
}

fn range(&Holding { min_machines: least, max_machines: most, .. }: &Holding) -> String {
    if least == most { least.to_string() } else { format!("{least} to {most}") }
}
