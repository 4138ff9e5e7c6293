//! The API's formats. Each turns a body into the one [`aloft_types::Request`], and the one event
//! stream into a reply.

mod field;
pub mod openai;
