//! Reports as one HTML file, with no scripts and no outside requests.

mod chart;
mod escape;

use chart::{BLUE, GREEN, ORANGE, RED, Series, chart};
use escape::escaped;

use crate::latency::Spread;
use crate::load::{Sweep, Trial};
use crate::objective::Objective;
use crate::outcome::Outcome;
use crate::simulate::{Run, Sample};
use crate::tables::{self, Table};

/// `trial` is the one that is shown request by request.
pub fn load_test(title: &str, objective: &Objective, trial: &Trial, sweep: Option<&Sweep>) -> String {
    let summary = &trial.summary;
    let median =
        |spread: Option<Spread>| spread.map_or("-".into(), |spread| format!("{} ms", tables::figure(spread.p50)));
    let (class, verdict) = if trial.meets_slo { ("good", "meets") } else { ("bad", "misses") };
    let mut cards = vec![
        (class, tables::percent(summary.slo_attainment), format!("within the SLO, which it {verdict}")),
        ("", tables::figure(summary.goodput_per_second), "good requests a second".into()),
        ("", median(summary.first_token_ms), "to the first token, median".into()),
        ("", median(summary.per_token_ms), "for each token, median".into()),
        ("", tables::figure(summary.output_tokens_per_second), "output tokens a second".into()),
    ];
    cards.extend(
        summary
            .usd_per_million_tokens
            .map(|usd| ("", format!("${}", tables::figure(usd)), "for a million tokens".into())),
    );

    let each = |tokens: u64| tokens / (summary.requests - summary.failed).max(1);
    let traffic = format!(
        "{} requests in {:.0} s, of {} tokens in and {} out on average.",
        summary.requests,
        summary.seconds,
        each(summary.input_tokens),
        each(summary.output_tokens)
    );
    let (mut notes, mut charts, mut listed) =
        (vec![format!("Measured. The SLO is {objective}."), traffic], Vec::new(), vec![tables::latencies(summary)]);
    if let Some(sweep) = sweep {
        cards.insert(0, ("", sweep.max_rate.map_or("-".into(), tables::figure), "a second, at most".into()));
        notes.push(tables::verdict(sweep));
        charts.extend(by_rate(sweep, objective));
        listed.insert(0, tables::trials(sweep));
    }
    notes.extend(tables::warnings(trial));
    let over_time = |title, limit: Option<f64>, time: fn(&Outcome) -> Option<f64>| {
        let answered = |is_met| {
            trial.outcomes.iter().filter(move |outcome| outcome.error.is_none() && objective.is_met(outcome) == is_met)
        };
        let points = |is_met| answered(is_met).filter_map(|outcome| Some((outcome.due, time(outcome)? * 1e3)));
        let failed = trial.outcomes.iter().filter(|outcome| outcome.error.is_some()).map(|outcome| (outcome.due, 0.0));
        let series = vec![
            Series::dots("within", BLUE, points(true)),
            Series::dots("outside", ORANGE, points(false)),
            Series::dots("failed", RED, failed),
        ];
        chart(title, "seconds into the test", series, limit.map(|limit| limit * 1e3))
    };
    charts.push(over_time("First token, ms", Some(objective.first_token), |outcome| Some(outcome.first_token)));
    charts.push(over_time("Each later token, ms", objective.per_token, Outcome::per_token));
    page(title, &notes, &cards, &charts, &listed)
}

pub fn simulation(title: &str, objective: &Objective, runs: &[(&str, Run)]) -> String {
    let card = |(name, run): &(&str, Run)| {
        let label = format!("{name}: {} within the SLO", tables::percent(run.slo_attainment));
        (if run.meets_slo { "" } else { "bad" }, tables::dollars(run.billed_usd), label)
    };
    let mut charts = Vec::new();
    for (name, Run { timeline, .. }) in runs.iter().filter(|(_, run)| run.timeline.len() > 1) {
        let hours = |sample: &Sample| sample.seconds / 3_600.0;
        if charts.is_empty() {
            let rate = |count: fn(&Sample) -> u64| {
                timeline.windows(2).map(move |two| {
                    (hours(&two[1]), (count(&two[1]) - count(&two[0])) as f64 / (two[1].seconds - two[0].seconds))
                })
            };
            let series = vec![
                Series::line("all", BLUE, rate(|sample| sample.requests)),
                Series::line("outside the SLO", RED, rate(|sample| sample.misses)),
            ];
            charts.push(chart(&format!("Requests a second, under {name}"), "hours", series, None));
        }
        let tier = |name, colour, count: fn(&Sample) -> usize| {
            let is_used = timeline.iter().any(|sample| count(sample) > 0);
            Series::line(
                name,
                colour,
                timeline.iter().filter(|_| is_used).map(|sample| (hours(sample), count(sample) as f64)),
            )
        };
        let series = vec![
            tier("always on", GREEN, |sample| sample.reserved),
            tier("spot", BLUE, |sample| sample.spot),
            tier("on-demand", ORANGE, |sample| sample.on_demand),
        ];
        charts.push(chart(&format!("Machines under {name}"), "hours", series, None));
    }
    let notes = [format!("Simulated, not measured. The SLO is {objective}.")];
    let mut listed = vec![tables::policies(runs)];
    listed.extend(runs.iter().filter_map(|(_, run)| tables::models(run)));
    page(title, &notes, &runs.iter().map(card).collect::<Vec<_>>(), &charts, &listed)
}

fn by_rate(sweep: &Sweep, objective: &Objective) -> [String; 2] {
    const AXIS: &str = "requests sent a second";
    let line = |name, colour, value: fn(&Trial) -> Option<f64>| {
        Series::line(
            name,
            colour,
            sweep.trials.iter().filter_map(|trial| Some((trial.summary.offered_per_second, value(trial)?))),
        )
    };
    let rates = vec![
        line("answered", BLUE, |trial| Some(trial.summary.requests_per_second)),
        line("within the SLO", GREEN, |trial| Some(trial.summary.goodput_per_second)),
    ];
    let waits = vec![
        line("median", BLUE, |trial| Some(trial.summary.first_token_ms?.p50)),
        line("p99", ORANGE, |trial| Some(trial.summary.first_token_ms?.p99)),
    ];
    [
        chart("Requests a second", AXIS, rates, None),
        chart("First token by rate, ms", AXIS, waits, Some(objective.first_token * 1e3)),
    ]
}

/// A card is its class, its figure and its label.
fn page(
    title: &str,
    notes: &[String],
    cards: &[(&str, String, String)],
    charts: &[String],
    tables: &[Table],
) -> String {
    let wrapped = |tag: &str, texts: &mut dyn Iterator<Item = &str>| {
        texts.map(|text| format!("<{tag}>{}</{tag}>", escaped(text))).collect::<String>()
    };
    let card = |(class, figure, label): &(&str, String, String)| {
        format!("<div><b class=\"{class}\">{}</b><span>{}</span></div>", escaped(figure), escaped(label))
    };
    let table = |Table { header, rows }: &Table| {
        let rows: String =
            rows.iter().map(|row| format!("<tr>{}</tr>", wrapped("td", &mut row.iter().map(String::as_str)))).collect();
        format!("<table><tr>{}</tr>{rows}</table>", wrapped("th", &mut header.iter().copied()))
    };
    let (title, style, notes) =
        (escaped(title), include_str!("report.css"), wrapped("p", &mut notes.iter().map(String::as_str)));
    let (cards, charts, tables) =
        (cards.iter().map(card).collect::<String>(), charts.concat(), tables.iter().map(table).collect::<String>());
    format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><meta name=\"viewport\" content=\"width=device-width\">\
         <title>{title}</title><style>{style}</style>\n<h1>{title}</h1>{notes}<div class=\"cards\">{cards}</div>\n\
         <div class=\"charts\">{charts}</div>\n{tables}</html>\n"
    )
}
