//! A scenario's `[fallback]`: a model that is paid by the token, and takes what the fleet has no room for.

use aloft_types::{NanoUsd, TokenPrices};
use anyhow::Result;
use serde::Deserialize;

use crate::fields::{self, within};

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fallback {
    pub input_usd_per_million: f64,
    pub output_usd_per_million: f64,
    #[serde(default = "usual_first_token", deserialize_with = "fields::seconds")]
    pub first_token: f64,
    #[serde(default = "usual_per_token", deserialize_with = "fields::seconds")]
    pub per_token: f64,
}

impl Fallback {
    /// With the usual latencies.
    pub(crate) fn at(prices: TokenPrices) -> Self {
        Self {
            input_usd_per_million: prices.input.usd(),
            output_usd_per_million: prices.output.usd(),
            first_token: usual_first_token(),
            per_token: usual_per_token(),
        }
    }

    pub fn prices(self) -> TokenPrices {
        let price = |usd| NanoUsd::from_usd(usd).unwrap_or_default();
        TokenPrices {
            input: price(self.input_usd_per_million),
            cached_input: None,
            output: price(self.output_usd_per_million),
        }
    }

    pub(crate) fn check(self) -> Result<()> {
        within("input_usd_per_million", self.input_usd_per_million, 0.0..=1e5)?;
        within("output_usd_per_million", self.output_usd_per_million, 0.0..=1e5)
    }
}

fn usual_first_token() -> f64 {
    0.5
}

fn usual_per_token() -> f64 {
    0.02
}
