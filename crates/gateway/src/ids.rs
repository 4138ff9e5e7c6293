use hyper::header::HeaderName;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// Unique, and in order of time.
pub fn new_id() -> String {
    uuid::Uuid::now_v7().simple().to_string()
}

pub fn new_file_id() -> String {
    format!("file-{}", new_id())
}
