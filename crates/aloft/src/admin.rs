//! Making an admin call: of the running gateway, or on the ledger itself when there is none.

use std::path::{Path, PathBuf};
use std::time::Duration;

use aloft_gateway::{Accounts, AdminCall, Notifier, Operator};
use aloft_ledger::{Leadership, Ledger};
use aloft_registry::Registry;
use anyhow::{Context, Result, bail};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use ureq::http::{Method, Request};

use crate::data_dir::{self, DataDir};
use crate::http::{REQUEST_LIMIT, exchange};
use crate::{Config, block_on, cluster, logging, variable};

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
        let registry = self.registry_or_salvage(config)?;
        let folder = &registry.server.data_dir;
        // With no gateway, only the file says what the workloads are. A broken one must not start a new ledger either.
        let needs_whole_file =
            matches!(call, AdminCall::CreateKey(_) | AdminCall::ListWorkloads | AdminCall::OverrideBudget(_))
                || (registry.server.database.is_none() && !Ledger::exists(folder));
        let directly =
            |call| call_directly(&if needs_whole_file { self.registry(config)? } else { registry.clone() }, call);
        let url = match &self.url {
            Some(url) => url.clone(),
            None if registry.server.database.is_some() => match cluster::active_gateway(&registry)? {
                Some(url) => url,
                None => return directly(call),
            },
            None if self.data_dir.is_some() && !Ledger::exists(folder) && !matches!(call, AdminCall::CreateKey(_)) => {
                bail!("there is no ledger in {}", folder.display())
            }
            None => match DataDir::claim(folder)? {
                Some(_lock) => return directly(call),
                None => data_dir::gateway_url(folder).context("the gateway has just stopped; try again")?,
            },
        };
        let (method, path, body) = match call {
            AdminCall::CreateKey(new) => (Method::POST, "keys".into(), json!(new).to_string()),
            AdminCall::ListKeys => (Method::GET, "keys".into(), String::new()),
            AdminCall::RotateKey { id, rotation } => {
                (Method::POST, format!("keys/{id}/rotate"), json!(rotation).to_string())
            }
            AdminCall::RevokeKey { id } => (Method::DELETE, format!("keys/{id}"), String::new()),
            AdminCall::ListWorkloads => (Method::GET, "workloads".into(), String::new()),
            AdminCall::OverrideBudget(new) => (Method::POST, "overrides".into(), json!(new).to_string()),
            AdminCall::Reprice(new) => (Method::POST, "corrections".into(), json!(new).to_string()),
            AdminCall::UndoCorrection { number } => (Method::DELETE, format!("corrections/{number}"), String::new()),
        };
        call_gateway(&url, folder, (method, &path), body)
    }

    /// For what is in the ledger. It is read there, unless --url names a gateway to ask at `path`.
    pub fn read(
        &self,
        config: &Config,
        path: &str,
        options: &[(&str, Option<String>)],
        read: impl AsyncFnOnce(&Ledger) -> Result<Value>,
    ) -> Result<Value> {
        let server = self.registry_or_salvage(config)?.server;
        let Some(url) = &self.url else {
            return block_on(async { read(&data_dir::required_ledger(&server).await?).await });
        };
        let query = options.iter().filter_map(|(name, value)| Some(format!("{name}={}", escaped(value.as_ref()?))));
        call_gateway(
            url,
            &server.data_dir,
            (Method::GET, &format!("{path}?{}", Vec::from_iter(query).join("&"))),
            String::new(),
        )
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

    pub fn registry_or_salvage(&self, config: &Config) -> Result<Registry> {
        match self.url {
            Some(_) => Ok(self.registry(config).unwrap_or_else(|_| config.salvage(self.data_dir.clone()))),
            None => config.read_or_salvage(self.data_dir.clone()),
        }
    }
}

/// For a part of a URL.
pub fn escaped(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// Whoever changes the ledger with no gateway in between.
pub fn at_command_line() -> Operator {
    Operator::unnamed("command line", variable("USER").as_deref())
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
    logging::show_errors();
    block_on(async {
        let ledger = data_dir::open_ledger(&registry.server).await?;
        let only_reads = matches!(call, AdminCall::ListKeys | AdminCall::ListWorkloads);
        let leadership = if only_reads { Leadership::default() } else { cluster::borrow_lease(&ledger).await? };
        let accounts = Accounts::open(ledger.clone(), registry, notifier).await?;
        let answer = accounts.administer(call, &at_command_line()).await;
        accounts.flush_notifications();
        leadership.give_up().await;
        ledger.close().await;
        Ok(answer?)
    })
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
    let login = variable("USER").filter(|login| login.bytes().all(|byte| byte.is_ascii_graphic()));
    let request = login.into_iter().fold(request, |request, login| request.header("x-aloft-actor", login));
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
