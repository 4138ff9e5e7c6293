//! Rewording a request that a server refused for something that aloft put in it, or for an image that a tool returned.
//!
//! No one wording suits every server: Ollama reads only `max_tokens`, and OpenAI's reasoning models refuse it.

use aloft_types::{ApiError, ErrorKind};
use serde_json::Value;

use super::json::{list, objects, parse, remove};
use super::outgoing::Outgoing;
use super::tool_images;

const CAP_KEYS: [&str; 2] = ["max_tokens", "max_completion_tokens"];
/// How servers say that a cap is over their limit on an answer's length, in lower case.
const TOO_LARGE: [&str; 7] = ["too large", "greater than", "at most", "less than", "exceed", "range", "maximum"];
/// A smaller number in a refusal is a minimum, a version or the like, and not a limit on an answer's length.
const LEAST_OUTPUT_LIMIT: usize = 256;
/// Every server takes these. Any other field of a message or a call is an echo.
const MESSAGE_KEYS: [&str; 4] = ["role", "content", "tool_calls", "tool_call_id"];
const CALL_KEYS: [&str; 3] = ["id", "type", "function"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Amendment {
    /// The cap goes in `max_completion_tokens`.
    RenameCap,
    /// To the server's limit on an answer's length.
    LowerCap(usize),
    /// The context has less room than the cap, so the context ends the answer first.
    DropCap,
    /// Earlier reasoning and signatures are left out, as for a conversation that began on another server.
    DropEchoes,
    /// Images go from tool results to a user's message after them, which is the only place where OpenAI takes any.
    MoveToolImages,
    /// The server has refused them there too, so its model cannot see.
    DropToolImages,
    /// The server's model has no levels of effort, or not this one.
    DropEffort,
    /// Older vLLM refuses a priority unless it schedules by priority.
    DropPriority,
}

impl Amendment {
    /// Whether it says something of the server, so that later requests are best written that way from the start.
    pub fn is_lasting(self) -> bool {
        matches!(self, Self::RenameCap | Self::DropPriority)
    }
}

impl Outgoing {
    /// What might get this request accepted. Making an amendment removes its cause, so a series of them ends.
    pub fn amendment_for(&self, refusal: &ApiError) -> Option<Amendment> {
        if !matches!(refusal.kind, ErrorKind::InvalidValue | ErrorKind::ContextLengthExceeded) {
            return None;
        }
        let words = format!("{} {}", refusal.param.as_deref().unwrap_or_default(), refusal.message).to_lowercase();
        if words.contains("priority scheduling") && !parse(&self.body)["priority"].is_null() {
            return Some(Amendment::DropPriority);
        }
        let body = parse(&self.body);
        if !self.is_written_by_aloft {
            return image_amendment(&body, &words).filter(|_| refusal.kind == ErrorKind::InvalidValue);
        }
        if let Some(amendment) = cap_amendment(&body, refusal.kind, &words) {
            Some(amendment)
        } else if refusal.kind == ErrorKind::ContextLengthExceeded {
            None
        } else if self.is_effort_optional && body["reasoning_effort"].is_string() && words.contains("effort") {
            Some(Amendment::DropEffort)
        } else if echo_keys(&body).any(|key| words.contains(&key.to_lowercase())) {
            Some(Amendment::DropEchoes)
        } else {
            image_amendment(&body, &words)
        }
    }

    pub fn amend(&mut self, amendment: Amendment) {
        if !self.is_written_by_aloft && amendment == Amendment::RenameCap {
            return;
        }
        self.edit(|body| match amendment {
            Amendment::RenameCap => {
                if let Some(cap) = remove(body, "max_tokens") {
                    body["max_completion_tokens"] = cap;
                }
            }
            Amendment::LowerCap(limit) => {
                if let Some((key, _)) = cap(body) {
                    body[key] = limit.into();
                }
            }
            Amendment::DropCap => CAP_KEYS.into_iter().for_each(|key| _ = remove(body, key)),
            Amendment::DropEchoes => drop_echoes(body),
            Amendment::MoveToolImages => tool_images::move_to_user(body),
            Amendment::DropToolImages => tool_images::leave_out(body),
            Amendment::DropEffort => _ = remove(body, "reasoning_effort"),
            Amendment::DropPriority => _ = remove(body, "priority"),
        });
    }
}

fn image_amendment(body: &Value, words: &str) -> Option<Amendment> {
    if !tool_images::may_be_blamed(words) {
        None
    } else if tool_images::are_in_results(body) {
        Some(Amendment::MoveToolImages)
    } else {
        tool_images::have_been_moved(body).then_some(Amendment::DropToolImages)
    }
}

fn cap(body: &Value) -> Option<(&'static str, usize)> {
    CAP_KEYS.into_iter().find_map(|key| Some((key, body[key].as_u64()? as usize)))
}

fn cap_amendment(body: &Value, kind: ErrorKind, words: &str) -> Option<Amendment> {
    let (key, cap) = cap(body)?;
    let numbers =
        || words.split(|letter: char| !letter.is_ascii_digit()).filter_map(|digits| digits.parse::<usize>().ok());
    let names_cap = CAP_KEYS.iter().any(|key| words.contains(key));
    if kind == ErrorKind::ContextLengthExceeded {
        return (names_cap || numbers().any(|number| number == cap)).then_some(Amendment::DropCap);
    }
    if !names_cap {
        return None;
    }
    if TOO_LARGE.iter().any(|phrase| words.contains(phrase)) {
        return numbers().filter(|number| (LEAST_OUTPUT_LIMIT..cap).contains(number)).max().map(Amendment::LowerCap);
    }
    let is_unsupported =
        ["max_completion_tokens", "unsupported", "not supported"].iter().any(|phrase| words.contains(phrase));
    (key == "max_tokens" && is_unsupported).then_some(Amendment::RenameCap)
}

fn echo_keys(body: &Value) -> impl Iterator<Item = &str> {
    list(&body["messages"]).flat_map(|message| {
        let of_calls = list(&message["tool_calls"]).flat_map(|call| other_keys(call, &CALL_KEYS));
        let of_parts = list(&message["content"]).filter(|part| is_thinking(part)).map(|_| "thinking");
        other_keys(message, &MESSAGE_KEYS).chain(of_calls).chain(of_parts)
    })
}

fn other_keys<'a>(object: &'a Value, known: &'a [&str]) -> impl Iterator<Item = &'a str> {
    object.as_object().into_iter().flatten().map(|(key, _)| key.as_str()).filter(|key| !known.contains(key))
}

fn is_thinking(part: &Value) -> bool {
    part["type"] == "thinking"
}

fn drop_echoes(body: &mut Value) {
    for message in objects(body.get_mut("messages")) {
        message.retain(|key, _| MESSAGE_KEYS.contains(&key.as_str()));
        for call in objects(message.get_mut("tool_calls")) {
            call.retain(|key, _| CALL_KEYS.contains(&key.as_str()));
        }
        if let Some(content) = message.get_mut("content").filter(|content| list(content).any(is_thinking)) {
            *content = list(content).filter_map(|part| part["text"].as_str()).collect::<String>().into();
        }
    }
}
