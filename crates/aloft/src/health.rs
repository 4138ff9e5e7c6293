//! `aloft health`.
//!
//! In a container the check is not told how the program was started. So a gateway leaves its URL in the file that
//! `ALOFT_HEALTH_FILE` names, and a worker, which has no port, keeps that file fresh while it has a gateway.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use ureq::http::Request;

use crate::http::exchange;
use crate::{Config, data_dir, output, variable};

const LIMIT: Duration = Duration::from_secs(2);
/// Longer than a takeover.
const WORKER_SILENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Options {
    /// The gateway to ask [default: the one in $ALOFT_HEALTH_FILE, or on the data_dir]
    #[arg(long, value_parser = aloft_registry::parse_url)]
    url: Option<String>,
}

pub fn file() -> Option<PathBuf> {
    variable("ALOFT_HEALTH_FILE").map(PathBuf::from)
}

pub fn run(config: &Config, options: Options) -> Result<()> {
    let url = match (options.url, file()) {
        (Some(url), _) => url,
        (None, Some(file)) => {
            match fs::read_to_string(&file).context("no gateway has started, and no worker has joined one")? {
                url if url.is_empty() => {
                    let silence = fs::metadata(file)?.modified()?.elapsed().unwrap_or_default();
                    ensure!(silence < WORKER_SILENCE, "the worker has had no gateway for {} s", silence.as_secs());
                    return Ok(output::print("worker\n")?);
                }
                url => url,
            }
        }
        (None, None) => {
            let server = config.read_or_default(None)?.server;
            data_dir::gateway_url(&server.data_dir).unwrap_or(data_dir::reachable(server.listen))
        }
    };
    let health = ask(&url).with_context(|| format!("no gateway answers at {url}"))?;
    Ok(output::print(&format!("{}\n", health["role"].as_str().unwrap_or("active")))?)
}

pub fn ask(url: &str) -> Result<Value> {
    let (status, health) = exchange(Request::get(format!("{url}/health")), String::new(), LIMIT)?;
    ensure!(health["status"] == "ok", "it answered {status}, and not as aloft does");
    Ok(health)
}
