//! Taking a file from a multipart form into the ledger, without ever holding it whole.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use aloft_ledger::{File, FileWriter};
use aloft_types::{ApiError, ErrorKind};
use aloft_wire::batch::KEEP_SECONDS;
use axum::body::BodyDataStream;
use axum::extract::Request;
use axum::http::{HeaderMap, header};
use futures_util::StreamExt;
use multer::{Constraints, Field, Multipart, SizeLimit};
use tokio::time::timeout;

use super::body;
use super::compression::Compression;
use crate::accounts::WorkloadState;
use crate::storage::{Storage, unavailable};

/// OpenAI's limit for a batch's input.
const MAX_FILE_BYTES: u64 = 200 << 20;
const MAX_FIELD_BYTES: u64 = 1 << 10;
/// The parser gathers whatever comes until it finds a boundary or the end of a part's headers.
const MAX_GATHERED_BYTES: usize = 2 << 20;
const MAX_NAME_CHARACTERS: usize = 255;
const TIME_LIMIT: Duration = Duration::from_secs(30 * 60);
const SILENCE_LIMIT: Duration = Duration::from_secs(60);
/// For what the parser has gathered, and the parts on their way to the ledger.
const MEMORY_BYTES: usize = 2 * MAX_GATHERED_BYTES;
/// The workload's room is checked each time that the file has grown by this much.
const CHECK_BYTES: u64 = 1 << 20;
const PURPOSES: [&str; 6] = ["batch", "assistants", "fine-tune", "vision", "user_data", "evals"];

struct Form<'a> {
    storage: &'a Storage,
    workload: &'a str,
    parts: Multipart<'a>,
    gathered: Arc<AtomicUsize>,
}

pub async fn receive(storage: &Storage, workload: &WorkloadState, request: Request) -> Result<File, ApiError> {
    let (head, body) = request.into_parts();
    let mut chunks = body.into_data_stream();
    let outcome = store(storage, workload, &head.headers, &mut chunks).await;
    if outcome.is_err() {
        body::discard(chunks);
    }
    outcome
}

async fn store(
    storage: &Storage,
    workload: &WorkloadState,
    headers: &HeaderMap,
    chunks: &mut BodyDataStream,
) -> Result<File, ApiError> {
    Compression::refuse(headers)?;
    let (_memory, workload) = (workload.resources().hold_input(MEMORY_BYTES)?, &*workload.settings.name);
    let mut form = Form::open(storage, workload, headers, chunks)?;
    let mut writer = storage.begin_upload(workload).await?;
    let late = |_| Err(ApiError::new(ErrorKind::BodyTimeout, format!("the file did not arrive within {TIME_LIMIT:?}")));
    let outcome = timeout(TIME_LIMIT, form.read(&mut writer)).await.unwrap_or_else(late);
    if outcome.is_err() {
        let _ = storage.ledger.delete_file(writer.id()).await;
        storage.sweep_soon();
    }
    outcome
}

impl<'a> Form<'a> {
    fn open(
        storage: &'a Storage,
        workload: &'a str,
        headers: &HeaderMap,
        chunks: &'a mut BodyDataStream,
    ) -> Result<Self, ApiError> {
        let kind = headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
        let not_a_form =
            || ApiError::invalid("file", "the body must be multipart/form-data, with `file` and `purpose`");
        let boundary = kind.and_then(|kind| multer::parse_boundary(kind).ok()).ok_or_else(not_a_form)?;
        let gathered = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&gathered);
        let chunks = chunks.map(move |chunk| match chunk {
            Ok(chunk) if counter.fetch_add(chunk.len(), Relaxed) < MAX_GATHERED_BYTES => Ok(chunk),
            Ok(_) => Err("its boundary does not come".to_owned()),
            Err(error) => Err(error.to_string()),
        });
        let limits = SizeLimit::new().per_field(MAX_FIELD_BYTES).for_field("file", u64::MAX);
        let parts = Multipart::with_constraints(chunks, boundary, Constraints::new().size_limit(limits));
        Ok(Self { storage, workload, parts, gathered })
    }

    async fn read(&mut self, writer: &mut FileWriter) -> Result<File, ApiError> {
        let retention = self.storage.file_retention().await?;
        let (mut name, mut purpose, mut keep) = (None, String::new(), retention);
        while let Some(field) = patiently(self.parts.next_field()).await? {
            match field.name().unwrap_or_default() {
                "file" if name.is_some() => return Err(ApiError::invalid("file", "a form may have only one `file`")),
                "file" => name = Some(self.copy(field, writer).await?),
                "purpose" => purpose = patiently(field.text()).await?,
                "expires_after[seconds]" => keep = keep_for(&patiently(field.text()).await?)?.min(retention),
                _ => drop(patiently(field.bytes()).await?),
            }
        }
        let name = name.ok_or_else(|| ApiError::invalid("file", "`file` is required"))?;
        if !PURPOSES.contains(&purpose.as_str()) {
            return Err(ApiError::invalid("purpose", format!("`purpose` must be one of: {}", PURPOSES.join(", "))));
        }
        let file = writer.finish(name, purpose, keep).await.map_err(unavailable)?;
        self.storage.check_file_room(self.workload).await?;
        self.storage.ledger.publish_file(&file).await.map_err(unavailable).map(|()| file)
    }

    /// Returns its name.
    async fn copy(&self, mut field: Field<'_>, writer: &mut FileWriter) -> Result<String, ApiError> {
        let name = field.file_name().unwrap_or("file").chars().filter(|letter| !letter.is_control());
        let name = name.take(MAX_NAME_CHARACTERS).collect();
        while let Some(chunk) = patiently(field.chunk()).await? {
            self.gathered.store(0, Relaxed);
            let (before, after) = (writer.bytes(), writer.bytes() + chunk.len() as u64);
            if after > MAX_FILE_BYTES {
                let message = format!("the file is larger than the limit of {} MiB; split it", MAX_FILE_BYTES >> 20);
                return Err(ApiError::new(ErrorKind::BodyTooLarge, message).at("file"));
            } else if after / CHECK_BYTES > before / CHECK_BYTES {
                self.storage.check_file_room(self.workload).await?;
            }
            self.storage.add_to_upload(self.workload, writer, &chunk).await?;
        }
        Ok(name)
    }
}

async fn patiently<T>(step: impl Future<Output = multer::Result<T>>) -> Result<T, ApiError> {
    let silent =
        |_| ApiError::new(ErrorKind::BodyTimeout, format!("nothing of the file arrived for {SILENCE_LIMIT:?}"));
    let unreadable = |error: multer::Error| {
        let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
        ApiError::new(ErrorKind::InvalidValue, format!("the form cannot be read: {cause}"))
    };
    timeout(SILENCE_LIMIT, step).await.map_err(silent)?.map_err(unreadable)
}

fn keep_for(seconds: &str) -> Result<Duration, ApiError> {
    let (least, most) = KEEP_SECONDS.into_inner();
    let seconds = seconds.parse().ok().filter(|seconds| KEEP_SECONDS.contains(seconds)).map(Duration::from_secs);
    seconds.ok_or_else(|| {
        ApiError::invalid("expires_after.seconds", format!("`expires_after.seconds` must be from {least} to {most}"))
    })
}
