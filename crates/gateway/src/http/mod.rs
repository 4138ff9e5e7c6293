//! The HTTP surface.

mod admin;
mod app;
mod batches;
mod body;
mod compression;
mod connections;
mod failure;
mod files;
mod inference;
mod layers;
mod paths;
mod query;
mod reports;
mod responses;
mod routes;
mod server;
mod standby;
mod status;
mod tls;
mod tokenizer;
mod ui;
mod unknown;
mod upload;
mod workers;

pub use app::Parts;
pub use server::Server;
