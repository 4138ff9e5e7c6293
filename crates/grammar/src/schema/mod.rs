//! From a client's JSON schema to one that can be enforced, and to a rule in a grammar.

mod adapt;
mod compile;
mod engines;
mod formats;
mod keys;
mod omission;
mod parts;
mod pattern;
mod plain_pattern;
mod relax;
mod rule;
mod strings;
mod unions;

pub use rule::{Effort, any_object, for_engine, rule};
