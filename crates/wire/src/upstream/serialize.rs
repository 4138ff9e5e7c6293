//! JSON as text.

use serde_json::Value;

/// `to_string` would go through a formatter, a piece at a time.
pub fn text(json: &Value) -> String {
    serde_json::to_string(json).expect("a value's keys are strings")
}
