//! What an operator can ask for. The admin API makes these calls, and so does the command line when
//! no gateway is running.

use aloft_types::ApiError;
use serde_json::Value;

use super::budgets::NewOverride;
use super::corrections::NewCorrection;
use super::issuing::{NewKey, Rotation};
use super::operator::Operator;
use super::state::Accounts;

pub enum AdminCall {
    CreateKey(NewKey),
    ListKeys,
    RotateKey { id: String, rotation: Rotation },
    RevokeKey { id: String },
    ListWorkloads,
    OverrideBudget(NewOverride),
    Reprice(NewCorrection),
    UndoCorrection { number: u64 },
}

impl Accounts {
    /// Each change is in the ledger, with its event, before it takes effect. The caller has checked that `operator` may make it.
    pub async fn administer(&self, call: AdminCall, operator: &Operator) -> Result<Value, ApiError> {
        match call {
            AdminCall::CreateKey(new) => self.create_key(new, operator).await,
            AdminCall::ListKeys => Ok(self.list_keys(operator)),
            AdminCall::RotateKey { id, rotation } => self.rotate_key(&id, rotation, operator).await,
            AdminCall::RevokeKey { id } => self.revoke_key(&id, operator).await,
            AdminCall::ListWorkloads => self.list_workloads(operator).await,
            AdminCall::OverrideBudget(new) => self.override_budget(new, operator).await,
            AdminCall::Reprice(new) => self.reprice(new, operator).await,
            AdminCall::UndoCorrection { number } => self.undo_correction(number, operator).await,
        }
    }
}
