//! A model's folder. One line is its `config.json`, and the next is the header of its weights.
#![no_main]

use aloft_fuzz::model;

aloft_fuzz::mutate_json!("safetensors.txt");

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Some((config, header)) = String::from_utf8_lossy(data).split_once('\n') {
        model::read(&model::safetensors(config, header));
    }
});
