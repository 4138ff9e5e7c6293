//! Who changed what, and when. They are kept for ever, and hold no secret.

use std::ops::Range;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::sql::{Row, Session, sql};
use crate::{Error, Ledger};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub at: Timestamp,
    pub actor: String,
    /// Such as `key.create`.
    pub action: String,
    pub subject: String,
    pub detail: String,
    /// The one that it concerns, whose viewers may see it.
    pub workload: Option<String>,
}

impl Event {
    pub const USUAL_LISTED: usize = 100;
    pub const MAX_LISTED: usize = 100_000;

    /// One that has just happened.
    pub fn new(actor: &str, action: &str, subject: &str, detail: String) -> Self {
        let [actor, action, subject] = [actor, action, subject].map(String::from);
        Self { at: Timestamp::now(), actor, action, subject, detail, workload: None }
    }

    #[must_use]
    pub fn of_workload(self, workload: Option<&str>) -> Self {
        Self { workload: workload.map(String::from), ..self }
    }

    /// These names are interface.
    pub fn to_json(&self) -> Value {
        let Self { at, actor, action, subject, detail, workload } = self;
        json!({ "at": format!("{at:.3}"), "actor": actor, "action": action, "subject": subject, "detail": detail, "workload": workload })
    }
}

impl Ledger {
    /// The latest `most`, newest first.
    pub async fn events(
        &self,
        period: &Range<Timestamp>,
        workload: Option<&str>,
        most: usize,
    ) -> Result<Vec<Event>, Error> {
        self.catch_up().await?;
        let select =
            "SELECT made_at, actor, action, subject, detail, workload FROM events WHERE made_at >= ? AND made_at < ?";
        let of_workload = workload.map_or(sql!(""), |workload| sql!(" AND workload = ?", workload));
        let event = |row: &mut Row| {
            let (at, actor, action) = (row.take()?, row.take()?, row.take()?);
            Ok(Event { at, actor, action, subject: row.take()?, detail: row.take()?, workload: row.take()? })
        };
        let select = sql!(select, period.start, period.end).and(of_workload);
        self.store.read(select.and(sql!(" ORDER BY made_at DESC, subject LIMIT ?", most)), event).await
    }

    pub async fn has_event(&self, action: &str, subject: &str) -> Result<bool, Error> {
        self.catch_up().await?;
        let count = sql!("SELECT COUNT(*) FROM events WHERE action = ? AND subject = ?", action, subject);
        Ok(self.store.reader().await?.value::<u64>(count).await? > 0)
    }

    pub async fn add_event(&self, event: &Event) -> Result<(), Error> {
        insert(&mut self.store.writer().await?, event).await
    }
}

pub(crate) async fn insert(db: &mut Session, event: &Event) -> Result<(), Error> {
    let Event { at, actor, action, subject, detail, workload } = event;
    let insert = "INSERT INTO events (made_at, actor, action, subject, detail, workload) VALUES (?, ?, ?, ?, ?, ?)
        ON CONFLICT DO NOTHING";
    db.run(sql!(insert, *at, actor, action, subject, detail, workload.as_ref())).await.map(drop)
}
