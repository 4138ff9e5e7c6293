//! Reading request bodies within limits on size, time and total memory.

use std::time::Duration;

use aloft_types::{ApiError, ErrorKind};
use axum::body::{Body, BodyDataStream};
use axum::extract::Request;
use futures_util::StreamExt;
use tokio::sync::Semaphore;

use super::failure::Failure;

const READ_LIMIT: Duration = Duration::from_secs(60);
/// The bodies being read at one time may add up to this many of the largest.
const BODIES_IN_MEMORY: usize = 64;

pub struct BodyLimits {
    max_bytes: usize,
    buffered_bytes: Semaphore,
}

impl BodyLimits {
    pub fn new(max_bytes: u64) -> Self {
        let max_bytes = max_bytes as usize;
        Self { max_bytes, buffered_bytes: Semaphore::new(max_bytes * BODIES_IN_MEMORY) }
    }

    pub async fn read(&self, body: Body) -> Result<Vec<u8>, ApiError> {
        let late = |_| ApiError::new(ErrorKind::BodyTimeout, format!("the body did not arrive within {READ_LIMIT:?}"));
        tokio::time::timeout(READ_LIMIT, self.collect(body)).await.map_err(late)?
    }

    async fn collect(&self, body: Body) -> Result<Vec<u8>, ApiError> {
        let (mut chunks, mut bytes, mut room) = (body.into_data_stream(), Vec::new(), Vec::new());
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk
                .map_err(|error| ApiError::new(ErrorKind::InvalidJson, format!("the body was cut short: {error}")))?;
            let refusal = if bytes.len() + chunk.len() > self.max_bytes {
                ApiError::new(
                    ErrorKind::BodyTooLarge,
                    format!("the body is larger than the limit of {} bytes", self.max_bytes),
                )
            } else if let Ok(permit) = self.buffered_bytes.try_acquire_many(chunk.len() as u32) {
                room.push(permit);
                bytes.extend_from_slice(&chunk);
                continue;
            } else {
                ApiError::retryable(
                    ErrorKind::QueueFull,
                    "too many large requests are arriving at once; try again shortly",
                )
            };
            drop((bytes, room));
            discard(chunks).await;
            return Err(refusal);
        }
        Ok(bytes)
    }
}

/// Refuses a request whose body has not been read.
pub async fn refuse(request: Request, error: ApiError) -> Failure {
    discard(request.into_body().into_data_stream()).await;
    error.into()
}

/// Most clients read no reply until they have sent everything, and would see only a reset. Others would
/// send their next request on a connection that has been closed.
pub async fn discard(mut chunks: BodyDataStream) {
    let _ = tokio::time::timeout(READ_LIMIT / 6, async { while let Some(Ok(_)) = chunks.next().await {} }).await;
}
