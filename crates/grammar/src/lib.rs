//! Holding an answer to a JSON schema, a pattern or a tool call.
//!
//! The gateway writes a request's grammar, and checks it against a vocabulary of single bytes. The worker
//! follows it over the model's own, on a pool of threads. A mask depends only on the grammar and the
//! tokens so far, so an answer can be resumed anywhere.

mod constraint;
mod definitions;
mod fair_queue;
mod gbnf;
mod lark;
mod masks;
mod pattern;
mod pool;
mod schema;
mod stack;
mod unenforced;

pub use constraint::{Compiler, Constraint, Forced, LazyCompiler};
pub use lark::{Rules, is_needed, write};
pub use masks::{Guesser, Mask, Masks};
pub use pool::{Lane, Pool};
pub use schema::for_engine;
pub use stack::STACK_BYTES;
pub use unenforced::{Subject, Unenforced};
