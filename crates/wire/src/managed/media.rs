//! Only inline images reach an engine. Given a URL, it would fetch whatever a client named from inside the fleet.

use aloft_types::{ApiError, ErrorKind};
use serde_json::Value;

/// The fields of a request that can hold content parts.
const INPUTS: [&str; 5] = ["messages", "input", "prompt", "query", "documents"];
/// Beside the keys that end in `_url`, these are media that aloft cannot count, or that an engine would fetch or unpickle.
const OTHER_MEDIA: [&str; 8] =
    ["image", "images", "video", "audio", "input_audio", "image_embeds", "audio_embeds", "prompt_embeds"];
/// These hold a client's own JSON, which no engine reads as content.
const OPAQUE: [&str; 2] = ["tool_calls", "function_call"];

/// Returns how many images the request has.
pub fn check(body: &mut Value) -> Result<usize, ApiError> {
    let mut images = 0;
    for key in INPUTS {
        if let Some(input) = body.get_mut(key) {
            images += visit(input).map_err(|problem| ApiError::new(ErrorKind::Unsupported, problem).at(key))?;
        }
    }
    Ok(images)
}

/// The parser's own limit on nesting bounds the recursion.
fn visit(value: &mut Value) -> Result<usize, String> {
    let fields = match value {
        Value::Array(items) => return items.iter_mut().map(visit).sum(),
        Value::Object(fields) => fields,
        _ => return Ok(0),
    };
    // An engine's cache would take this, or a `content_hash`, for the image itself, whoever sent that.
    fields.shift_remove("uuid");
    let mut images = 0;
    for (key, inner) in fields.iter_mut().filter(|(key, inner)| !inner.is_null() && !OPAQUE.contains(&key.as_str())) {
        if key == "image_url" {
            let url = inner.as_str().or(inner["url"].as_str()).unwrap_or_default();
            if !url.starts_with("data:image/") {
                return Err(
                    "an image must come inline, as a `data:image/…;base64,` URL, since aloft fetches nothing".into()
                );
            }
            inner.as_object_mut().map(|image| image.shift_remove("content_hash"));
            images += 1;
        } else if key.ends_with("_url") || OTHER_MEDIA.contains(&key.as_str()) {
            return Err(format!("`{key}` is not supported; send text, and images as `image_url` parts"));
        } else {
            images += visit(inner)?;
        }
    }
    Ok(images)
}
