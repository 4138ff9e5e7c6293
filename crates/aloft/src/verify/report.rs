//! Judging the rows, and printing them.

use aloft_types::{KvPrecision, Named, NanoUsd, Precision};
use aloft_verify::Outcome;
use anyhow::{Result, bail};
use bytesize::ByteSize;
use serde_json::{Value, json};

use crate::output::{self, or_dash};

/// What a recommendation holds to where no limit is given.
const USUAL_DIVERGENCE: f64 = 0.02;
const USUAL_COSINE_DISTANCE: f64 = 0.001;
const USUAL_ACCURACY_LOSS: f64 = 0.01;

#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "Limits, which set the exit code for the model's own precision, or for each one named")]
pub struct Limits {
    /// In nats; for embeddings, 1 less the cosine
    #[arg(long, value_name = "X", value_parser = amount)]
    max_divergence: Option<f64>,
    /// The share of positions with the reference's likeliest token, such as 0.95 or 95%
    #[arg(long, value_name = "SHARE", value_parser = share)]
    min_top1: Option<f64>,
    /// The share of expected answers
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub min_accuracy: Option<f64>,
}

pub struct Report {
    /// The first is the reference's.
    pub rows: Vec<Row>,
    pub prompts: usize,
    pub is_sample: bool,
    pub is_embedding: bool,
    /// Divergence is no fault in a fine-tune.
    pub has_recommendation: bool,
    pub limits: Limits,
    /// Why the figures may say less than they seem to.
    pub caveats: Vec<String>,
}

pub struct Row {
    pub model: String,
    pub backend: Backend,
    /// Of all the prompts.
    pub cost: Option<NanoUsd>,
    pub outcome: Outcome,
    /// The exit code depends on it.
    pub is_judged: bool,
}

/// How a row's model was run.
#[derive(Clone, Copy, PartialEq)]
pub enum Backend {
    Local { precision: Precision, kv_precision: KvPrecision, weights_bytes: u64 },
    Upstream,
    Gateway,
}

fn amount(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|amount: &f64| amount.is_finite() && *amount >= 0.0)
        .ok_or("it must be a number, and not negative")
}

fn share(text: &str) -> Result<f64, &'static str> {
    let share = text.strip_suffix('%').map_or(amount(text), |percent| Ok(amount(percent)? / 100.0));
    share.ok().filter(|&share| share <= 1.0).ok_or("it must be from 0 to 1, or a percentage")
}

/// To four significant digits.
fn brief(number: f64) -> f64 {
    format!("{number:.3e}").parse().unwrap_or(number)
}

pub fn label(precision: Precision, kv_precision: KvPrecision) -> String {
    match kv_precision {
        KvPrecision::Auto => precision.name().into(),
        KvPrecision::Q8 => format!("{} with q8 KV", precision.name()),
    }
}

impl Row {
    fn name(&self) -> String {
        self.precisions()
            .map_or(self.model.clone(), |(weights, kv)| format!("{} at {}", self.model, label(weights, kv)))
    }

    fn precisions(&self) -> Option<(Precision, KvPrecision)> {
        let Backend::Local { precision, kv_precision, .. } = self.backend else { return None };
        Some((precision, kv_precision))
    }

    fn weights_bytes(&self) -> Option<u64> {
        let Backend::Local { weights_bytes, .. } = self.backend else { return None };
        Some(weights_bytes)
    }

    fn cost_per_million(&self) -> Option<NanoUsd> {
        self.cost.map(|cost| cost.share(1_000_000, self.outcome.tokens as u64))
    }

    /// The fields that say which row it is.
    fn identity(&self) -> Value {
        let backend = match self.backend {
            Backend::Local { .. } => "local",
            Backend::Upstream => "upstream",
            Backend::Gateway => "gateway",
        };
        let (precision, kv_precision) = self.precisions().map(|(weights, kv)| (weights.name(), kv.name())).unzip();
        json!({ "model": self.model, "backend": backend, "precision": precision, "kv_precision": kv_precision })
    }

    fn divergence(&self) -> Option<f64> {
        self.outcome.agreement.map(|agreement| agreement.divergence())
    }

    fn top_1(&self) -> Option<f64> {
        self.outcome.agreement?.top_1()
    }

    fn tokens_per_second(&self) -> f64 {
        self.outcome.tokens as f64 / self.outcome.time.as_secs_f64()
    }

    /// The first limit that it breaks. One that could not be measured is broken too.
    fn fault(&self, Limits { max_divergence, min_top1, min_accuracy }: Limits) -> Option<String> {
        let checks = [
            ("divergence", max_divergence, self.divergence(), 1.0),
            ("top-1 agreement", min_top1, self.top_1(), -1.0),
            ("accuracy", min_accuracy, self.outcome.accuracy, -1.0),
        ];
        checks.into_iter().find_map(|(measure, limit, value, worse)| match (limit?, value) {
            (_, None) => Some(format!("its {measure} cannot be measured here")),
            (limit, Some(value)) => ((value - limit) * worse > 0.0)
                .then(|| format!("its {measure} is {}, and the limit is {}", brief(value), brief(limit))),
        })
    }
}

impl Report {
    pub fn verdict(&self) -> Result<()> {
        match self.rows.iter().filter(|row| row.is_judged).find_map(|row| Some((row.name(), row.fault(self.limits)?))) {
            Some((name, fault)) => bail!("{name} fails: {fault}"),
            None => Ok(()),
        }
    }

    /// The smallest that is good enough, or else the reference.
    fn recommendation(&self) -> &Row {
        let good = self.rows[1..].iter().filter(|row| row.fault(self.standard(row)).is_none());
        good.min_by_key(|row| (row.weights_bytes(), row.precisions().map(|(weights, kv)| kv.bits(weights))))
            .unwrap_or(&self.rows[0])
    }

    /// The user's limits, or else the usual ones. Another model is judged by its answers where it can be.
    fn standard(&self, row: &Row) -> Limits {
        let (Limits { max_divergence, min_top1, min_accuracy }, reference) = (self.limits, &self.rows[0]);
        if max_divergence.or(min_top1).or(min_accuracy).is_some() {
            return self.limits;
        }
        let telling = reference.outcome.accuracy.filter(|&accuracy| accuracy > 0.0 && !self.is_sample);
        let min_accuracy = telling.map(|accuracy| accuracy - USUAL_ACCURACY_LOSS);
        let usual = if self.is_embedding { USUAL_COSINE_DISTANCE } else { USUAL_DIVERGENCE };
        Limits {
            max_divergence: (row.model == reference.model || min_accuracy.is_none()).then_some(usual),
            min_top1,
            min_accuracy,
        }
    }

    pub fn as_text(&self) -> String {
        let percent = |share: Option<f64>| share.map_or("-".into(), |share| format!("{:.1}%", share * 100.0));
        let cells = |(index, row): (usize, &Row)| {
            vec![
                row.model.clone(),
                or_dash(row.precisions().map(|(weights, kv)| label(weights, kv))),
                row.divergence()
                    .map_or(if index == 0 { "reference" } else { "-" }.into(), |divergence| format!("{divergence:.5}")),
                percent(row.top_1()),
                percent(row.outcome.same_answers.filter(|_| index > 0)),
                percent(row.outcome.accuracy),
                or_dash(row.weights_bytes().map(ByteSize)),
                format!("{:.0}", row.tokens_per_second()),
                or_dash(row.cost_per_million()),
            ]
        };
        let header = [
            "model",
            "precision",
            "divergence",
            "top-1",
            "same answers",
            "accuracy",
            "weights",
            "tokens/s",
            "1M tokens",
        ];
        let mut text = output::table(&header, 2, self.rows.iter().enumerate().map(cells));
        let source = match self.prompts {
            _ if self.is_sample => "sample prompts; --prompts takes your own",
            1 => "prompt",
            _ => "prompts",
        };
        let place = if self.rows.iter().all(|row| row.weights_bytes().is_some()) { "on" } else { "from" };
        text += &format!("\nMeasured {place} this machine, with {} {source}.\n", self.prompts);
        text.extend(self.caveats.iter().map(|caveat| format!("{caveat}\n")));
        if !self.has_recommendation {
            return text;
        }
        let best = self.recommendation();
        text += &format!("Recommended: {}.\n", best.name());
        let may_be_smaller =
            |row: &&Row| row.weights_bytes().zip(best.weights_bytes()).is_none_or(|(own, best)| own < best);
        for row in self.rows[1..].iter().filter(may_be_smaller) {
            text.extend(row.fault(self.standard(row)).map(|fault| format!("Not {}: {fault}.\n", row.name())));
        }
        text
    }

    pub fn as_json(&self) -> Value {
        let entry = |row: &Row| {
            let figures = json!({
                "divergence": row.divergence(),
                "top1": row.top_1(),
                "same_answers": row.outcome.same_answers,
                "accuracy": row.outcome.accuracy,
                "weights_bytes": row.weights_bytes(),
                "tokens_per_second": row.tokens_per_second(),
                "usd_per_million_tokens": row.cost_per_million().map(NanoUsd::usd),
            });
            let mut entry = row.identity();
            for (key, value) in figures.as_object().into_iter().flatten() {
                entry[key] = value.clone();
            }
            entry
        };
        json!({
            "ok": self.verdict().is_ok(),
            "prompts": self.prompts,
            "caveats": self.caveats,
            "reference": entry(&self.rows[0]),
            "rows": self.rows[1..].iter().map(entry).collect::<Value>(),
            "recommended": self.has_recommendation.then(|| self.recommendation().identity()),
        })
    }
}
