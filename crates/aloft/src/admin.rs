//! Making an admin call: of the running gateway, or on the ledger itself when there is none.

use std::path::{Path, PathBuf};
use std::time::Duration;

use aloft_gateway::{Accounts, AdminCall, Notifier};
use aloft_ledger::Ledger;
use aloft_registry::Registry;
use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use ureq::http::{Method, Request};

use crate::data_dir::{self, DataDir};
use crate::http::{REQUEST_LIMIT, exchange};
use crate::{Config, block_on, cluster, variable};

/// A reload may download and load models.
const RELOAD_LIMIT: Duration = Duration::from_secs(3 * 3600);

#[derive(clap::Args)]
pub struct Target {
    /// The gateway to ask [default: the one that is running on the data_dir, if any]
    #[arg(long, global = true)]
    url: Option<String>,
    /// In place of the registry's data_dir
    #[arg(long, global = true, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl Target {
    pub fn call(&self, config: &Config, call: AdminCall) -> Result<Value> {
        let registry = self.registry(config)?;
        let folder = &registry.server.data_dir;
        let url = match &self.url {
            Some(url) => url.clone(),
            None if registry.server.database.is_some() => match cluster::active_gateway(&registry)? {
                Some(url) => url,
                None => return call_directly(&registry, call),
            },
            None if self.data_dir.is_some() && !Ledger::exists(folder) && !matches!(call, AdminCall::CreateKey(_)) => {
                bail!("there is no ledger in {}", folder.display())
            }
            None => match DataDir::claim(folder)? {
                Some(_lock) => return call_directly(&registry, call),
                None => data_dir::gateway_url(folder).context("the gateway has just stopped; try again")?,
            },
        };
        let (method, path, body) = match call {
            AdminCall::CreateKey(new) => (Method::POST, "keys".into(), json!(new).to_string()),
            AdminCall::ListKeys => (Method::GET, "keys".into(), String::new()),
            AdminCall::RevokeKey { id } => (Method::DELETE, format!("keys/{id}"), String::new()),
            AdminCall::ListWorkloads => (Method::GET, "workloads".into(), String::new()),
            AdminCall::OverrideBudget(new) => (Method::POST, "overrides".into(), json!(new).to_string()),
        };
        call_gateway(&url, folder, (method, &path), body)
    }

    /// For what only a running gateway knows. `None` if none is running on the data_dir.
    pub fn ask(&self, registry: &Registry, method: Method, path: &str) -> Result<Option<Value>> {
        let folder = &registry.server.data_dir;
        let url = match &self.url {
            Some(url) => Some(url.clone()),
            None if registry.server.database.is_some() => cluster::active_gateway(registry)?,
            None if Ledger::exists(folder) || data_dir::gateway_url(folder).is_some() => {
                data_dir::running_gateway(folder)?
            }
            // Away from the data_dir, the registry's address is all there is to go by.
            None => variable("ALOFT_ADMIN_KEY").map(|_| data_dir::reachable(registry.server.listen)),
        };
        url.map(|url| call_gateway(&url, folder, (method, path), String::new())).transpose()
    }

    pub fn registry(&self, config: &Config) -> Result<Registry> {
        config.read_or_default(self.data_dir.clone())
    }

    /// For the commands that an operator needs most when the registry is broken. They need only its data_dir.
    pub fn registry_or_guess(&self, config: &Config) -> Result<Registry> {
        self.registry(config).or_else(|error| {
            let mut guess = Registry::default();
            guess.server.data_dir =
                self.data_dir.clone().unwrap_or_else(|| aloft_registry::guess_data_dir(config.path()));
            let folder = &guess.server.data_dir;
            if self.url.is_some() || Ledger::exists(folder) || data_dir::gateway_url(folder).is_some() {
                Ok(guess)
            } else {
                Err(error)
            }
        })
    }
}

fn call_directly(registry: &Registry, call: AdminCall) -> Result<Value> {
    if registry.server.database.is_none() && !Ledger::exists(&registry.server.data_dir) {
        eprintln!("Starting a new ledger in {}.", registry.server.data_dir.display());
    }
    let notifier = match call {
        AdminCall::OverrideBudget(_) => {
            notifier(registry).inspect_err(|error| eprintln!("warning: the owner is not told: {error}")).ok()
        }
        _ => None,
    };
    let notifier = notifier.unwrap_or_default();
    // So that a webhook's failure is seen.
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::ERROR)
        .with_writer(std::io::stderr)
        .without_time()
        .with_target(false)
        .init();
    let answer = block_on(async {
        let ledger = data_dir::open_ledger(&registry.server).await?;
        let leadership = cluster::borrow_lease(&ledger).await?;
        let answer = Accounts::open(ledger.clone(), registry, notifier.clone()).await?.administer(call).await;
        leadership.give_up().await;
        ledger.close().await;
        Ok(answer?)
    });
    notifier.flush();
    answer
}

fn call_gateway(url: &str, data_dir: &Path, (method, path): (Method, &str), body: String) -> Result<Value> {
    let key = variable("ALOFT_ADMIN_KEY")
        .map_or_else(|| data_dir::read_admin_key(data_dir).context("ALOFT_ADMIN_KEY is not set"), Ok)?;
    let base = url.trim_end_matches('/').trim_end_matches("/v1");
    let base = if base.contains("://") { base.to_owned() } else { format!("http://{base}") };
    let request = Request::builder()
        .method(method)
        .uri(format!("{base}/admin/{path}"))
        .header("authorization", format!("Bearer {key}"));
    let limit = if path == "reload" { RELOAD_LIMIT } else { REQUEST_LIMIT };
    let (status, answer) =
        exchange(request, body, limit).with_context(|| format!("cannot reach the gateway at {base}"))?;
    match answer["error"]["message"].as_str() {
        Some(message) => bail!("{message}"),
        None if status == 200 && answer.is_object() => Ok(answer),
        None => bail!("{base} answered {status}, and not as aloft does"),
    }
}

pub fn notifier(registry: &Registry) -> Result<Notifier> {
    let Some(url) = &registry.webhook else { return Ok(Notifier::default()) };
    Ok(Notifier::webhook(url.reveal()?)?)
}
