//! A GGUF file's tokenizer, loaded and used. The input is its `tokenizer.ggml.*` metadata, as a JSON object.
#![no_main]

use aloft_checkpoint::{Manifest, Outline};
use aloft_fuzz::model;
use aloft_text::{Detokenizer, ModelText, Overrides};
use serde_json::{Map, Value, json};

aloft_fuzz::mutate_json!("tokenizer.txt");

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(metadata) = serde_json::from_slice(data) else { return };
    let (source, hub) = (model::gguf(&header(metadata)), model::hub());
    // As for a managed engine, so that the file needs no weights.
    let Ok(outline) = Outline::of(&source, &hub) else { return };
    let manifest = Manifest::for_engine(&source, &Outline { known_vocabulary: Some(1), ..outline }, &hub).unwrap();
    let Ok(text) = ModelText::new(&manifest.text_origin, &manifest.text, Overrides::default()) else { return };
    text.token_bytes();
    let mut detokenizer = Detokenizer::fresh(text.vocabulary());
    for id in text.encode_prompt("<s> ab aé\n12</s>", 1_000).unwrap_or_default() {
        detokenizer.push(id, None);
    }
    detokenizer.finish();
});

fn header(tokenizer: Map<String, Value>) -> Vec<u8> {
    let sizes = ["embedding_length", "attention.head_count", "block_count", "feed_forward_length", "context_length"];
    let mut metadata = vec![("general.architecture".to_owned(), json!("llama"))];
    metadata.extend(sizes.map(|key| (format!("llama.{key}"), json!(1))));
    metadata.extend(tokenizer.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)));

    let mut bytes = [&b"GGUF\x03\0\0\0"[..], &count(1), &count(metadata.len())].concat();
    for (key, value) in metadata {
        let (kind, value) = encode(&value);
        bytes.extend([&string(&key)[..], &kind.to_le_bytes(), &value].concat());
    }
    // One dimension of one F32, at the start of the data.
    [&bytes[..], &string("token_embd.weight"), &[1, 0, 0, 0], &count(1), &[0; 12]].concat()
}

/// GGUF's type for it, and its bytes. A list keeps the items that have the type of its first.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::String(text) => (8, string(text)),
        Value::Array(items) => {
            let kind = items.first().map_or(0, |first| encode(first).0);
            let items: Vec<_> =
                items.iter().map(encode).filter(|(own, _)| *own == kind).map(|(_, bytes)| bytes).collect();
            (9, [&kind.to_le_bytes()[..], &count(items.len()), &items.concat()].concat())
        }
        Value::Number(number) => match number.as_u64() {
            Some(whole) => (10, whole.to_le_bytes().into()),
            None => (12, number.as_f64().unwrap().to_le_bytes().into()),
        },
        other => (7, vec![u8::from(*other == true)]),
    }
}

fn string(text: &str) -> Vec<u8> {
    [&count(text.len()), text.as_bytes()].concat()
}

fn count(count: usize) -> [u8; 8] {
    (count as u64).to_le_bytes()
}
