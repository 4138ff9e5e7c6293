//! `aloft keys`.

use aloft_gateway::{AdminCall, NewKey};
use anyhow::{Context, Result};
use serde_json::Value;

use crate::Config;
use crate::admin::Target;
use crate::output::{self, cell};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a key and print it, once. From the first key on, every request needs one
    Create {
        /// A workload in the registry, or `default`
        #[arg(required_unless_present = "pool")]
        workload: Option<String>,
        /// Make a join token instead, for the workers of this manual pool
        #[arg(long, value_name = "NAME", conflicts_with = "workload")]
        pool: Option<String>,
        /// A note of what the key is for
        #[arg(long)]
        name: Option<String>,
    },
    /// List every key, without its secret
    List,
    /// Refuse a key from now on
    Revoke {
        /// The key's id, or the key itself
        id: String,
    },
}

pub fn run(config: &Config, Options { target, action }: Options) -> Result<()> {
    let (call, as_text): (_, fn(&Value) -> String) = match action {
        Action::Create { workload, pool, name } => (AdminCall::CreateKey(NewKey { workload, pool, name }), created),
        Action::List => (AdminCall::ListKeys, list),
        Action::Revoke { id } => {
            let call = AdminCall::revoke(id.trim())
                .context("that is neither a key nor its id\n  help: see `aloft keys list`")?;
            (call, |key| format!("Revoked {}.\n", named(key)))
        }
    };
    let answer = target.call(config, call)?;
    Ok(if target.json { output::print_json(&answer) } else { output::print(&as_text(&answer)) }?)
}

/// Only the key goes to stdout, so that a script can capture it.
fn created(key: &Value) -> String {
    eprintln!("Made {}. It is shown only this once.", named(key));
    cell(&key["key"]) + "\n"
}

fn named(key: &Value) -> String {
    match key["pool"].as_str() {
        Some(pool) => format!("the join token {} of the pool {pool}", cell(&key["id"])),
        None => format!("the key {} of the workload {}", cell(&key["id"]), cell(&key["workload"])),
    }
}

fn list(answer: &Value) -> String {
    let row = |key: &Value| {
        ["id", "workload", "pool", "name", "created_at", "revoked_at"].map(|field| cell(&key[field])).into()
    };
    match answer["keys"].as_array() {
        Some(keys) if !keys.is_empty() => {
            output::table(&["id", "workload", "pool", "name", "created", "revoked"], 6, keys.iter().map(row))
        }
        _ => "There are no keys, so requests need none.\n".into(),
    }
}
