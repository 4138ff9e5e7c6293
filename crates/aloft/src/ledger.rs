//! `aloft ledger`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::{Config, block_on, data_dir};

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
    /// Copy the ledger, with every request that has been answered, to a new SQLite file
    Backup { file: PathBuf },
}

pub fn run(config: &Config, Options { data_dir, action: Action::Backup { file } }: Options) -> Result<()> {
    let server = config.read_or_default(data_dir)?.server;
    ensure!(server.database.is_none(), "this ledger is in PostgreSQL\n  help: back it up with pg_dump");
    block_on(async {
        let absent = || format!("there is no ledger in {}\n  help: name its --data-dir", server.data_dir.display());
        let ledger = data_dir::existing_ledger(&server).await?.with_context(absent)?;
        let copied = ledger.back_up(&file).await;
        ledger.close().await;
        copied.with_context(|| format!("cannot back up the ledger to {}", file.display()))
    })?;
    eprintln!("The ledger is backed up in {}.", file.display());
    Ok(())
}
