//! Holding an answer to a JSON schema or to a tool call.
//!
//! The gateway writes a request's grammar, and checks it against a vocabulary of single bytes. The worker
//! follows it over the model's own, on a pool of threads. A mask depends only on the grammar and the
//! tokens so far, so an answer can be resumed anywhere.

mod constraint;
mod fair_queue;
mod lark;
mod masks;
mod pool;
mod schema;

pub use constraint::{Compiler, Constraint, LazyCompiler};
pub use lark::{Rules, is_needed, write};
pub use masks::{Mask, Masks};
pub use pool::{Lane, Pool};

/// llguidance recurses along `$ref`s and properties. This is enough for the largest schema that is let in.
pub const STACK_BYTES: usize = 256 << 20;
