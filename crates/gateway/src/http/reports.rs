//! The parts of `/admin/…` that read the ledger. A viewer of one workload gets that workload's part of each, or is refused.

use std::ops::Range;
use std::time::Duration;

use aloft_ledger::report::{Dimension, Query};
use aloft_ledger::{Correction, Event};
use aloft_types::{ApiError, ErrorKind, Period};
use axum::extract::State;
use axum::routing::get;
use axum::{Extension, Json, Router};
use jiff::Timestamp;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::app::{Answer, App};
use super::query::{Id, Options};
use crate::accounts::{Operator, ledger_failed};

/// Where no start is given.
const HISTORY: Duration = Duration::from_secs(3600);
/// After this, a caller is told to ask again.
const ADVICE_WAIT: Duration = Duration::from_secs(3);
/// For the events of reloads and drains, which are written behind them.
const FLUSH_WAIT: Duration = Duration::from_secs(2);

pub fn routes() -> Router<App> {
    Router::new()
        .route("/admin/cost", get(cost))
        .route("/admin/history", get(history))
        .route("/admin/forecast", get(forecast))
        .route("/admin/events", get(events))
        .route("/admin/corrections", get(corrections))
        .route("/admin/requests/{id}", get(request))
        .route("/admin/splits/{*name}", get(arms))
        .route("/admin/advice", get(advice))
}

async fn cost(app: State<App>, operator: Extension<Operator>, options: Options) -> Answer<Box<RawValue>> {
    let mut query = query(&options, &["by", "since", "until", "month", "where", "original"])?;
    query.is_original = options.get("original").is_some_and(|value| value != "false");
    for filter in options.all("where") {
        query.filter(filter).map_err(|message| ApiError::invalid("where", message))?;
    }
    if let Some(own) = operator.scope() {
        if query.filters.iter().any(|(dimension, value)| *dimension == Dimension::Workload && value != own) {
            operator.check_sees_all()?;
        }
        query.filters.push((Dimension::Workload, own.into()));
    }
    Ok(Json(app.admin.ledger.report_as_json(&query).await.map_err(ledger_failed)?))
}

async fn history(app: State<App>, operator: Extension<Operator>, options: Options) -> Answer {
    let Query { since, until, .. } = query(&options, &["since", "until"])?;
    let period = since.unwrap_or(until - HISTORY)..until;
    Ok(Json(app.admin.ledger.history(&period, operator.scope()).await.map_err(ledger_failed)?.to_json()))
}

async fn forecast(app: State<App>, operator: Extension<Operator>) -> Answer {
    let forecast = app.admin.ledger.forecast(Period::Month, Timestamp::now()).await.map_err(ledger_failed)?;
    Ok(Json(forecast.to_json(operator.scope())))
}

async fn events(app: State<App>, operator: Extension<Operator>, options: Options) -> Answer {
    let (period, page) =
        (period(&options, &["since", "until", "limit"])?, options.page(Event::USUAL_LISTED, Event::MAX_LISTED)?);
    let _ = tokio::time::timeout(FLUSH_WAIT, app.metering.recorder.flush()).await;
    let events = app.admin.ledger.events(&period, operator.scope(), page.limit).await.map_err(ledger_failed)?;
    Ok(Json(json!({ "events": events.iter().map(Event::to_json).collect::<Value>() })))
}

async fn corrections(app: State<App>, operator: Extension<Operator>) -> Answer {
    operator.check_sees_all()?;
    let corrections = app.admin.ledger.corrections().await.map_err(ledger_failed)?;
    Ok(Json(json!({ "corrections": corrections.iter().map(Correction::to_json).collect::<Value>() })))
}

async fn request(app: State<App>, operator: Extension<Operator>, Id(id): Id) -> Answer {
    let found = app.admin.ledger.explain(&id, operator.scope()).await.map_err(ledger_failed)?;
    let unknown = || ApiError::new(ErrorKind::NotFound, "the ledger has no request with that id");
    Ok(Json(found.ok_or_else(unknown)?.to_json()))
}

async fn arms(app: State<App>, operator: Extension<Operator>, Id(name): Id, options: Options) -> Answer {
    operator.check_sees_all()?;
    let period = period(&options, &["since", "until", "month"])?;
    Ok(Json(app.admin.ledger.arms(&name, &period).await.map_err(ledger_failed)?.to_json()))
}

async fn advice(app: State<App>, operator: Extension<Operator>) -> Answer {
    operator.check_sees_all()?;
    Ok(Json(match tokio::time::timeout(ADVICE_WAIT, app.admin.advice()).await {
        Ok(Ok(advice)) => advice,
        Ok(Err(problem)) => json!({ "advice": [], "notes": [problem.lines().next()] }),
        Err(_) => json!({ "advice": [], "notes": ["The traffic is being replayed."], "pending": true }),
    }))
}

fn period(options: &Options, known: &[&str]) -> Result<Range<Timestamp>, ApiError> {
    query(options, known).map(|query| query.period())
}

fn query(options: &Options, known: &[&str]) -> Result<Query, ApiError> {
    options.only(known)?;
    let ([by, since, until, month], now) =
        (["by", "since", "until", "month"].map(|name| options.get(name)), Timestamp::now());
    let query = Query::parse(by, since, until, now).and_then(|query| query.in_month(month, now));
    query.map_err(|message| ApiError::new(ErrorKind::InvalidValue, message))
}
