//! `[pools.NAME]` and `[fleet]`.

use std::path::Path;
use std::time::Duration;

use aloft_types::{Device, Hardware, HourlyRate, Kernels, NanoUsd, Pool, Provider, Tier};
use jiff::civil::Time;

use crate::Problem;
use crate::providers::{self, provider};
use crate::schedule::schedule;
use crate::sections::{FLEET, POOL, check_name};
use crate::table::{Entry, Table};
use crate::values::{
    boolean, bytes, count, dollars, duration, factor, name, parse_url, rate, string, strings, time_of_day,
};

pub const MAX_MACHINES: usize = 10_000;
const MAX_PURCHASE_USD: f64 = 1e7;
const USUAL_YEARS: f32 = 3.0;
const HOURS_PER_YEAR: f64 = 8_760.0;
const LEAST_LIFETIME: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, PartialEq)]
pub struct Fleet {
    /// No machine is rented that would take all of them together past this.
    pub max_rate: Option<HourlyRate>,
    /// Where rented machines reach the gateway, or it and its standbys. Empty for the address that it listens on.
    pub join_urls: Vec<String>,
    /// When the daily audit is sent, in UTC.
    pub audit_at: Time,
}

impl Default for Fleet {
    fn default() -> Self {
        Self { max_rate: None, join_urls: Vec::new(), audit_at: Time::constant(9, 0, 0, 0) }
    }
}

/// The pools of a file that names none.
pub fn default_pools() -> Vec<Pool> {
    vec![Pool::new("local", Provider::Embedded)]
}

pub fn pools(tables: &Table<'_>, base: &Path) -> Result<Vec<Pool>, Problem> {
    let mut pools: Vec<Pool> = Vec::new();
    for entry in &tables.entries {
        let pool = pool(entry, base)?;
        if pool.provider == Provider::Embedded && pools.iter().any(|other| other.provider == pool.provider) {
            let hint = "it is the machine that aloft runs on; give this one a `provider`: manual, process, command, kubernetes or ec2";
            return Err(entry.problem("there can be only one embedded pool").hint(hint));
        }
        pools.push(pool);
    }
    Ok(if pools.is_empty() { default_pools() } else { pools })
}

fn pool(entry: &Entry<'_>, base: &Path) -> Result<Pool, Problem> {
    let table = POOL.open(entry, "pools")?;
    check_name(entry)?;
    let default = Pool::new(entry.key, provider(entry, &table, base)?);
    let min_machines = table.get("min_machines", count(0..=MAX_MACHINES))?.unwrap_or(default.min_machines);
    let max_machines = table.get("max_machines", |value| {
        count(min_machines..=MAX_MACHINES)(value).map_err(|problem| problem.hint("it cannot be under `min_machines`"))
    })?;
    let most = max_machines.unwrap_or(MAX_MACHINES);
    let schedule = schedule(&table, most, "it cannot be over `max_machines`")?;
    if let Some(entry) = table.entry("schedule").filter(|_| !default.provider.rents()) {
        return Err(entry.problem("aloft launches no machine in this pool, so a `schedule` would do nothing"));
    }
    let tier = table.get("tier", name)?.unwrap_or(default.tier);
    let (running, purchase) = (table.get("hourly_usd", rate)?, hourly_purchase(&table, tier)?);
    let hourly =
        purchase.map(|purchase| HourlyRate(NanoUsd(purchase.0 + running.map_or(0, |rate| rate.0.0)))).or(running);
    Ok(Pool {
        tier,
        rate: providers::price(entry, &default.provider, tier, hourly)?,
        is_bought: purchase.is_some(),
        hardware: hardware(&table)?,
        min_machines,
        max_machines: max_machines.unwrap_or(default.max_machines.max(min_machines).max(schedule.highest())),
        schedule,
        idle_timeout: table.get("idle_timeout", duration)?.unwrap_or(default.idle_timeout),
        when_idle: table.get("when_idle", name)?.unwrap_or(default.when_idle),
        max_lifetime: table
            .get("max_lifetime", |value| match duration(value)? {
                lifetime if lifetime < LEAST_LIFETIME => {
                    Err(Problem::new("is too short for a machine to boot and be replaced"))
                }
                lifetime => Ok(lifetime),
            })?
            .or(default.max_lifetime),
        boot_timeout: table.get("boot_timeout", duration)?.unwrap_or(default.boot_timeout),
        orphan_timeout: table.get("orphan_timeout", duration)?.or(default.orphan_timeout),
        ..default
    })
}

/// A bought machine's price, spread over its life.
fn hourly_purchase(table: &Table<'_>, tier: Tier) -> Result<Option<NanoUsd>, Problem> {
    let price = table.get("purchase_usd", |value| match dollars(value)? {
        _ if tier != Tier::Reserved => {
            Err(Problem::new("is for a machine that you own").hint("set `tier = \"reserved\"`"))
        }
        price if price.usd() > MAX_PURCHASE_USD => {
            Err(Problem::new(format!("must be at most {MAX_PURCHASE_USD}, for one machine")))
        }
        price => Ok(price),
    })?;
    let years = table.get("years", |value| match price {
        Some(_) => factor(0.1..=30.0)(value),
        None => Err(Problem::new("is the life of a machine that you own").hint("set `purchase_usd` too")),
    })?;
    let hours = f64::from(years.unwrap_or(USUAL_YEARS)) * HOURS_PER_YEAR;
    Ok(price.and_then(|price| NanoUsd::from_usd(price.usd() / hours)))
}

fn hardware(table: &Table<'_>) -> Result<Hardware, Problem> {
    let default = Hardware::default();
    let device = table.get("device", |value| {
        let text = string(value)?;
        text.parse::<Device>().map_err(|hint| Problem::new(format!("cannot be {text:?}")).hint(hint))
    })?;
    let kernels = table.get("kernels", |value| match (name(value)?, device) {
        (kernels, Some(gpu @ (Device::Cuda(_) | Device::Metal))) if kernels != Kernels::Auto => {
            Err(Problem::new(format!("is for the CPU, and this pool's device is {gpu}")).hint("leave it out"))
        }
        (kernels, _) => Ok(kernels),
    })?;
    Ok(Hardware {
        device: device.unwrap_or(default.device),
        memory_bytes: table.get("memory", bytes)?,
        model_cache_bytes: table.get("model_cache_limit", bytes)?,
        threads: table.get("threads", count(1..=1024))?,
        kernels: kernels.unwrap_or(default.kernels),
        cuda_graphs: table.get("cuda_graphs", boolean)?.unwrap_or(default.cuda_graphs),
        ..default
    })
}

pub fn fleet(table: &Table<'_>, pools: &[Pool]) -> Result<Fleet, Problem> {
    FLEET.check(table)?;
    let max_rate = table.get("max_hourly_usd", |value| {
        if let Some(pool) = pools.iter().find(|pool| pool.provider.rents() && pool.rate.is_none()) {
            let problem = Problem::new(format!("could not hold back the pool `{}`, which has no price", pool.name));
            return Err(problem.hint(format!("set `hourly_usd` under [pools.{}]", pool.name)));
        }
        let always = |pool: &Pool| if pool.provider == Provider::Embedded { 1 } else { pool.min_machines as u64 };
        let costs = pools.iter().filter_map(|pool| Some(pool.rate?.0.0.saturating_mul(always(pool))));
        let least = NanoUsd(costs.fold(0, u64::saturating_add));
        match rate(value)? {
            max if max.0 < least => Err(Problem::new(format!("is under the {least} of the machines that always run"))
                .hint("it counts every machine, the embedded one and each pool's `min_machines` too")),
            max => match pools.iter().find(|pool| {
                pool.provider.rents() && pool.max_machines > 0 && pool.rate.is_some_and(|rate| rate.0 > max.0)
            }) {
                Some(pool) => {
                    Err(Problem::new(format!("is under the price of one machine of the pool `{}`", pool.name))
                        .hint("raise it, or set that pool's `max_machines = 0`"))
                }
                None => Ok(max),
            },
        }
    })?;
    Ok(Fleet {
        max_rate,
        join_urls: table
            .get("join_url", |value| strings(value)?.iter().map(|url| parse_url(url)).collect())?
            .unwrap_or_default(),
        audit_at: table.get("audit_at", time_of_day)?.unwrap_or(Fleet::default().audit_at),
    })
}
