//! OpenAI's Responses.

mod history;
mod reply;
mod request;

pub use history::Stored;
pub use reply::usage_fields;
pub(crate) use request::translate;

pub(crate) const ID_PREFIX: &str = "resp_";
