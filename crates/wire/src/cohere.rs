//! Cohere's errors, and its `embed`, which is asked of a backend as OpenAI's embeddings.

use aloft_types::{Answer, ApiError, PromptChoice};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};

use crate::field::Field;
use crate::retrieval::{self, MAX_COUNT};
use crate::{Heading, Render, openai};

/// OpenAI's error, with its message also where Cohere's clients look.
pub fn error(error: &ApiError) -> Value {
    let mut body = openai::error(error);
    body["message"] = error.message.as_str().into();
    body
}

/// The body of a request for OpenAI's embeddings.
pub(crate) fn as_embeddings(body: Field<'_>) -> Result<Value, ApiError> {
    body.refuse("images", "only text can be embedded")?;
    let mut plain = json!({ "input": texts(body)? });
    for (own, key) in [("output_dimension", "dimensions"), ("max_tokens", "truncate_prompt_tokens")] {
        if let Some(count) = body.optional(own, |count| count.integer(1..=MAX_COUNT))? {
            plain[key] = count.into();
        }
    }
    Ok(plain)
}

pub(crate) fn prompt(body: Field<'_>) -> Option<PromptChoice> {
    match body.value["input_type"].as_str()? {
        "search_query" => Some(PromptChoice::Query),
        "search_document" => Some(PromptChoice::Document),
        _ => None,
    }
}

pub(crate) fn truncates(body: Field<'_>) -> Result<bool, ApiError> {
    match body.optional("truncate", |side| side.one_of(&["NONE", "START", "END"]))? {
        Some("START") => Err(body.get("truncate").unsupported("only the end of an input can be cut")),
        side => Ok(side != Some("NONE")),
    }
}

fn texts(body: Field<'_>) -> Result<Vec<String>, ApiError> {
    if body.value["inputs"].is_null() {
        retrieval::some_texts(body.get("texts"), retrieval::text_to_embed)
    } else {
        retrieval::some_texts(body.get("inputs"), |input| input.get("content").text())
    }
}

pub(crate) struct Embed {
    embeddings: Box<dyn Render>,
    texts: Vec<String>,
    /// `None` for the first version's plain list of floats.
    types: Option<Vec<&'static str>>,
}

#[derive(Deserialize)]
struct OpenAiList {
    data: Vec<OpenAiItem>,
    usage: Value,
}

#[derive(Deserialize)]
struct OpenAiItem {
    #[serde(default)]
    index: usize,
    embedding: Vec<f32>,
}

#[derive(Serialize)]
struct Reply<'a> {
    id: &'a str,
    response_type: &'static str,
    embeddings: Embeddings<'a>,
    texts: &'a [String],
    meta: Value,
    model: &'a str,
    usage: &'a Value,
}

struct Embeddings<'a> {
    items: &'a [OpenAiItem],
    types: Option<&'a [&'static str]>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector<'a> {
    Floats(&'a [f32]),
    Base64(String),
    Bytes(Vec<i16>),
}

impl Embed {
    pub fn new(body: Field<'_>, is_v1: bool, embeddings: Box<dyn Render>) -> Result<Self, ApiError> {
        let kind = |kind: Field<'_>| match kind.value.as_str() {
            Some("int8" | "uint8") => Err(kind.unsupported("it needs ranges that are calibrated for the model")),
            _ => kind.one_of(&["float", "base64", "binary", "ubinary"]),
        };
        let mut types = body.optional("embedding_types", |types| types.list(kind))?.unwrap_or_default();
        types.sort_unstable();
        types.dedup();
        let types = if types.is_empty() { (!is_v1).then(|| vec!["float"]) } else { Some(types) };
        Ok(Self { embeddings, texts: texts(body)?, types })
    }
}

impl Render for Embed {
    fn whole(&self, heading: &Heading, answer: &Answer) -> String {
        let plain = self.embeddings.whole(heading, answer);
        // An upstream's reply that holds no vectors is passed on, for the client to see.
        let Ok(mut list) = serde_json::from_str::<OpenAiList>(&plain) else { return plain };
        list.data.sort_by_key(|item| item.index);
        let reply = Reply {
            id: &heading.id,
            response_type: if self.types.is_some() { "embeddings_by_type" } else { "embeddings_floats" },
            embeddings: Embeddings { items: &list.data, types: self.types.as_deref() },
            texts: &self.texts,
            meta: retrieval::cohere_meta(&answer.usage),
            model: &heading.model,
            usage: &list.usage,
        };
        serde_json::to_string(&reply).expect("every map in a reply has string keys")
    }
}

impl Serialize for Embeddings<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let vectors = |kind| self.items.iter().map(|item| encode(&item.embedding, kind)).collect::<Vec<_>>();
        match self.types {
            None => vectors("float").serialize(serializer),
            Some(types) => serializer.collect_map(types.iter().map(|&kind| (kind, vectors(kind)))),
        }
    }
}

fn encode<'a>(values: &'a [f32], kind: &str) -> Vector<'a> {
    // A bit is set where its value is positive, and the first value has the highest bit.
    let pack =
        |eight: &[f32]| (0..).zip(eight).map(|(place, &value)| i16::from(value > 0.0) << (7 - place)).sum::<i16>();
    match kind {
        "base64" => Vector::Base64(retrieval::as_base64(values)),
        "ubinary" => Vector::Bytes(values.chunks(8).map(pack).collect()),
        "binary" => Vector::Bytes(values.chunks(8).map(|eight| pack(eight) - 128).collect()),
        _ => Vector::Floats(values),
    }
}
