//! `aloft loadtest`, `aloft simulate` and `aloft plan`.

pub mod loadtest;
mod options;
pub mod plan;
mod pools_toml;
mod report;
pub mod simulate;
