//! `aloft loadtest`, `aloft simulate` and `aloft plan`.

pub mod loadtest;
mod options;
pub mod plan;
mod report;
pub mod simulate;
