//! Reading request bodies within limits on size, time and memory.

use std::time::Duration;

use aloft_types::{ApiError, ErrorKind};
use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::HeaderMap;
use futures_util::StreamExt;
use tokio::time::timeout;

use super::compression::Compression;
use super::connections::Spare;
use super::failure::Failure;
use crate::resources::{Held, Resources};

const READ_LIMIT: Duration = Duration::from_secs(60);
const DISCARD_LIMIT: Duration = Duration::from_secs(10);
/// A compressed body that is smaller than this inflates in a few milliseconds at most.
const LONG_INFLATION_BYTES: usize = 4 << 10;

#[derive(Clone, Copy)]
pub struct BodyLimit(pub usize);

impl BodyLimit {
    /// Reads a workload's JSON body, and has `read` parse it.
    pub async fn parse<T: Send + 'static>(
        self,
        headers: &HeaderMap,
        body: Body,
        resources: Resources<'_>,
        read: impl FnOnce(&[u8]) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<Held<T>, ApiError> {
        let mut memory = resources.hold_input(0)?;
        let mut json = Held { value: self.collect(body, |bytes| memory.resize(bytes)).await?, memory };
        if let Some(compression) = Compression::of(headers)? {
            // Boxed, so that the futures of other requests stay small.
            json = Box::pin(self.inflate(compression, json, resources)).await?;
        }
        resources.parse(json, read).await
    }

    /// The limit applies to the body both before and after.
    async fn inflate(
        self,
        compression: Compression,
        compressed: Held<Vec<u8>>,
        resources: Resources<'_>,
    ) -> Result<Held<Vec<u8>>, ApiError> {
        let inflating = resources.cpu.run(compressed.len() >= LONG_INFLATION_BYTES, move |hang_up| {
            let mut memory = compressed.memory.another();
            let admit = |bytes| hang_up.check().and(self.check(bytes)).and_then(|()| memory.resize(bytes));
            Ok(Held { value: compression.inflate(&compressed, admit)?, memory })
        });
        inflating.await
    }

    /// The admin API is outside the budget for memory, so that it always has room.
    pub async fn read_for_admin(self, body: Body) -> Result<Vec<u8>, ApiError> {
        self.collect(body, |_| Ok(())).await
    }

    /// `make_room` is told how large the body is known to be, each time that grows.
    async fn collect(
        self,
        body: Body,
        mut make_room: impl FnMut(usize) -> Result<(), ApiError>,
    ) -> Result<Vec<u8>, ApiError> {
        let mut admit = |bytes: usize| self.check(bytes).and_then(|()| make_room(bytes));
        let (declared, mut chunks) = (body.size_hint().lower() as usize, body.into_data_stream());
        let reading = async {
            admit(declared)?;
            let mut bytes = Vec::with_capacity(declared);
            while let Some(chunk) = chunks.next().await {
                let chunk = chunk.map_err(cut_short)?;
                admit(declared.max(bytes.len() + chunk.len()))?;
                bytes.extend_from_slice(&chunk);
            }
            Ok(bytes)
        };
        let late = |_| ApiError::new(ErrorKind::BodyTimeout, format!("the body did not arrive within {READ_LIMIT:?}"));
        timeout(READ_LIMIT, reading).await.map_err(late)?.inspect_err(|_| discard(chunks))
    }

    fn check(self, bytes: usize) -> Result<(), ApiError> {
        if bytes > self.0 {
            let message = format!("the body is larger than the limit of {} bytes", self.0);
            return Err(ApiError::new(ErrorKind::BodyTooLarge, message));
        }
        Ok(())
    }
}

/// Refuses a request whose body has not been read.
pub fn refuse(request: Request, error: ApiError) -> Failure {
    // A client that sends slowly must not keep one of the few spare connections.
    if request.extensions().get::<Spare>().is_none() {
        discard(request.into_body().into_data_stream());
    }
    error.into()
}

/// Reads the rest of a body while its refusal is sent. Most clients read no reply until they have sent everything, and
/// would see only a reset. Others would send their next request on a connection that has been closed.
pub fn discard(mut chunks: BodyDataStream) {
    tokio::spawn(timeout(DISCARD_LIMIT, async move { while let Some(Ok(_)) = chunks.next().await {} }));
}

fn cut_short(error: axum::Error) -> ApiError {
    ApiError::new(ErrorKind::InvalidJson, format!("the body was cut short: {error}"))
}
