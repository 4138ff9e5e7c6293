//! A scenario's `[slo]`: what requests should get.

use std::fmt;
use std::time::Duration;

use aloft_types::{Slo, Span};
use serde::Deserialize;

use crate::fields;
use crate::outcome::Outcome;

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Objective {
    #[serde(deserialize_with = "fields::seconds")]
    pub first_token: f64,
    /// For an answer's mean. `None` if it is not judged.
    #[serde(deserialize_with = "fields::some_seconds")]
    pub per_token: Option<f64>,
    /// The share of requests that must get both.
    pub attainment: f64,
}

impl Default for Objective {
    fn default() -> Self {
        Self { first_token: Slo::default().first_token.as_secs_f64(), per_token: None, attainment: 0.99 }
    }
}

impl Objective {
    pub fn is_met(&self, outcome: &Outcome) -> bool {
        outcome.error.is_none()
            && outcome.first_token <= self.first_token
            && self.per_token.zip(outcome.per_token()).is_none_or(|(limit, time)| time <= limit)
    }

    /// As a model's `slo` would have it.
    pub fn slo(&self) -> Slo {
        let per_token = self.per_token.map_or(Slo::default().per_token, Duration::from_secs_f64);
        Slo { first_token: Duration::from_secs_f64(self.first_token), per_token }
    }
}

impl fmt::Display for Objective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let span = |seconds| Span(Duration::from_secs_f64(seconds));
        let per_token =
            self.per_token.map(|limit| format!(" and {} for each later one", span(limit))).unwrap_or_default();
        write!(
            f,
            "a first token within {}{per_token}, for {}% of requests",
            span(self.first_token),
            (self.attainment * 1e6).round() / 1e4
        )
    }
}
