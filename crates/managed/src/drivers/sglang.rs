//! SGLang.

use aloft_types::protocol::Ending;
use aloft_types::{EngineReport, FinishReason};
use futures_util::future::BoxFuture;
use tokio::process::Command;

use crate::driver::{Driver, Job, Setup};
use crate::progress::Reporter;

pub struct Sglang;

impl Sglang {
    pub fn prepare(_: &Setup<'_>, _: &mut Command) -> Result<Self, String> {
        Err("no driver".into())
    }
}

impl Driver for Sglang {
    fn inspect(&self) -> BoxFuture<'_, Result<Option<EngineReport>, String>> {
        unreachable!()
    }

    fn run<'a>(&'a self, _: &'a Job, _: &'a mut Reporter) -> BoxFuture<'a, Result<FinishReason, Ending>> {
        unreachable!()
    }
}
