//! What the fuzz targets share.

pub mod model;
pub mod mutate;

use serde::de::IgnoredAny;

#[track_caller]
pub fn assert_json(text: &str) {
    assert!(serde_json::from_str::<IgnoredAny>(text).is_ok(), "this is not JSON: {text}");
}
