//! `aloft keys`.

use aloft_gateway::{AdminCall, NewBudget, NewKey, NewLimits, Rotation, key_id};
use anyhow::{Context, Result};
use serde_json::Value;

use crate::admin::Target;
use crate::output::{self, cell, usd};
use crate::{Config, budget};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a key and print it, once. From the first API key on, every request needs one
    Create(Create),
    /// List every key, without its secret
    List,
    /// Make a key's successor and print it. Both work for a while, and they share one budget
    Rotate {
        /// The key's id, or the key itself
        id: String,
        /// How long the old key goes on working, or 0 [default: 24h]
        #[arg(long, value_name = "TIME")]
        overlap: Option<String>,
        /// When the new key stops working [default: after as long as the old one was given]
        #[arg(long, value_name = "TIME")]
        expires: Option<String>,
    },
    /// Refuse a key from now on
    Revoke {
        /// The key's id, or the key itself
        id: String,
    },
}

#[derive(clap::Args)]
struct Create {
    /// A workload in the registry, or `default`. With `--role viewer`, the one that the key may see
    #[arg(required_unless_present_any = ["pool", "role"])]
    workload: Option<String>,
    /// Make a join token instead, for the workers of this manual pool
    #[arg(long, value_name = "NAME", conflicts_with_all = ["workload", "role"])]
    pool: Option<String>,
    /// Make a key for the admin API and the dashboard instead. A viewer changes nothing
    #[arg(long, value_parser = ["admin", "viewer"])]
    role: Option<String>,
    /// What the key is for, or whose it is. Events name an admin's key by this
    #[arg(long)]
    name: Option<String>,
    /// When it stops working, such as 30d or 2030-01-31 [default: never]
    #[arg(long, value_name = "TIME")]
    expires: Option<String>,
    /// A budget of its own, beside its workload's
    #[arg(long, value_name = "USD", value_parser = budget::finite)]
    budget_usd: Option<f64>,
    /// When that budget renews [default: month]
    #[arg(long, value_parser = ["day", "month"], requires = "budget_usd")]
    per: Option<String>,
    /// A limit of its own, beside its workload's
    #[arg(long, value_name = "N")]
    requests_per_minute: Option<u64>,
    /// Likewise
    #[arg(long, value_name = "N")]
    tokens_per_minute: Option<u64>,
}

pub fn run(config: &Config, Options { target, action }: Options) -> Result<()> {
    let id =
        |text: &str| key_id(text.trim()).context("that is neither a key nor its id\n  help: see `aloft keys list`");
    let (call, as_text): (_, fn(&Value) -> String) = match action {
        Action::Create(create) => (AdminCall::CreateKey(create.into()), created),
        Action::List => (AdminCall::ListKeys, list),
        Action::Rotate { id: old, overlap, expires } => {
            (AdminCall::RotateKey { id: id(&old)?, rotation: Rotation { overlap, expires } }, created)
        }
        Action::Revoke { id: old } => {
            (AdminCall::RevokeKey { id: id(&old)? }, |key| format!("Revoked {}.\n", named(key)))
        }
    };
    let answer = target.call(config, call)?;
    Ok(if target.json { output::print_json(&answer) } else { output::print(&as_text(&answer)) }?)
}

impl From<Create> for NewKey {
    fn from(create: Create) -> Self {
        let Create { workload, pool, role, name, expires, budget_usd, per, requests_per_minute, tokens_per_minute } =
            create;
        let limits =
            requests_per_minute.or(tokens_per_minute).map(|_| NewLimits { requests_per_minute, tokens_per_minute });
        Self { workload, pool, name, role, expires, budget: budget_usd.map(|usd| NewBudget { usd, per }), limits }
    }
}

/// Only the key goes to stdout, so that a script can capture it.
fn created(key: &Value) -> String {
    eprintln!("Made {}. It is shown only this once.", named(key));
    if let Some(expiry) = key["expires_at"].as_str() {
        eprintln!("It works until {expiry}.");
    }
    if let Some(old) = key.get("replaces") {
        eprintln!("The old one, {}, works until {}.", cell(&old["id"]), cell(&old["expires_at"]));
    }
    cell(&key["key"]) + "\n"
}

fn named(key: &Value) -> String {
    let id = cell(&key["id"]);
    match ["role", "pool", "workload"].map(|field| key[field].as_str()) {
        [Some(role), _, workload] => format!("the {role}'s key {id}, for {}", workload.unwrap_or("every workload")),
        [_, Some(pool), _] => format!("the join token {id} of the pool {pool}"),
        _ => format!("the key {id} of the workload {}", cell(&key["workload"])),
    }
}

fn list(answer: &Value) -> String {
    let row = |key: &Value| {
        let (budget, limits) = (&key["budget"], &key["limits"]);
        let own = [
            budget.is_object().then(|| {
                format!(
                    "{} of {} a {}",
                    usd(budget["spent_usd"].as_f64()),
                    usd(budget["usd"].as_f64()),
                    cell(&budget["per"])
                )
            }),
            limits["requests_per_minute"].as_u64().map(|limit| format!("{limit} requests/min")),
            limits["tokens_per_minute"].as_u64().map(|limit| format!("{limit} tokens/min")),
        ];
        let fields =
            ["id", "workload", "pool", "name", "created_at", "revoked_at", "role", "expires_at", "last_used_at"];
        fields
            .map(|field| cell(&key[field]))
            .into_iter()
            .chain([Vec::from_iter(own.into_iter().flatten()).join(", ")])
            .collect()
    };
    match answer["keys"].as_array() {
        Some(keys) if !keys.is_empty() => {
            let header =
                ["id", "workload", "pool", "name", "created", "revoked", "role", "expires", "last used", "own limits"];
            output::table(&header, header.len(), keys.iter().map(row))
        }
        _ => "There are no keys, so requests need none.\n".into(),
    }
}
