//! The real gateway and the real worker over loopback HTTP, with a scripted model.

mod batching;
mod cache;
mod harness;
mod text;
mod wire;
