//! `aloft ledger`.

use std::fs;
use std::path::{Path, PathBuf};

use aloft_gateway::Operator;
use aloft_ledger::{Event, Key, Ledger, TableTotals};
use aloft_registry::Server;
use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use tempfile::TempDir;

use crate::data_dir::{self, DataDir};
use crate::{Config, admin, block_on, cluster, output};

#[derive(clap::Args)]
pub struct Options {
    /// In place of the registry's data_dir
    #[arg(long, global = true, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Copy the ledger, with every request that has been answered, to a new SQLite file. The gateway may be running
    Backup { file: PathBuf },
    /// Bring a backup back. An SQLite ledger is set aside, and a PostgreSQL database must be empty
    Restore { file: PathBuf },
    /// Copy the whole ledger into an empty PostgreSQL database, and check every table's totals
    Copy {
        /// Such as postgres://aloft@db.example.com/aloft
        #[arg(long, value_name = "URL")]
        to: String,
    },
}

pub fn run(config: &Config, Options { data_dir, action }: Options) -> Result<()> {
    let server = config.read_or_salvage(data_dir)?.server;
    block_on(async {
        match action {
            Action::Backup { file } => back_up(&server, &file)
                .await
                .with_context(|| format!("cannot back up the ledger to {}", file.display())),
            Action::Restore { file } => {
                restore(&server, &file).await.with_context(|| format!("cannot restore {}", file.display()))
            }
            Action::Copy { to } => copy(&server, &to).await.context("cannot copy the ledger"),
        }
    })
}

async fn back_up(server: &Server, file: &Path) -> Result<()> {
    let mut ledger = data_dir::required_ledger(server).await?;
    // Beside the backup, where there is meant to be room for it.
    let scratch = TempDir::new_in(std::path::absolute(file)?.parent().context("it is not a file's name")?)?;
    if server.database.is_some() {
        let local = Ledger::open(scratch.path()).await?;
        ledger.copy_to(&local).await?;
        std::mem::replace(&mut ledger, local).close().await;
    }
    let copied = ledger.back_up(file).await;
    ledger.close().await;
    copied?;
    eprintln!("The ledger is backed up in {}.", file.display());
    Ok(())
}

async fn restore(server: &Server, file: &Path) -> Result<()> {
    let _lock = stopped(&server.data_dir)?;
    // The backup itself is left as it is, and a copy is migrated.
    let scratch = TempDir::new_in(&server.data_dir)?;
    fs::copy(file, Ledger::path_in(scratch.path()))?;
    ensure!(Ledger::is_whole(scratch.path()).await, "it is not a backup of a ledger, or it is damaged");
    let backup = Ledger::open(scratch.path()).await?;
    let actor = admin::at_command_line();
    backup.add_event(&Event::new(&actor.actor, "ledger.restore", "ledger", format!("from {}", file.display()))).await?;

    if server.database.is_some() {
        let totals = copy_into(&backup, &data_dir::open_ledger(server).await?).await?;
        backup.close().await;
        output::print(&table(&totals))?;
    } else {
        if Ledger::exists(&server.data_dir) {
            match keys_in(&server.data_dir).await {
                Ok(keys) => keep_refusing(&keys, &backup, &actor).await?,
                Err(error) => eprintln!(
                    "warning: a key that was revoked since the backup works again, since the old ledger cannot be read: {error}"
                ),
            }
        }
        let whole = scratch.path().join("whole");
        backup.back_up(&whole).await?;
        backup.close().await;
        set_aside(&server.data_dir)?;
        fs::rename(whole, Ledger::path_in(&server.data_dir))?;
        data_dir::note_ledger_is_current(&server.data_dir)?;
    }
    eprintln!("The ledger is restored from {}.", file.display());
    Ok(())
}

/// It also moves the journal's rows into the ledger that they belong to.
async fn keys_in(data_dir: &Path) -> Result<Vec<Key>> {
    let ledger = Ledger::open(data_dir).await?;
    let keys = async { ledger.last_activity().await.and(ledger.keys().await) }.await;
    ledger.close().await;
    Ok(keys?)
}

/// A key that was revoked or rotated after the backup was made must not come back to life.
async fn keep_refusing(latest: &[Key], backup: &Ledger, operator: &Operator) -> Result<()> {
    for key in backup.keys().await?.into_iter().filter(|key| key.revoked_at.is_none()) {
        let Some(now) = latest.iter().find(|now| now.id == key.id) else { continue };
        let event = |action| Event::new(&operator.actor, action, &key.id, "as it was before the restore".into());
        if let Some(at) = now.revoked_at {
            backup.revoke_key(&key.id, &Event { at, ..event("key.revoke") }).await?;
        } else if let Some(expires_at) = now.expires_at.filter(|_| now.expires_at != key.expires_at) {
            backup.expire_key(&key.id, expires_at, None, &event("key.expire")).await?;
        }
    }
    Ok(())
}

/// With its write-ahead log, which SQLite would otherwise apply to the restored file.
fn set_aside(data_dir: &Path) -> Result<()> {
    let database = Ledger::path_in(data_dir);
    let old = database.with_added_extension(format!("before-{}", Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ")));
    for suffix in ["", "-wal", "-shm"] {
        let [from, to] = [&database, &old].map(|path| PathBuf::from(format!("{}{suffix}", path.display())));
        if from.exists() {
            fs::rename(from, to)?;
        }
    }
    if old.exists() {
        eprintln!("The ledger that was there is kept as {}.", old.display());
    }
    Ok(())
}

async fn copy(server: &Server, url: &str) -> Result<()> {
    ensure!(
        url.starts_with("postgres://") || url.starts_with("postgresql://"),
        "--to takes a PostgreSQL URL\n  help: `aloft ledger backup` makes an SQLite file"
    );
    let _lock = stopped(&server.data_dir)?;
    // The registry may name the new database already.
    let is_named = server.database.as_ref().is_some_and(|own| own.reveal().is_ok_and(|own| own == url));
    let source = data_dir::required_ledger(&Server {
        database: server.database.clone().filter(|_| !is_named),
        ..server.clone()
    })
    .await?;
    let leadership = cluster::borrow_lease(&source).await?;
    let target = Ledger::connect(url).await.map_err(|error| anyhow!("cannot open the new database: {error}"))?;
    let totals = copy_into(&source, &target).await;
    leadership.give_up().await;
    source.close().await;
    output::print(&table(&totals?))?;
    eprintln!(
        "Every table's totals agree. Set `database` or `database_env` under [server] to that URL, and start the gateway."
    );
    Ok(())
}

/// A gateway that was active on the target would not see the keys that arrive.
async fn copy_into(source: &Ledger, target: &Ledger) -> Result<Vec<TableTotals>> {
    let leadership = cluster::borrow_lease(target).await.map_err(|_| {
        anyhow!("a gateway is active on the new database, or its lease cannot be read\n  help: stop it first")
    })?;
    let totals = source.copy_to(target).await;
    leadership.give_up().await;
    target.close().await;
    Ok(totals?)
}

fn stopped(data_dir: &Path) -> Result<DataDir> {
    DataDir::claim(data_dir)?
        .context("a gateway is running on it, and would go on writing\n  help: stop the gateway first")
}

fn table(totals: &[TableTotals]) -> String {
    let row = |own: &TableTotals| {
        vec![own.table.into(), own.rows.to_string(), output::or_dash((own.used.0 > 0).then_some(own.used))]
    };
    output::table(&["table", "rows", "used cost"], 1, totals.iter().map(row))
}
