//! Request bodies that have a `Content-Encoding`.

use std::io::Read;

use aloft_types::{ApiError, ErrorKind};
use axum::http::{HeaderMap, header};
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};

/// A body grows by at most this much between two checks of its size.
const STEP_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy)]
pub enum Compression {
    Gzip,
    Deflate,
}

impl Compression {
    pub fn of(headers: &HeaderMap) -> Result<Option<Self>, ApiError> {
        let Some(name) = headers.get(header::CONTENT_ENCODING) else { return Ok(None) };
        match &*name.as_bytes().to_ascii_lowercase() {
            b"" | b"identity" => Ok(None),
            b"gzip" | b"x-gzip" => Ok(Some(Self::Gzip)),
            b"deflate" => Ok(Some(Self::Deflate)),
            _ => Err(unsupported("the Content-Encoding header must be `gzip`, `deflate` or `identity`")),
        }
    }

    /// For a route that takes no compressed body.
    pub fn refuse(headers: &HeaderMap) -> Result<(), ApiError> {
        match Self::of(headers) {
            Ok(None) => Ok(()),
            _ => Err(unsupported("this route takes no Content-Encoding; send the body uncompressed")),
        }
    }

    /// `admit` is told how large the body has grown, after each step.
    pub fn inflate(
        self,
        compressed: &[u8],
        mut admit: impl FnMut(usize) -> Result<(), ApiError>,
    ) -> Result<Vec<u8>, ApiError> {
        let mut decoder: Box<dyn Read> = match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(compressed)),
            Self::Deflate => Box::new(ZlibDecoder::new(compressed)),
        };
        let corrupt = |error| {
            let message = format!("the body is not compressed as its Content-Encoding header says: {error}");
            ApiError::new(ErrorKind::InvalidJson, message)
        };
        let mut bytes = Vec::new();
        while decoder.by_ref().take(STEP_BYTES).read_to_end(&mut bytes).map_err(corrupt)? > 0 {
            admit(bytes.len())?;
        }
        Ok(bytes)
    }
}

fn unsupported(message: &str) -> ApiError {
    ApiError::new(ErrorKind::Unsupported, message).at("content-encoding")
}
