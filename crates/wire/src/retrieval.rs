//! OpenAI's embeddings, and reranking as Cohere and Jina have it.

use std::borrow::Cow;

use aloft_types::{Answer, ApiError, Cut, Input, PromptChoice, Request, Texts, Usage};
use base64::Engine;
use serde::Serialize;
use serde_json::{Value, json};

use crate::field::Field;
use crate::openai::usage_fields;
use crate::{Envelope, Heading, Render, cl100k, extensions};

/// OpenAI's limit.
const MAX_TEXTS: usize = 2048;
pub const MAX_COUNT: usize = i32::MAX as usize;

pub fn embeddings(envelope: &Envelope, full_length: usize) -> Result<(Request, Box<dyn Render>), ApiError> {
    let body = Field::root(&envelope.body);
    extensions::check(None, envelope.endpoint, body)?;
    let input = body.get("input");
    if cl100k::has_ids(input.value) {
        return Err(input.unsupported(
            "it holds token ids, which are likely from another model's vocabulary; send text, which in LangChain is \
             `check_embedding_ctx_length=False`, or ask by the alias of an OpenAI model, such as `text-embedding-3-small`",
        ));
    }
    let texts = if input.value.is_array() { some_texts(input, text_to_embed)? } else { vec![text_to_embed(input)?] };
    let is_base64 = body.optional("encoding_format", |format| match format.value.as_str() {
        Some(name @ ("float" | "base64")) => Ok(name == "base64"),
        _ => Err(format.expected("\"float\" or \"base64\"")),
    })?;
    let dimensions =
        body.optional("dimensions", |count| count.integer(1..=full_length))?.filter(|&count| count < full_length);
    let dimensions = dimensions.or((body.flag("normalize")? || body.flag("use_activation")?).then_some(full_length));
    Ok((request(envelope, None, texts)?, Box::new(Embeddings { is_base64: is_base64 == Some(true), dimensions })))
}

pub fn rerank(envelope: &Envelope) -> Result<(Request, Box<dyn Render>), ApiError> {
    let body = Field::root(&envelope.body);
    extensions::check(None, envelope.endpoint, body)?;
    let query = body.get("query").string()?;
    if body.value["rank_fields"].as_array().is_some_and(|fields| *fields != ["text"]) {
        return Err(body.get("rank_fields").unsupported("only a document's `text` is read"));
    }
    body.refuse("relevant_spans", "a document gets only a score")?;
    let document = |document: Field<'_>| {
        if document.value.is_object() { document.get("text").string() } else { document.string() }
    };
    let texts = some_texts(body.get("documents"), document)?;
    let ranking = Ranking {
        most: body.optional("top_n", |count| count.integer(1..=MAX_COUNT))?.unwrap_or(MAX_COUNT),
        is_raw: body.flag("raw_scores")?
            || !body.flag_or("use_activation", true)?
            || !body.flag_or("activation", true)?,
        documents: body.flag("return_documents")?.then(|| texts.clone()),
    };
    Ok((request(envelope, Some(query), texts)?, Box::new(ranking)))
}

pub fn text_to_embed(text: Field<'_>) -> Result<String, ApiError> {
    text.string().and_then(|own| if own.is_empty() { Err(text.invalid("is empty")) } else { Ok(own) })
}

pub fn some_texts(
    list: Field<'_>,
    read: impl Fn(Field<'_>) -> Result<String, ApiError>,
) -> Result<Vec<String>, ApiError> {
    match list.list(read)? {
        texts if (1..=MAX_TEXTS).contains(&texts.len()) => Ok(texts),
        texts => Err(list.invalid(format!("must hold from 1 to {MAX_TEXTS} texts, not {}", texts.len()))),
    }
}

fn request(envelope: &Envelope, query: Option<String>, texts: Vec<String>) -> Result<Request, ApiError> {
    let body = Field::root(&envelope.body);
    let named = body.optional("prompt_name", |name| name.string())?.map(PromptChoice::Named);
    let prompt = named.or_else(|| envelope.prompt.clone());
    // To vLLM, -1 is the model's own limit.
    let limit =
        |key| body.optional(key, |count| if *count.value == -1 { Ok(MAX_COUNT) } else { count.integer(4..=MAX_COUNT) });
    let input = limit("truncate_prompt_tokens")?;
    let document = limit("max_tokens_per_doc")?;
    let cut = (body.flag("truncate")? || input.or(document).is_some())
        .then(|| Cut { input: input.unwrap_or(MAX_COUNT), document: document.unwrap_or(MAX_COUNT) });
    Ok(Request { max_tokens: Some(0), ..Request::new(Input::Texts(Texts { query, texts, cut, prompt })) })
}

struct Embeddings {
    is_base64: bool,
    /// With it, a vector is cut to this many numbers, and then normalized.
    dimensions: Option<usize>,
}

#[derive(Serialize)]
struct List<'a> {
    object: &'static str,
    data: Vec<Item<'a>>,
    model: &'a str,
    usage: Value,
}

#[derive(Serialize)]
struct Item<'a> {
    object: &'static str,
    index: usize,
    embedding: Embedding<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Embedding<'a> {
    Floats(Cow<'a, [f32]>),
    Base64(String),
}

impl Render for Embeddings {
    fn whole(&self, heading: &Heading, answer: &Answer) -> String {
        let data = answer.choices.iter().enumerate().map(|(index, choice)| {
            let values = self
                .dimensions
                .map_or(Cow::Borrowed(&*choice.vector), |count| unit_length(&choice.vector[..count]).into());
            let embedding =
                if self.is_base64 { Embedding::Base64(as_base64(&values)) } else { Embedding::Floats(values) };
            Item { object: "embedding", index, embedding }
        });
        let list = List { object: "list", data: data.collect(), model: &heading.model, usage: usage(&answer.usage) };
        serde_json::to_string(&list).expect("every map in a reply has string keys")
    }
}

pub fn as_base64(values: &[f32]) -> String {
    base64::prelude::BASE64_STANDARD.encode(values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())
}

pub fn unit_length(values: &[f32]) -> Vec<f32> {
    let length = values.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    values.iter().map(|value| value / length).collect()
}

struct Ranking {
    most: usize,
    is_raw: bool,
    /// To be sent back.
    documents: Option<Vec<String>>,
}

impl Render for Ranking {
    fn whole(&self, heading: &Heading, answer: &Answer) -> String {
        let mut ranked: Vec<(usize, f64)> =
            answer.choices.iter().map(|choice| choice.vector[0].into()).enumerate().collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let results = ranked.into_iter().take(self.most).map(|(index, raw)| {
            let mut result = json!({ "index": index, "relevance_score": if self.is_raw { raw } else { (1.0 + (-raw).exp()).recip() } });
            if let Some(documents) = &self.documents { result["document"] = json!({ "text": documents[index] }); }
            result
        });
        let reply = json!({
            "id": heading.id, "model": heading.model, "results": results.collect::<Value>(),
            "usage": usage(&answer.usage), "meta": cohere_meta(&answer.usage),
        });
        reply.to_string()
    }
}

/// Where Cohere's clients look for the usage.
pub fn cohere_meta(usage: &Usage) -> Value {
    let tokens = json!({ "input_tokens": usage.prompt_tokens });
    json!({ "billed_units": tokens, "tokens": tokens })
}

fn usage(usage: &Usage) -> Value {
    let mut fields = usage_fields(usage);
    fields.as_object_mut().map(|fields| fields.shift_remove("completion_tokens"));
    fields
}
