//! What handlers are given.

use std::ops::Deref;
use std::sync::Arc;

use aloft_types::{ApiError, ErrorKind};
use axum::Json;
use serde_json::Value;

use super::body::BodyLimit;
use super::failure::Failure;
use crate::accounts::Accounts;
use crate::admin::Admin;
use crate::batches::Batches;
use crate::catalog::CurrentCatalog;
use crate::metering::Metering;
use crate::pipeline::Pipeline;
use crate::storage::Storage;
use crate::telemetry::Traces;

pub type Answer<T = Value> = Result<Json<T>, Failure>;

/// The parts of an active gateway.
pub struct Parts {
    pub pipeline: Arc<Pipeline>,
    pub catalog: CurrentCatalog,
    pub accounts: Arc<Accounts>,
    pub metering: Arc<Metering>,
    pub storage: Arc<Storage>,
    pub batches: Arc<Batches>,
    pub admin: Arc<Admin>,
    pub traces: Option<Traces>,
    pub admin_key: blake3::Hash,
    pub metrics_key: Option<blake3::Hash>,
}

#[derive(Clone)]
pub struct App {
    pub parts: Arc<Parts>,
    pub bodies: BodyLimit,
    pub allow_unauthenticated: bool,
    pub cors_origins: Arc<[String]>,
}

impl Deref for App {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.parts
    }
}

/// Runs a change as a task of its own, so that a hang-up cannot leave it half made.
pub async fn unstoppable<T: Send + 'static>(
    change: impl Future<Output = Result<T, ApiError>> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::spawn(change).await.map_err(|error| ApiError::new(ErrorKind::Internal, error.to_string()))?
}
