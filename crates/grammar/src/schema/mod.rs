//! From a client's JSON schema to one that can be enforced, and to a rule in a grammar.

mod adapt;
mod compile;
mod engines;
mod formats;
mod keys;
mod omission;
mod pairs;
mod parts;
mod pattern;
mod plain_pattern;
mod relax;
mod rule;
mod spellings;
mod strings;
mod unions;

pub use pairs::{Gaps, rule as pairs_rule};
pub use rule::{Effort, any_object, enforced, for_engine, json_rule};
