//! Talking to another OpenAI-compatible server. Fields that aloft does not know pass both ways.

mod amendment;
mod as_chat;
mod calls;
mod echo;
mod ending;
mod fold;
mod json;
mod outgoing;
mod raw;
mod refusal;
mod reply;
mod retrieval;
mod stream;
pub(crate) mod tool_images;
mod translated;
mod usage;

pub use amendment::Amendment;
pub use ending::{is_cacheable, whole};
pub use json::text;
pub use outgoing::Outgoing;
pub(crate) use outgoing::PROMPT_KEYS;
pub use refusal::{is_unknown_model, refusal, refusal_within};
pub use retrieval::without_vectors;
pub use stream::Stream;
pub use usage::UsageCounter;
