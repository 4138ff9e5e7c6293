//! Who is asking: workloads, their keys, and what each may still use.

mod admin;
mod budgets;
mod caller;
mod corrections;
mod issuing;
mod keys;
mod operator;
mod state;
mod workload;

pub use admin::AdminCall;
pub use budgets::NewOverride;
pub use caller::{Caller, Reservations};
pub use corrections::NewCorrection;
pub use issuing::{NewBudget, NewKey, NewLimits, Rotation, key_id};
pub use keys::new_secret;
pub use operator::Operator;
pub use state::{Accounts, ledger_failed};
pub use workload::WorkloadState;
