//! `aloft events`.

use aloft_ledger::Event;
use aloft_ledger::report::Query;
use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::Config;
use crate::admin::Target;
use crate::output::{self, cell, items};

#[derive(clap::Args)]
pub struct Options {
    /// The start, as `aloft cost` takes it [default: the beginning]
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// The end, which is not included [default: now]
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// How many of the latest to show
    #[arg(long, value_name = "N", default_value_t = Event::USUAL_LISTED as u64, value_parser = clap::value_parser!(u64).range(1..=Event::MAX_LISTED as u64))]
    limit: u64,
    #[command(flatten)]
    target: Target,
}

pub fn run(config: &Config, Options { since, until, limit, target }: &Options) -> Result<()> {
    let period =
        Query::parse(None, since.as_deref(), until.as_deref(), Timestamp::now()).map_err(anyhow::Error::msg)?.period();
    let options = [("since", since.clone()), ("until", until.clone()), ("limit", Some(limit.to_string()))];
    let answer = target.read(config, "events", &options, async |ledger| {
        Ok(json!({ "events": ledger.events(&period, None, *limit as usize).await?.iter().map(Event::to_json).collect::<Value>() }))
    })?;
    if target.json {
        return Ok(output::print_json(&answer)?);
    }
    let (header, events) = (["at", "actor", "action", "subject", "detail"], items(&answer["events"]));
    let more =
        if events.len() as u64 == *limit { "\nThere may be earlier ones; raise --limit to see them.\n" } else { "" };
    let text = match events.len() {
        0 => "Nothing was changed in this period.\n".into(),
        _ => {
            output::table(&header, header.len(), events.map(|event| header.map(|field| cell(&event[field])).into()))
                + more
        }
    };
    Ok(output::print(&text)?)
}
