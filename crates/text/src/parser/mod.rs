//! Dividing an answer into reasoning, text and tool calls, as it is written.

mod cursor;
mod head;
mod json_scan;
mod literal;
mod output;
mod pairs;
mod states;

pub use states::Parser;
