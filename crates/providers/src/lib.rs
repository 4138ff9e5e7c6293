//! The providers that aloft rents machines from. Only the program itself depends on this crate, so the other crates
//! do not wait for the cloud clients to compile.

mod command;
mod ec2;
mod explain;
mod kubernetes;
mod process;

use std::sync::Arc;

use aloft_fleet::provider::{DeploymentInfo, Instance, Provider};
use aloft_types::Pool;

use command::Command;
use ec2::Ec2;
use kubernetes::Kubernetes;
use process::Process;

/// What can be checked of a pool's provider without asking it.
pub fn check(pool: &Pool) -> Result<(), String> {
    match &pool.provider {
        aloft_types::Provider::Kubernetes(pods) => kubernetes::Template::read(&pods.template).map(drop),
        _ => Ok(()),
    }
}

/// `None` for a pool whose machines aloft does not rent.
pub fn open(pool: &Pool, info: &DeploymentInfo) -> Option<Arc<dyn Provider>> {
    match &pool.provider {
        aloft_types::Provider::Embedded | aloft_types::Provider::Manual => None,
        aloft_types::Provider::Process => Some(Arc::new(Process::new(pool, info))),
        aloft_types::Provider::Command(programs) => Some(Arc::new(Command::new(programs, pool, info))),
        aloft_types::Provider::Kubernetes(pods) => Some(Arc::new(Kubernetes::new(pods, pool, info))),
        aloft_types::Provider::Ec2(settings) => Some(Arc::new(Ec2::new(settings, pool, info))),
    }
}

/// What a pool's provider has now, with no gateway running.
pub async fn list(pool: &Pool, info: &DeploymentInfo) -> Result<Vec<Instance>, String> {
    match open(pool, info) {
        Some(provider) => provider.list().await,
        None => Ok(Vec::new()),
    }
}
