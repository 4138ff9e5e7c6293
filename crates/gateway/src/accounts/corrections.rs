//! Correcting what a pool cost in a past period, and undoing that.

use aloft_ledger::report::{Dimension, Query};
use aloft_ledger::{CorrectedPrice, Correction, Event};
use aloft_types::{ApiError, ErrorKind, HourlyRate, NanoUsd};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::operator::{Operator, note};
use super::state::{Accounts, ledger_failed};

/// Each one in force adds two cases to every report's queries.
const MAX_CORRECTIONS: usize = 2_000;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewCorrection {
    pub pool: String,
    pub hourly_usd: Option<f64>,
    pub invoice_usd: Option<f64>,
    /// Either these two, as a report takes them, or a `month`.
    pub since: Option<String>,
    pub until: Option<String>,
    pub month: Option<String>,
    pub reason: String,
}

impl Accounts {
    pub(super) async fn reprice(&self, new: NewCorrection, operator: &Operator) -> Result<Value, ApiError> {
        let now = Timestamp::now();
        let known = self.ledger.corrections().await.map_err(ledger_failed)?;
        if known.iter().filter(|known| known.undone_at.is_none()).count() >= MAX_CORRECTIONS {
            return Err(ApiError::new(
                ErrorKind::Conflict,
                format!("a ledger can have {MAX_CORRECTIONS} corrections in force"),
            ));
        }
        let reason = note("reason", Some(new.reason.clone()))?.filter(|reason| !reason.trim().is_empty());
        let correction = Correction {
            number: known.last().map_or(1, |last| last.number + 1),
            made_at: now,
            actor: operator.actor.clone(),
            reason: reason.ok_or_else(|| ApiError::invalid("reason", "a correction needs a reason"))?,
            period: period(&new, now).map_err(|message| ApiError::invalid("since", message))?,
            price: price(&new)?,
            pool: new.pool,
            undone_at: None,
        };
        let before = self.billed(&correction).await?;
        let event = Event::new(&operator.actor, "correction.create", &correction.pool, correction.to_string());
        self.ledger.add_correction(&correction, &event).await.map_err(ledger_failed)?;
        self.conclude(&correction, before).await
    }

    pub(super) async fn undo_correction(&self, number: u64, operator: &Operator) -> Result<Value, ApiError> {
        let known =
            self.ledger.corrections().await.map_err(ledger_failed)?.into_iter().find(|known| known.number == number);
        let correction =
            known.ok_or_else(|| ApiError::new(ErrorKind::NotFound, format!("there is no correction {number}")))?;
        if correction.undone_at.is_some() {
            return Err(ApiError::new(ErrorKind::Conflict, format!("correction {number} has been undone already")));
        }
        let before = self.billed(&correction).await?;
        let event = Event::new(&operator.actor, "correction.undo", &correction.pool, correction.to_string());
        self.ledger.undo_correction(number, &event).await.map_err(ledger_failed)?;
        self.conclude(&Correction { undone_at: Some(event.at), ..correction }, before).await
    }

    async fn conclude(&self, correction: &Correction, before: NanoUsd) -> Result<Value, ApiError> {
        self.catch_up_workloads().await.map_err(ledger_failed)?;
        let mut answer = correction.to_json();
        answer["billed_before_usd"] = json!(before.usd());
        answer["billed_usd"] = json!(self.billed(correction).await?.usd());
        Ok(answer)
    }

    /// What the correction's pool costs in its period now. An error if the correction could change nothing.
    async fn billed(&self, Correction { pool, period, price, .. }: &Correction) -> Result<NanoUsd, ApiError> {
        let report =
            self.ledger.report(&Query::over(&[Dimension::Pool], period.clone())).await.map_err(ledger_failed)?;
        let pools = report.pools();
        let own = || pools.iter().filter(|((name, _), _)| name == pool).map(|(_, bill)| bill);
        let billed = NanoUsd(own().map(|bill| bill.billed.0).sum());
        let has_machines = own().any(|bill| !bill.machine_time.is_zero());
        let problem = match price {
            _ if own().next().is_none() => {
                let mut names = Vec::from_iter(pools.keys().map(|&(name, _)| name));
                names.dedup();
                format!(
                    "`{pool}` has no cost in that period; these pools have: {}",
                    if names.is_empty() { "none".into() } else { names.join(", ") }
                )
            }
            CorrectedPrice::Hourly(_) if !has_machines => {
                format!("`{pool}` is paid by the token, so give its invoice's total")
            }
            _ => return Ok(billed),
        };
        Err(ApiError::invalid("pool", problem))
    }
}

fn period(new: &NewCorrection, now: Timestamp) -> Result<std::ops::Range<Timestamp>, String> {
    let query =
        Query::parse(None, new.since.as_deref(), new.until.as_deref(), now)?.in_month(new.month.as_deref(), now)?;
    match query.since {
        None => Err("a correction needs `since`, or a `month`".into()),
        Some(_) if query.until > now => {
            Err("a correction's period must have ended; a price from now on belongs in the registry".into())
        }
        Some(since) => Ok(since..query.until),
    }
}

fn price(new: &NewCorrection) -> Result<CorrectedPrice, ApiError> {
    let (field, most, price) = match (new.hourly_usd, new.invoice_usd) {
        (Some(usd), None) => ("hourly_usd", HourlyRate::MAX_USD, HourlyRate::from_usd(usd).map(CorrectedPrice::Hourly)),
        (None, Some(usd)) => ("invoice_usd", NanoUsd::MAX_USD, NanoUsd::from_usd(usd).map(CorrectedPrice::Invoice)),
        _ => return Err(ApiError::invalid("hourly_usd", "give either `hourly_usd` or `invoice_usd`")),
    };
    price.ok_or_else(|| ApiError::invalid(field, format!("`{field}` must be from 0 to {most}")))
}
