//! What `aloft check` and `aloft status` say of upstreams.

use aloft_registry::{HourlyServer, Parameter, ParameterValue, Price, Registry, Upstream, UpstreamKind};
use aloft_types::Named;
use aloft_wire::admin::{ServerStatus, Status};
use serde_json::{Value, json};

use crate::output::{self, usd};

/// A header or a parameter whose name holds one of these is taken to be a secret.
const SECRET_WORDS: [&str; 5] = ["authorization", "key", "token", "secret", "password"];

pub fn check_text(registry: &Registry) -> String {
    let mut text = String::new();
    for upstream @ Upstream { name, urls, model, kind, .. } in &registry.upstreams {
        let program = if *kind == UpstreamKind::Generic { String::new() } else { format!(" on {}", kind.name()) };
        text += &format!("\nmodel {name}: {model}{program} at {}, {}\n", urls.join(", "), price_text(upstream));
        text.extend(warnings(registry, upstream).iter().map(|warning| format!("  warning: {warning}\n")));
    }
    text
}

pub fn check_json(registry: &Registry) -> Value {
    let entry = |upstream @ Upstream { name, urls, model, kind, .. }: &Upstream| json!({ "name": name, "urls": urls, "model": model, "kind": kind.name(), "warnings": warnings(registry, upstream) });
    registry.upstreams.iter().map(entry).collect()
}

/// Empty if there are no upstreams.
pub fn status_table(status: &Status) -> String {
    let mut rows = Vec::new();
    for upstream in &status.upstreams {
        rows.extend(upstream.servers.iter().map(|server| {
            let ServerStatus { id, url, tier, running, hourly_usd, .. } = server;
            let texts = [&upstream.name, id, url, tier, &state_text(server)].map(String::clone);
            texts.into_iter().chain([running.to_string(), upstream.queued.to_string(), usd(*hourly_usd)]).collect()
        }));
    }
    let header = ["upstream", "server", "url", "tier", "state", "running", "queued", "an hour"];
    if rows.is_empty() { String::new() } else { format!("\n{}", output::table(&header, 5, rows)) }
}

/// `max_hourly_usd` limits only the machines of pools.
pub fn hourly_cost_text(Status { fleet, upstream_hourly_usd, .. }: &Status) -> String {
    let cap = fleet.max_hourly_usd.map(|limit| format!(", of at most {}", usd(limit))).unwrap_or_default();
    let total = format!("\nThe fleet costs {} an hour", usd(fleet.hourly_usd));
    if *upstream_hourly_usd == 0.0 {
        return format!("{total}{cap}.\n");
    }
    let pools = usd((fleet.hourly_usd - upstream_hourly_usd).max(0.0));
    format!("{total}: {} for upstream servers, and {pools} for pools{cap}.\n", usd(*upstream_hourly_usd))
}

fn state_text(server: &ServerStatus) -> String {
    match (&*server.state, &server.problem, &server.last_failure) {
        ("draining" | "drained", ..) => server.state.clone(),
        (_, Some(problem), _) => format!("ejected: it {problem}"),
        (_, None, Some(failure)) => format!("failing: it {failure}"),
        (_, None, None) => "in use".into(),
    }
}

fn price_text(upstream: &Upstream) -> String {
    match upstream.price {
        Some(Price::Tokens(prices)) => {
            let cached = prices.cached_input.map(|price| format!(" ({price} if cached)")).unwrap_or_default();
            format!("{} in{cached} and {} out a million tokens", prices.input, prices.output)
        }
        Some(Price::Hourly(rate)) => format!("{} an hour for each server", rate.0),
        None => "no price".into(),
    }
}

/// The settings that would do nothing, or not what they seem to.
fn warnings(registry: &Registry, upstream: &Upstream) -> Vec<String> {
    let mut warnings = secret_warnings(upstream);
    warnings.extend(price_warnings(registry, upstream));
    let has_priorities = registry.workloads.iter().any(|workload| workload.priority != registry.workloads[0].priority);
    let takes_priorities = matches!(upstream.kind, UpstreamKind::Vllm | UpstreamKind::Sglang);
    if has_priorities && !takes_priorities && upstream.max_requests == Upstream::new("", Vec::new()).max_requests {
        warnings.push(
            "workloads' priorities do nothing here; set `upstream.max_requests` to what its servers run at once, or \
             `upstream.kind` if they are vLLM or SGLang"
                .into(),
        );
    }
    warnings
}

fn secret_warnings(upstream: &Upstream) -> Vec<String> {
    let unset = |key: &str, variable: &str| {
        let is_unset = crate::variable(variable).is_none();
        is_unset.then(|| format!("the variable that `{key}` names is not set here, and the gateway will need it"))
    };
    let mut warnings =
        Vec::from_iter(upstream.api_key_env.as_ref().and_then(|variable| unset("api_key_env", variable)));
    for (table, parameters) in [("headers", &upstream.headers), ("query", &upstream.query)] {
        for Parameter { name, value } in parameters {
            let is_secret = SECRET_WORDS.iter().any(|word| name.to_lowercase().contains(word));
            warnings.extend(match value {
                ParameterValue::Variable(variable) => unset(&format!("{table}_env.{name}"), variable),
                ParameterValue::Text(_) => is_secret
                    .then(|| format!("`{table}.{name}` looks like a secret; name a variable for it in `{table}_env`")),
            });
        }
    }
    warnings
}

fn price_warnings(registry: &Registry, upstream: &Upstream) -> Vec<String> {
    let mut warnings = Vec::new();
    let is_hourly = matches!(upstream.price, Some(Price::Hourly(_)));
    if upstream.tier.is_some() && !is_hourly {
        warnings.push("`tier` does nothing without `hourly_usd`".into());
    }
    if upstream.price.is_none() && registry.workloads.iter().any(|workload| workload.budget.is_some()) {
        warnings.push(format!(
            "budgets do not count its requests; set `input_usd_per_million` and `output_usd_per_million`, or \
             `hourly_usd`, under [models.{}]",
            upstream.name
        ));
    }
    let shared = HourlyServer::all_of(&registry.upstreams).into_iter();
    for HourlyServer { url, pool, rate, tier } in shared.filter(|server| upstream.urls.contains(&server.url)) {
        let has_other_terms =
            upstream.price != Some(Price::Hourly(rate)) || upstream.tier.is_some_and(|own| own != tier);
        if is_hourly && has_other_terms {
            let terms = format!("{pool}, {}, at {} an hour", tier.name(), rate.0);
            warnings
                .push(format!("its `hourly_usd` and `tier` do nothing for {url}, which is billed once, as {terms}"));
        } else if upstream.price.is_none() {
            warnings
                .push(format!("its requests pay for none of {url}, which is {pool}; give it the same `hourly_usd`"));
        }
    }
    warnings
}
