//! Files of requests, of demand over time, and of spot machines coming and going.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::clock::Clock;
use super::request::{MAX_TOKENS, Prefix, RequestSpec};
use super::sheet::{Row, Sheet, count, decimal};
use crate::fields::read_data;

const TIME: &[&str] = &["timestamp", "time", "arrival", "arrivedat"];
const INPUT: &[&str] = &["contexttokens", "inputtokens", "prompttokens", "inputlength", "requesttokens"];
const OUTPUT: &[&str] = &["generatedtokens", "outputtokens", "completiontokens", "outputlength", "responsetokens"];
const START: &[&str] = &["startseconds"];
const SHARE: &[&str] = &["shareofpeak"];
const MOONCAKE_BLOCK_TOKENS: usize = 512;
/// A trace of requests becomes a curve of steps this long, on which its busiest minute is 1.
const BURST_STEP: f64 = 10.0;
const MAX_SECONDS: f64 = 366.0 * 86_400.0;

#[derive(Debug, Clone, PartialEq)]
pub struct SpotEvent {
    pub at: f64,
    pub is_grant: bool,
    pub node: String,
}

#[derive(Deserialize)]
struct MooncakeLine {
    /// Milliseconds.
    timestamp: f64,
    input_length: usize,
    output_length: usize,
    #[serde(default)]
    hash_ids: Vec<u64>,
}

/// Azure's CSV or Mooncake's JSONL. The first request is due at 0.
pub fn read_requests(path: &Path) -> Result<Vec<RequestSpec>> {
    read(path, requests)
}

/// Shares of the peak, and the seconds that each lasts. A trace of requests gives its shape.
pub fn read_demand(path: &Path) -> Result<(Vec<f64>, f64)> {
    read(path, |text| match table(text, &[START, SHARE]) {
        Some(sheet) => curve(&sheet),
        None if text.trim_start().starts_with('{') || table(text, &[TIME, INPUT, OUTPUT]).is_some() => {
            requests(text).map(|specs| shape(&specs))
        }
        None => bail!(
            "it needs a header of `start_seconds` and `share_of_peak`, or of `TIMESTAMP`, `ContextTokens` and `GeneratedTokens`"
        ),
    })
}

/// Rows of milliseconds, `add` or `remove`, and a node's name.
pub fn read_spot(path: &Path) -> Result<Vec<SpotEvent>> {
    let change = |cell: &str| ["remove", "add"].iter().position(|word| cell.eq_ignore_ascii_case(word));
    let event = |row: Result<Row>| {
        let row = row?;
        let event = SpotEvent {
            at: row.read(0, "a number of milliseconds within a year", |cell| {
                Some(count(cell)? as f64 / 1e3).filter(|&at| at <= MAX_SECONDS)
            })?,
            is_grant: row.read(1, "`add` or `remove`", change)? == 1,
            node: row.read(2, "a node's name", |cell| (!cell.is_empty()).then(|| cell.into()))?,
        };
        Ok((event, row.line))
    };
    read(path, |text| {
        let sheet = Sheet::find(text, false, |words| words.len() >= 3 && change(&words[1]).is_some());
        let mut events =
            sheet.context("it needs rows like `0,add,node1`")?.rows().map(event).collect::<Result<Vec<_>>>()?;
        events.sort_by(|a, b| a.0.at.total_cmp(&b.0.at));
        let mut added = HashSet::new();
        for (SpotEvent { is_grant, node, .. }, line) in &events {
            added.extend(is_grant.then_some(node));
            ensure!(added.contains(node), "line {line} removes {node:?}, which no earlier row adds");
        }
        Ok(events.into_iter().map(|(event, _)| event).collect())
    })
}

fn read<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    read_data(path).and_then(|text| parse(&text)).with_context(|| path.display().to_string())
}

fn table<'a>(text: &'a str, columns: &[&[&str]]) -> Option<Sheet<'a>> {
    Sheet::find(text, true, |words| columns.iter().all(|names| words.iter().any(|word| names.contains(&word.as_str()))))
}

fn requests(text: &str) -> Result<Vec<RequestSpec>> {
    let mut specs = if text.trim_start().starts_with('{') { mooncake(text) } else { azure(text) }?;
    specs.sort_by(|a, b| a.due.total_cmp(&b.due));
    let first = specs.first().context("it has no requests")?.due;
    specs.iter_mut().for_each(|spec| spec.due -= first);
    ensure!(
        specs.last().is_some_and(|last| last.due <= MAX_SECONDS),
        "its times span more than a year; are they all in one unit?"
    );
    Ok(specs)
}

fn azure(text: &str) -> Result<Vec<RequestSpec>> {
    let sheet = table(text, &[TIME, INPUT, OUTPUT])
        .context("it needs a header of `TIMESTAMP`, `ContextTokens` and `GeneratedTokens`")?;
    let ([time, input, output], mut clock, mut specs) =
        ([TIME, INPUT, OUTPUT].map(|names| sheet.column(names)), Clock::default(), Vec::new());
    for row in sheet.rows() {
        let row = row?;
        let tokens = |column| {
            row.read(column, "a number of tokens", |cell| {
                usize::try_from(count(cell)?).ok().filter(|&tokens| tokens <= MAX_TOKENS)
            })
        };
        clock.add(&row, time)?;
        specs.push(RequestSpec {
            input_tokens: tokens(input)?,
            output_tokens: tokens(output)?,
            ..RequestSpec::default()
        });
    }
    specs.iter_mut().zip(clock.finish()?).for_each(|(spec, due)| spec.due = due);
    Ok(specs)
}

fn mooncake(text: &str) -> Result<Vec<RequestSpec>> {
    let spec = |(number, line): (usize, &str)| {
        let line: MooncakeLine = serde_json::from_str(line).with_context(|| format!("line {number}"))?;
        let prefix = (!line.hash_ids.is_empty())
            .then(|| Prefix { blocks: line.hash_ids.into(), block_tokens: MOONCAKE_BLOCK_TOKENS });
        Ok(RequestSpec {
            due: line.timestamp / 1e3,
            input_tokens: line.input_length,
            output_tokens: line.output_length,
            prefix,
            model: None,
        })
    };
    (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()).map(spec).collect()
}

fn curve(sheet: &Sheet<'_>) -> Result<(Vec<f64>, f64)> {
    let point = |row: Result<Row>| {
        let row = row?;
        let start = row.read(sheet.column(START), "a whole number of seconds", count)?;
        Ok((
            start,
            row.read(sheet.column(SHARE), "a share from 0 to 10", |cell| decimal(cell).filter(|&share| share <= 10.0))?,
            row.line,
        ))
    };
    let mut points = sheet.rows().map(point).collect::<Result<Vec<_>>>()?;
    points.sort_by_key(|point| point.0);
    ensure!(points.len() >= 2, "it needs at least two rows");
    let step = points[1].0 - points[0].0;
    if let Some(odd) = points.windows(2).find(|two| two[1].0 - two[0].0 != step || step == 0) {
        bail!(
            "line {} starts {} s after the row before it; the rows must be evenly spaced",
            odd[1].2,
            odd[1].0 - odd[0].0
        );
    }
    ensure!(step as f64 * points.len() as f64 <= MAX_SECONDS, "it spans more than a year");
    Ok((points.iter().map(|point| point.1).collect(), step as f64))
}

fn shape(specs: &[RequestSpec]) -> (Vec<f64>, f64) {
    let mut counts = vec![0.0; specs.last().map_or(0, |last| (last.due / BURST_STEP) as usize) + 1];
    specs.iter().for_each(|spec| counts[(spec.due / BURST_STEP) as usize] += 1.0);
    let minute = counts.len().min((60.0 / BURST_STEP) as usize);
    let peak = counts.windows(minute).map(|steps| steps.iter().sum::<f64>() / minute as f64).fold(0.0, f64::max);
    (counts.iter().map(|count| count / peak).collect(), BURST_STEP)
}
