//! A pool's `provider`, and the table of that provider's own settings.

use std::path::Path;
use std::time::Duration;

use aloft_types::{Ec2, HourlyRate, Pods, Programs, Provider, Tier};
use toml::de::DeValue;

use crate::Problem;
use crate::sections::{COMMAND, EC2, KUBERNETES, Section};
use crate::source::resolve_path;
use crate::table::{Entry, Table};
use crate::values::{duration, http_url, one_of, rate, string, strings};

const PROGRAM_TIMEOUT: Duration = Duration::from_secs(120);
/// Long enough for a cluster autoscaler to bring a GPU node.
const PENDING_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const EC2_TIMEOUT: Duration = Duration::from_secs(30);
const METADATA_URL: &str = "http://169.254.169.254";
const MAX_LISTED: usize = 40;
/// EC2 takes 16 KB of user data, and the rest of the script needs some.
const MAX_SCRIPT_BYTES: usize = 12_000;

/// A key that the provider cannot act on is refused, so that nobody relies on it.
pub fn provider(entry: &Entry<'_>, table: &Table<'_>, base: &Path) -> Result<Provider, Problem> {
    const NAMES: [&str; 6] = ["embedded", "manual", "process", "command", "kubernetes", "ec2"];
    const FOR_WORKERS: [&str; 3] = ["max_machines", "idle_timeout", "orphan_timeout"];
    const FOR_RENTING: [&str; 4] = ["min_machines", "when_idle", "max_lifetime", "boot_timeout"];
    let name = table.get("provider", one_of(&NAMES))?.unwrap_or("embedded");
    let own = |section: &Section| {
        let own = table.table(name, section.header.trim_matches(['[', ']']))?;
        section.check(&own).map(|()| own)
    };
    let provider = match name {
        "manual" => Provider::Manual,
        "process" => Provider::Process,
        "command" => Provider::Command(programs(entry, &own(&COMMAND)?, base)?),
        "kubernetes" => Provider::Kubernetes(pods(entry, &own(&KUBERNETES)?, base)?),
        "ec2" => Provider::Ec2(ec2(entry, &own(&EC2)?)?.into()),
        _ => Provider::Embedded,
    };
    let needs = |key: &str| match key {
        "command" | "kubernetes" | "ec2" if key != name => Some(key.to_owned()),
        _ if FOR_RENTING.contains(&key) && !provider.rents() => Some(format!("one of {}", NAMES[2..].join(", "))),
        _ if FOR_WORKERS.contains(&key) && name == "embedded" => Some(format!("one of {}", NAMES[1..].join(", "))),
        _ => None,
    };
    match table.entries.iter().find_map(|entry| Some((entry, needs(entry.key)?))) {
        Some((stray, providers)) => Err(stray
            .problem(format!("`{}` does not apply to a pool whose provider is {name}", stray.key))
            .hint(format!("leave it out, or set `provider` to {providers}"))),
        None => Ok(provider),
    }
}

/// The most that one of the pool's machines can cost. EC2 is never asked for one with no limit on that.
pub fn price(
    pool: &Entry<'_>,
    provider: &Provider,
    tier: Tier,
    given: Option<HourlyRate>,
) -> Result<Option<HourlyRate>, Problem> {
    let Provider::Ec2(ec2) = provider else { return Ok(given) };
    let dearest = ec2.instance_types.iter().filter_map(|(_, rate)| *rate).max_by_key(|rate| rate.0);
    let (problem, hint) = match (tier, given, dearest) {
        (Tier::Spot, _, Some(_)) => ("is spot, so its prices come from EC2", "make `instance_types` a list of names"),
        (Tier::Spot, None, None) => ("has no price ceiling", "set `hourly_usd` to the most that one machine may cost"),
        (_, None, None) => {
            ("has no price", "set `hourly_usd`, or price each type: instance_types = { \"g6.xlarge\" = 0.80 }")
        }
        (_, Some(_), Some(_)) => ("has prices in both `hourly_usd` and `instance_types`", "keep one of them"),
        _ => return Ok(given.or(dearest)),
    };
    Err(pool.problem(format!("the pool `{}` {problem}", pool.key)).hint(hint))
}

fn lacks(pool: &Entry<'_>, provider: &str, key: &str, example: &str) -> Problem {
    let hint = format!("under [pools.{}.{provider}], add: {key} = {example}", pool.key);
    pool.problem(format!("the pool `{}` has no `{key}`", pool.key)).hint(hint)
}

fn programs(pool: &Entry<'_>, table: &Table<'_>, base: &Path) -> Result<Programs, Problem> {
    let required = |key: &str| {
        table.get(key, program)?.ok_or_else(|| lacks(pool, "command", key, &format!("\"./my-cloud {key}\"")))
    };
    Ok(Programs {
        launch: required("launch")?,
        list: required("list")?,
        terminate: required("terminate")?,
        folder: base.join("."),
        timeout: table.get("timeout", duration)?.unwrap_or(PROGRAM_TIMEOUT),
    })
}

/// A list is a program and its arguments, and a string is a line for the shell.
fn program(value: &DeValue<'_>) -> Result<Vec<String>, Problem> {
    match value.as_array() {
        Some(words) if words.is_empty() => Err(Problem::new("is empty")),
        Some(_) => strings(value),
        None => Ok(vec!["sh".into(), "-c".into(), string(value)?]),
    }
}

fn pods(pool: &Entry<'_>, table: &Table<'_>, base: &Path) -> Result<Pods, Problem> {
    let path = |value: &DeValue<'_>| string(value).map(|path| resolve_path(&path, base));
    Ok(Pods {
        template: table
            .get("template", path)?
            .ok_or_else(|| lacks(pool, "kubernetes", "template", "\"worker.yaml\""))?,
        namespace: table.get("namespace", identifier("", "aloft"))?,
        kubeconfig: table.get("kubeconfig", path)?,
        context: table.get("context", string)?,
        pending_timeout: table.get("pending_timeout", duration)?.unwrap_or(PENDING_TIMEOUT),
    })
}

fn ec2(pool: &Entry<'_>, table: &Table<'_>) -> Result<Ec2, Problem> {
    let list = |key, prefix, example| table.get(key, identifiers(prefix, example)).map(Option::unwrap_or_default);
    let region = table.get("region", region)?;
    let types = table.get("instance_types", instance_types)?;
    let ec2 = Ec2 {
        region: region.ok_or_else(|| lacks(pool, "ec2", "region", "\"us-east-1\""))?,
        image: table.get("image", identifier("ami-", "ami-0123456789abcdef0"))?,
        launch_template: table.get("launch_template", string)?,
        instance_types: types.ok_or_else(|| lacks(pool, "ec2", "instance_types", "[\"g6.xlarge\", \"g5.xlarge\"]"))?,
        subnets: list("subnets", "subnet-", "subnet-0123456789abcdef0")?,
        zones: list("zones", "", "us-east-1a")?,
        security_groups: list("security_groups", "sg-", "sg-0123456789abcdef0")?,
        instance_profile: table.get("instance_profile", string)?,
        tags: table.get("tags", tags)?.unwrap_or_default(),
        setup: table.get("setup", script)?,
        command: table.get("command", start_command)?.unwrap_or("aloft".into()),
        endpoint: table.get("endpoint", http_url)?,
        metadata_url: table.get("metadata_url", http_url)?.unwrap_or(METADATA_URL.into()),
        timeout: table.get("timeout", duration)?.unwrap_or(EC2_TIMEOUT),
    };
    let stranger = ec2.zones.iter().find(|zone| !zone.starts_with(&ec2.region));
    match table.entry("zones") {
        _ if ec2.image.is_none() && ec2.launch_template.is_none() => Err(lacks(pool, "ec2", "image", "\"ami-…\"")),
        Some(zones) if !ec2.subnets.is_empty() => {
            Err(zones.problem("`zones` cannot stand beside `subnets`").hint("each subnet is in one zone already"))
        }
        Some(zones) if let Some(zone) = stranger => {
            Err(zones.problem(format!("the zone {zone} is not in {}", ec2.region)))
        }
        _ => Ok(ec2),
    }
}

fn region(value: &DeValue<'_>) -> Result<String, Problem> {
    match identifier("", "us-east-1")(value)? {
        name if name.ends_with(|last: char| last.is_ascii_digit()) => Ok(name),
        name => {
            Err(Problem::new(format!("cannot be {name:?}")).hint("write it like \"us-east-1\"; a zone goes in `zones`"))
        }
    }
}

fn start_command(value: &DeValue<'_>) -> Result<String, Problem> {
    match script(value)? {
        line if line.contains("aloft worker") => {
            Err(Problem::new("must end before `worker`").hint("aloft adds `worker --join …` to it"))
        }
        line => Ok(line),
    }
}

/// A list of names, or a table of their prices.
fn instance_types(value: &DeValue<'_>) -> Result<Vec<(String, Option<HourlyRate>)>, Problem> {
    let Some(prices) = value.as_table().map(Table::new).filter(|prices| !prices.entries.is_empty()) else {
        return Ok(identifiers("", "g6.xlarge")(value)?.into_iter().map(|name| (name, None)).collect());
    };
    let priced = |Entry { key, value, .. }: &Entry<'_>| match value.get_ref().as_table() {
        Some(_) => Err(Problem::new("needs quotes around each name").hint("write it like { \"g6.xlarge\" = 0.80 }")),
        None => Ok((check_identifier((*key).into(), "", "g6.xlarge")?, Some(rate(value.get_ref())?))),
    };
    prices.entries.iter().map(priced).collect()
}

fn tags(value: &DeValue<'_>) -> Result<Vec<(String, String)>, Problem> {
    let table = value.as_table().filter(|table| table.len() <= MAX_LISTED).map(Table::new);
    let table = table.ok_or_else(|| {
        Problem::new(format!("must be a table of at most {MAX_LISTED}")).hint("write it like { team = \"search\" }")
    })?;
    let tag = |Entry { key, value, .. }: &Entry<'_>| match key.split_once(':') {
        Some((owner @ ("aloft" | "aws"), _)) => {
            Err(Problem::new(format!("cannot have {key:?}, which is {owner}'s own")))
        }
        _ => Ok(((*key).into(), string(value.get_ref())?)),
    };
    table.entries.iter().map(tag).collect()
}

/// It runs on Linux, whatever line endings the file has.
fn script(value: &DeValue<'_>) -> Result<String, Problem> {
    match string(value)?.replace("\r\n", "\n") {
        text if text.len() > MAX_SCRIPT_BYTES => Err(Problem::new(format!("is over {MAX_SCRIPT_BYTES} bytes"))
            .hint("put the rest into the image, or download it")),
        text => Ok(text),
    }
}

fn identifier(prefix: &str, example: &str) -> impl FnOnce(&DeValue<'_>) -> Result<String, Problem> {
    move |value| check_identifier(string(value)?, prefix, example)
}

fn identifiers(prefix: &str, example: &str) -> impl FnOnce(&DeValue<'_>) -> Result<Vec<String>, Problem> {
    move |value| match strings(value)? {
        names if !(1..=MAX_LISTED).contains(&names.len()) => {
            Err(Problem::new(format!("must list from 1 to {MAX_LISTED}")))
        }
        names => names.into_iter().map(|name| check_identifier(name, prefix, example)).collect(),
    }
}

/// These go into URLs and host names as they are.
fn check_identifier(text: String, prefix: &str, example: &str) -> Result<String, Problem> {
    let name = text.to_lowercase();
    let is_plain =
        name.starts_with(prefix) && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-.".contains(letter));
    is_plain
        .then_some(name)
        .ok_or_else(|| Problem::new(format!("cannot have {text:?}")).hint(format!("write it like {example:?}")))
}
