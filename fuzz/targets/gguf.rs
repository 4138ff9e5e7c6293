//! A GGUF file's header: its metadata as a config, and its tensors.
#![no_main]

use aloft_fuzz::model;

libfuzzer_sys::fuzz_target!(|header: &[u8]| model::read(&model::gguf(header)));
