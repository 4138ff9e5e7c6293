//! OpenAI's Responses.

mod custom_input;
mod history;
mod output;
mod reply;
mod request;
mod toolset;

pub use history::Stored;
pub use reply::usage_fields;
pub(crate) use request::translate;

pub(crate) const ID_PREFIX: &str = "resp_";
