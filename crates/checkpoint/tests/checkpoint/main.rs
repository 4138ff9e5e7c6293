mod fake_hub;
mod files;
mod gguf;
mod hub;
mod memory;
mod model_cache;
mod surprises;
