//! An upstream's embeddings or ranking, in the form that the client asked for, whichever settings the upstream ignored.

use std::borrow::Cow;

use aloft_types::Answer;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::IgnoredAny;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::json::list;
use super::raw::RawObject;
use super::reply::combined_usage;
use crate::retrieval::{as_base64, cohere_meta, unit_length};
use crate::{Endpoint, Envelope, Heading, Render};

pub enum Reply {
    Embeddings {
        /// `None` for an encoding that aloft does not know, which is left as it came.
        is_base64: Option<bool>,
        dimensions: Option<usize>,
    },
    Ranking {
        top_n: Option<usize>,
        /// Empty unless they are to be sent back.
        documents: Vec<Value>,
    },
}

impl Reply {
    pub fn new(Envelope { endpoint, body, .. }: &Envelope) -> Self {
        let count = |key: &str| body[key].as_u64().filter(|&count| count > 0).map(|count| count as usize);
        if *endpoint == Endpoint::Rerank {
            let documents = list(&body["documents"]).filter(|_| body["return_documents"] == true).cloned().collect();
            return Self::Ranking { top_n: count("top_n"), documents };
        }
        // With these, vLLM's bytes are not little-endian 32-bit floats.
        let has_own_layout = !(body["embed_dtype"].is_null() && body["endianness"].is_null());
        let is_base64 = match body["encoding_format"].as_str() {
            None | Some("float") => Some(false),
            Some("base64") if !has_own_layout => Some(true),
            Some(_) => None,
        };
        Self::Embeddings { is_base64, dimensions: count("dimensions") }
    }
}

impl Render for Reply {
    fn whole(&self, heading: &Heading, answer: &Answer) -> String {
        let mut reply = RawObject::parse(answer.passthrough.first().map_or("", |part| part));
        match self {
            Self::Embeddings { is_base64: None, .. } => {}
            &Self::Embeddings { is_base64: Some(is_base64), dimensions } => {
                let items: Vec<&RawValue> = reply.get("data").unwrap_or_default();
                let items: Vec<_> = items.into_iter().map(|item| conformed(item, is_base64, dimensions)).collect();
                reply.set("data", items);
            }
            Self::Ranking { top_n, documents } => {
                if let Some(mut results) = reply.get("results") {
                    rank(&mut results, *top_n, documents);
                    reply.set("results", results);
                }
                if reply.get::<Value>("meta").is_none_or(|meta| meta.is_null()) {
                    reply.set("meta", cohere_meta(&answer.usage));
                }
            }
        }
        reply.set("model", &heading.model);
        reply.set("usage", combined_usage(&answer.usage, &reply.get("usage").unwrap_or_default()));
        reply.text()
    }
}

/// A reply with any embeddings left out. Parsed all at once, they would take seven times their size.
pub fn without_vectors(endpoint: Endpoint, json: &str) -> Cow<'_, str> {
    if endpoint != Endpoint::Embeddings {
        return json.into();
    }
    let mut reply = RawObject::parse(json);
    if reply.get::<Vec<IgnoredAny>>("data").is_none() {
        return json.into();
    }
    reply.set("data", json!([]));
    reply.text().into()
}

fn conformed(item: &RawValue, is_base64: bool, dimensions: Option<usize>) -> Box<RawValue> {
    let Ok(mut parsed) = serde_json::from_str::<Value>(item.get()) else { return item.to_owned() };
    if let Some(embedding) = parsed.get_mut("embedding") {
        conform(embedding, is_base64, dimensions);
    }
    to_raw_value(&parsed).expect("a value's keys are strings")
}

fn conform(embedding: &mut Value, is_base64: bool, dimensions: Option<usize>) {
    let is_encoded_rightly = embedding.is_string() == is_base64;
    if is_encoded_rightly && dimensions.is_none() {
        return;
    }
    let Some(mut values) = floats(embedding) else { return };
    match dimensions.filter(|&count| count < values.len()) {
        Some(count) => values = unit_length(&values[..count]),
        None if is_encoded_rightly => return,
        None => {}
    }
    *embedding = if is_base64 { as_base64(&values).into() } else { values.into() };
}

fn floats(embedding: &Value) -> Option<Vec<f32>> {
    match embedding {
        Value::Array(numbers) => numbers.iter().map(|number| Some(number.as_f64()? as f32)).collect(),
        Value::String(encoded) => {
            let bytes = BASE64_STANDARD.decode(encoded).ok()?;
            let (words, rest) = bytes.as_chunks();
            rest.is_empty().then(|| words.iter().map(|&word| f32::from_le_bytes(word)).collect())
        }
        _ => None,
    }
}

fn rank(results: &mut Vec<Value>, top_n: Option<usize>, documents: &[Value]) {
    let score = |result: &Value| result["relevance_score"].as_f64().unwrap_or(f64::NEG_INFINITY);
    results.sort_by(|a, b| score(b).total_cmp(&score(a)));
    results.truncate(top_n.unwrap_or(usize::MAX));
    for result in results.iter_mut().filter(|result| result["document"].is_null()) {
        if let Some(document) = result["index"].as_u64().and_then(|index| documents.get(index as usize)) {
            result["document"] = if document.is_string() { json!({ "text": document }) } else { document.clone() };
        }
    }
}
