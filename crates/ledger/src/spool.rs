//! Emptying the spool of an earlier version: a SQLite file in which rows waited while PostgreSQL was away.

use std::path::Path;

use crate::sql::{Row, sql};
use crate::store::{Migrations, Store};
use crate::{Error, Ledger};

const MIGRATIONS: Migrations = &[(
    "spool",
    "CREATE TABLE lots (id INTEGER PRIMARY KEY AUTOINCREMENT, requests BIGINT NOT NULL, lot BLOB NOT NULL, refusal TEXT)",
)];
const BATCHES_PER_COMMIT: i64 = 64;

impl Ledger {
    /// Writes the spool's rows to the database. The file stays only if the database refuses some.
    pub async fn replay_spool(&self, data_dir: &Path, deployment: &str) -> Result<(), Error> {
        let path = data_dir.join(format!("{deployment}.spool"));
        if !path.exists() {
            return Ok(());
        }
        let spool = Store::sqlite(path.clone(), MIGRATIONS).await?;
        let (mut last, mut is_empty) = (0, true);
        loop {
            let next = sql!("SELECT id, lot FROM lots WHERE id > ? ORDER BY id LIMIT ?", last, BATCHES_PER_COMMIT);
            let batches: Vec<(i64, Vec<u8>)> = spool.read(next, |row: &mut Row| Ok((row.take()?, row.take()?))).await?;
            let Some((id, _)) = batches.last() else { break };
            last = *id;
            let records: Vec<&[u8]> = batches.iter().map(|(_, json)| &json[..]).collect();
            let refused = self.write_records(&records).await?;
            is_empty &= refused.is_empty();
            let mut db = spool.writer().await?.begin().await?;
            for (id, json) in &batches {
                if !refused.contains(&&json[..]) {
                    db.run(sql!("DELETE FROM lots WHERE id = ?", *id)).await?;
                }
            }
            db.commit().await?;
        }
        spool.close().await;
        if is_empty {
            std::fs::remove_file(path)?;
        }
        Ok(())
    }
}
