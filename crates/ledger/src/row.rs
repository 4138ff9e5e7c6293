//! A request's row, and the labels and measures that it has in common with the sums.

use std::borrow::Cow;
use std::ops::AddAssign;
use std::sync::LazyLock;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::sql::{Bind, Row, Value};

pub(crate) const LABELS: &str = "workload, owner, model, pool, tier";

/// The columns that every table which counts ends with.
pub(crate) static COUNTS: LazyLock<String> = LazyLock::new(|| format!("{LABELS}, {}", Measures::COLUMNS.join(", ")));

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestRow {
    pub id: String,
    /// A request has a row for each machine that worked on it. The first, 0, is the one that counts it.
    pub leg: u32,
    /// Empty where none did.
    pub machine: String,
    pub ended_at: Timestamp,
    pub key_id: Option<String>,
    /// The client's name for its own user.
    #[serde(default)]
    pub user: Option<String>,
    /// The client's own id for the request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_request_id: Option<String>,
    /// For a line of a batch.
    pub custom_id: Option<String>,
    /// `ok`, `cancelled`, or an error's code.
    pub outcome: Cow<'static, str>,
    pub cache: Option<Cow<'static, str>>,
    pub queued: Option<Duration>,
    pub first_token: Option<Duration>,
    pub total: Duration,
    /// The split that dealt it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub split: Option<String>,
    /// The model that could not answer it, and the code of that error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub passed_over: Option<(String, String)>,
    /// How many times it was sent to a worker or an upstream's server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u64>,
    pub labels: Labels,
    /// As [`aloft_types::Tags::encode`] writes them.
    pub tags: String,
    pub measures: Measures,
}

/// What reports can group by. One that a request lacks is empty.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Labels {
    pub workload: String,
    pub owner: String,
    pub model: String,
    pub pool: String,
    pub tier: String,
}

impl Labels {
    /// In the order of [`LABELS`].
    pub(crate) fn read(row: &mut Row) -> Result<Self, Error> {
        Ok(Self { workload: row.take()?, owner: row.take()?, model: row.take()?, pool: row.take()?, tier: row.take()? })
    }
}

/// Declares each measure once, as a field and as a column of every table that counts.
macro_rules! measures {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What is counted for one request, and summed over many.
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
        pub struct Measures {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Measures {
            pub(crate) const COLUMNS: &[&str] = &[$(stringify!($name)),*];

            /// What [`Self::read`] reads, for a group.
            pub(crate) fn sums() -> String {
                [$(concat!("CAST(SUM(", stringify!($name), ") AS BIGINT)")),*].join(", ")
            }

            /// In the order of [`Self::COLUMNS`].
            pub(crate) fn read(row: &mut Row) -> Result<Self, Error> {
                Ok(Self { $($name: row.take()?),* })
            }

            fn push(&self, values: &mut Vec<Value<'_>>) {
                values.extend([$(self.$name.value()),*]);
            }
        }

        impl AddAssign for Measures {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

measures! {
    requests,
    /// Requests that were refused, failed or were cancelled.
    failures,
    /// Requests that were given an answer generated for another.
    cache_hits,
    input_tokens,
    output_tokens,
    /// Input tokens that a cached prefix spared the engine.
    prefix_tokens,
    /// Input tokens that the engine prefilled.
    computed_input_tokens,
    /// Output tokens that the engine generated for answers that were delivered whole.
    useful_tokens,
    used_ns,
    used_nano_usd,
    /// The part of the used cost that went on prefill.
    input_nano_usd,
    /// For cache hits, what their answers cost to generate.
    saved_nano_usd,
}

/// Appends the values of [`COUNTS`].
pub(crate) fn push_counts<'a>(values: &mut Vec<Value<'a>>, labels: &'a Labels, measures: &Measures) {
    let Labels { workload, owner, model, pool, tier } = labels;
    values.extend([workload.value(), owner.value(), model.value(), pool.value(), tier.value()]);
    measures.push(values);
}
