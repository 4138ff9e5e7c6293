mod fake_hub;
mod files;
mod hub;
mod memory;
