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
        workload: String,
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
        Action::Create { workload, name } => (AdminCall::CreateKey(NewKey { workload, name }), created),
        Action::List => (AdminCall::ListKeys, list),
        Action::Revoke { id } => {
            let call = AdminCall::revoke(id.trim())
                .context("that is neither a key nor its id\n  help: see `aloft keys list`")?;
            (call, |key| format!("Revoked the key {} of the workload {}.\n", cell(&key["id"]), cell(&key["workload"])))
        }
    };
    let answer = target.call(config, call)?;
    Ok(if target.json { output::print_json(&answer) } else { output::print(&as_text(&answer)) }?)
}

/// Only the key goes to stdout, so that a script can capture it.
fn created(key: &Value) -> String {
    eprintln!(
        "Made the key {} for the workload {}. It is shown only this once.",
        cell(&key["id"]),
        cell(&key["workload"])
    );
    cell(&key["key"]) + "\n"
}

fn list(answer: &Value) -> String {
    let row =
        |key: &Value| ["id", "workload", "name", "created_at", "revoked_at"].map(|field| cell(&key[field])).into();
    match answer["keys"].as_array() {
        Some(keys) if !keys.is_empty() => {
            output::table(&["id", "workload", "name", "created", "revoked"], 5, keys.iter().map(row))
        }
        _ => "There are no keys, so requests need none.\n".into(),
    }
}
