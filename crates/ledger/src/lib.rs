//! The record of every request, machine and key, the reports made from it, and what clients store.
//!
//! It is an embedded SQLite database, or a PostgreSQL one that several gateways share.

mod access;
mod batches;
mod decisions;
mod error;
mod files;
mod folding;
mod forwarding;
mod lease;
mod ledger;
mod machines;
mod page;
mod recorder;
pub mod report;
mod requests;
mod responses;
mod row;
mod spool;
mod sql;
mod store;
mod sums;
mod time;

pub use access::{Holder, Key, Override};
pub use batches::{Batch, BatchStatus, LineOutcome, LineResult};
pub use decisions::Decision;
pub use error::Error;
pub use files::{File, FileReader, FileWriter};
pub use lease::{Claim, Leadership, Lease};
pub use ledger::Ledger;
pub use machines::{Deployment, Machine, Rental};
pub use page::Page;
pub use recorder::{Meter, Receipt, Recorder};
pub use requests::Attachments;
pub use responses::StoredResponse;
pub use row::{Labels, Measures, RequestRow};
pub use spool::SpoolStatus;

/// The tier of an upstream that charges by the token. It has no machine, and is billed just what was used.
pub const PER_TOKEN: &str = "per-token";
