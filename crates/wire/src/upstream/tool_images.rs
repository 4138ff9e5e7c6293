//! Rewording the images in a chat completion's tool results, for a server that has refused them.

use serde_json::{Value, json};

use super::json::list;
use crate::content;

const MOVED: &str = "The result is in the next message from the user.";

/// `words` is a refusal, in lower case.
pub fn may_be_blamed(words: &str) -> bool {
    ["image", "content", "multimodal", "multi-modal", "vision"].iter().any(|word| words.contains(word))
}

pub fn are_in_results(body: &Value) -> bool {
    list(&body["messages"]).any(is_result_with_images)
}

pub fn have_been_moved(body: &Value) -> bool {
    holders_of_moved(body).next().is_some()
}

/// A turn's results must follow its calls with nothing between them, so the user's message comes after the last.
pub fn move_to_user(body: &mut Value) {
    let Value::Array(messages) = body["messages"].take() else { return };
    let (mut rewritten, mut moved) = (Vec::new(), Vec::new());
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if is_result_with_images(&message) {
            let call = message["tool_call_id"].as_str().unwrap_or_default();
            moved.push(json!({ "type": "text", "text": format!("The result of the call {call}:") }));
            moved.extend(list(&message["content"]).cloned());
            message["content"] = MOVED.into();
        }
        rewritten.push(message);
        if !moved.is_empty() && messages.peek().is_none_or(|next| next["role"] != "tool") {
            rewritten.push(json!({ "role": "user", "content": std::mem::take(&mut moved) }));
        }
    }
    body["messages"] = rewritten.into();
}

/// Puts a note in the place of each, whether or not it has been moved.
pub fn leave_out(body: &mut Value) {
    let results = list(&body["messages"]).enumerate().filter(|(_, message)| is_result_with_images(message));
    let holders: Vec<usize> = results.map(|(index, _)| index).chain(holders_of_moved(body)).collect();
    for index in holders {
        let parts = &mut body["messages"][index]["content"];
        let text = |part: &Value| part["text"].as_str().map_or_else(|| content::left_out("An image"), str::to_owned);
        *parts = list(parts).map(text).collect::<Vec<_>>().join("\n").into();
    }
}

fn has_images(message: &Value) -> bool {
    list(&message["content"]).any(|part| part["type"] == "image_url")
}

fn is_result_with_images(message: &Value) -> bool {
    message["role"] == "tool" && has_images(message)
}

/// The indices of the messages that [`move_to_user`] added, and that still have their images.
fn holders_of_moved(body: &Value) -> impl Iterator<Item = usize> {
    let mut follows_moved = false;
    list(&body["messages"]).enumerate().filter_map(move |(index, message)| {
        if message["role"] == "tool" {
            follows_moved |= message["content"] == MOVED;
            return None;
        }
        (std::mem::take(&mut follows_moved) && has_images(message)).then_some(index)
    })
}
