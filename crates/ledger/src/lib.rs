//! The record of every request, machine and key, the reports made from it, and what clients store.
//!
//! It is an embedded SQLite database, or a PostgreSQL one that several gateways share.

mod access;
mod batches;
mod bills;
mod copy;
mod corrections;
mod decisions;
mod disk;
mod error;
mod events;
mod files;
mod folding;
mod forwarding;
mod journal;
mod lease;
mod ledger;
mod machines;
mod measurements;
mod page;
mod recorder;
mod replay;
pub mod report;
mod requests;
mod responses;
mod row;
mod spool;
mod sql;
mod store;
mod sums;
mod time;

pub use access::{Holder, Key, KeyLimits, Override};
pub use batches::{Batch, BatchStatus, LineOutcome, LineResult};
pub use bills::Meter;
pub use copy::TableTotals;
pub use corrections::{CorrectedPrice, Correction};
pub use decisions::Decision;
pub use disk::StoredKind;
pub use error::Error;
pub use events::Event;
pub use files::{File, FileReader, FileWriter, LEAST_FILE_BYTES};
pub use lease::{Claim, Leadership, Lease};
pub use ledger::Ledger;
pub use machines::{Deployment, Machine, Rental};
pub use measurements::TrafficSlot;
pub use page::Page;
pub use recorder::{Receipt, Recorder};
pub use requests::{Attachments, PastRequest};
pub use responses::StoredResponse;
pub use row::{Labels, Measures, RequestRow};

/// The tier of an upstream that charges by the token. It has no machine, and is billed just what was used.
pub const PER_TOKEN: &str = "per-token";
