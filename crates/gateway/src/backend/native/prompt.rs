//! Turning a request's input into tokens, and the checks that need the model.

use std::sync::Arc;

use aloft_grammar::Rules;
use aloft_text::{ChatPrompt, OutputFormat};
use aloft_types::model::SECOND_SEGMENT;
use aloft_types::{ApiError, Cut, ErrorKind, Format, Input, Prompt, Request, Texts, TokenId, Tools};
use tokio::sync::Semaphore;

use super::model::NativeModel;

/// Tokenizing takes some hundred times its input's size in memory, so a workload's long inputs
/// take turns.
const LONG_INPUT_BYTES: usize = 32 << 10;
/// Logprobs in one answer, alternatives included.
const MAX_LOGPROBS: usize = 4_000_000;
const MAX_QUERY_BYTES_PER_TOKEN: usize = 32;

/// A prompt that fits the model, and the room that its answers have.
pub struct Fitted {
    pub tokens: Arc<[TokenId]>,
    pub max_tokens: usize,
}

/// A request, as its model is to get it.
pub struct Tokenized {
    pub prompts: Vec<Fitted>,
    pub output_format: OutputFormat,
    pub grammar: Option<Arc<str>>,
}

pub async fn tokenize(
    model: &Arc<NativeModel>,
    request: &Arc<Request>,
    turns: &Arc<Semaphore>,
) -> Result<Tokenized, ApiError> {
    off_thread(model, request, turns, |model, request| {
        let (prompts, output_format) = fit_all(model, request)?;
        Ok(Tokenized { prompts, output_format, grammar: grammar(model, request, output_format)? })
    })
    .await
}

/// The tokens of a chat's prompt, whether or not they fit.
pub async fn count(
    model: &Arc<NativeModel>,
    request: &Arc<Request>,
    turns: &Arc<Semaphore>,
) -> Result<usize, ApiError> {
    off_thread(model, request, turns, |model, request| {
        let prompt = request.conversation().map(|chat| model.text().encode_chat(chat, &request.format, usize::MAX));
        Ok(prompt.transpose()?.map_or(0, |prompt| prompt.tokens.len()))
    })
    .await
}

async fn off_thread<T: Send + 'static>(
    model: &Arc<NativeModel>,
    request: &Arc<Request>,
    turns: &Arc<Semaphore>,
    work: fn(&NativeModel, &Request) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    let schema_bytes = if let Format::Schema(schema) = &request.format { schema.to_string().len() } else { 0 };
    let long = text_bytes(&request.input) + schema_bytes > LONG_INPUT_BYTES;
    let turn = if long { Arc::clone(turns).acquire_owned().await.ok() } else { None };
    let (model, request) = (Arc::clone(model), Arc::clone(request));
    let work = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work(&model, &request)
    });
    work.await.map_err(|_| ApiError::new(ErrorKind::Internal, "the tokenizer failed on this input"))?
}

fn text_bytes(input: &Input) -> usize {
    match input {
        Input::Chat(chat) => {
            let calls = chat.messages.iter().flat_map(|message| &message.tool_calls).map(|call| call.arguments.len());
            let tools = chat.tools.offered.iter().map(|tool| tool.definition().to_string().len());
            chat.messages.iter().map(|message| message.content.len()).chain(calls).chain(tools).sum::<usize>()
                + chat.prefill.len()
        }
        Input::Prompts(prompts) => prompts.iter().filter_map(Prompt::text).map(str::len).sum(),
        Input::Texts(Texts { query, texts, .. }) => {
            texts.iter().map(|text| text.len() + query.as_ref().map_or(0, String::len)).sum()
        }
    }
}

fn grammar(
    model: &NativeModel,
    request: &Request,
    OutputFormat { reasoning_state, tool_format }: OutputFormat,
) -> Result<Option<Arc<str>>, ApiError> {
    let (chat, no_tools) = (request.conversation(), Tools::default());
    let (tools, format) = (chat.map_or(&no_tools, |chat| &chat.tools), &request.format);
    let leading_space = chat.is_some() && model.text().vocabulary().has_leading_space();
    let Some(grammar) = aloft_grammar::write(&Rules { format, tools, tool_format, reasoning_state, leading_space })?
    else {
        return Ok(None);
    };
    let (param, obstacle) = if request.ignore_eos {
        ("ignore_eos", "`ignore_eos` would run on past its end")
    } else if chat.is_some_and(|chat| !chat.prefill.is_empty()) {
        ("messages", "the last message begins the answer already")
    } else if model.text().token_bytes().is_none() {
        ("model", "this model has no end token")
    } else {
        return Ok(Some(grammar));
    };
    Err(ApiError::new(ErrorKind::Unsupported, format!("a format or a tool call cannot be enforced, since {obstacle}"))
        .at(param))
}

fn fit_all(model: &NativeModel, request: &Request) -> Result<(Vec<Fitted>, OutputFormat), ApiError> {
    let mut output_format = OutputFormat::default();
    check_ids(model, request.sampling.logit_bias.keys().copied()).map_err(|error| error.at("logit_bias"))?;
    let fit = |tokens: Result<Vec<TokenId>, ApiError>| fit_one(model, tokens?, request);
    let numbered = |index, error: ApiError| match request.sequences() / request.choices {
        1 => error,
        _ => ApiError { message: format!("`{}[{index}]`: {error}", request.input.param()), ..error },
    };
    let prompts: Result<Vec<Fitted>, ApiError> = match &request.input {
        Input::Chat(conversation) => {
            let prompt = model.text().encode_chat(conversation, &request.format, model.context());
            let tokens = prompt.map(|ChatPrompt { tokens, output_format: own }| {
                output_format = own;
                tokens
            });
            fit(tokens).map(|prompt| vec![prompt])
        }
        Input::Prompts(prompts) => {
            let encode = |prompt: &Prompt| match prompt {
                Prompt::Text(text) => model.text().encode_prompt(text, model.context()),
                Prompt::Tokens(tokens) => Ok(tokens.clone()),
            };
            prompts
                .iter()
                .enumerate()
                .map(|(index, prompt)| fit(encode(prompt)).map_err(|error| numbered(index, error)))
                .collect()
        }
        Input::Texts(texts) => (0..texts.texts.len())
            .map(|index| fit_text(model, texts, index).map_err(|error| numbered(index, error)))
            .collect(),
    };
    let prompts =
        prompts.map_err(|error| if error.param.is_some() { error } else { error.at(request.input.param()) })?;

    let positions: usize =
        prompts.iter().map(|prompt| prompt.max_tokens + if request.echo { prompt.tokens.len() } else { 0 }).sum();
    let logprobs = request.logprobs.map_or(0, |alternatives| positions * request.choices * (alternatives + 1));
    if logprobs > MAX_LOGPROBS {
        let message = format!(
            "the answer could hold {logprobs} logprobs, and the limit is {MAX_LOGPROBS}; lower `max_tokens` or `n`"
        );
        return Err(ApiError::invalid("logprobs", message));
    }
    Ok((prompts, output_format))
}

fn fit_one(model: &NativeModel, tokens: Vec<TokenId>, request: &Request) -> Result<Fitted, ApiError> {
    if tokens.is_empty() {
        return Err(ApiError::new(
            ErrorKind::InvalidValue,
            "the prompt is empty, and the model needs a token to start from",
        ));
    }
    check_ids(model, tokens.iter().copied())?;
    let (context, length) = (model.context(), tokens.len());
    let cap = request.max_tokens.filter(|&cap| !request.cap_yields || length + cap <= context);
    let max_tokens = cap.unwrap_or(context.saturating_sub(length).max(1));
    if length + max_tokens > context {
        let answer =
            cap.map_or("leaves no room for an answer".into(), |cap| format!("`max_tokens` asks for {cap} more"));
        let message = format!(
            "this model's maximum context length is {context} tokens, but the prompt has {length} and {answer}"
        );
        return Err(ApiError::new(ErrorKind::ContextLengthExceeded, message));
    }
    Ok(Fitted { tokens: tokens.into(), max_tokens })
}

fn fit_text(model: &NativeModel, Texts { query, texts, cut }: &Texts, index: usize) -> Result<Fitted, ApiError> {
    let (context, query) = (model.context(), query.as_deref());
    // The query is tokenized with every document, so one that could never fit must not be.
    if query.is_some_and(|query| query.len() > context * MAX_QUERY_BYTES_PER_TOKEN) {
        let message = format!("this model's maximum context length is {context} tokens, and the query is far longer");
        return Err(ApiError::new(ErrorKind::ContextLengthExceeded, message));
    }
    let cut = cut.map_or(Cut::NOWHERE, |cut| Cut { input: cut.input.min(context), ..cut });
    let tokens = model.text().encode_texts(query, &texts[index], cut)?;
    if !(1..=context).contains(&tokens.len()) {
        let message = format!(
            "this model's maximum context length is {context} tokens, but the input has {}; split it, or send `truncate: true`",
            tokens.len()
        );
        return Err(ApiError::new(ErrorKind::ContextLengthExceeded, message));
    }
    check_ids(model, tokens.iter().map(|token| token & !SECOND_SEGMENT))?;
    Ok(Fitted { tokens: tokens.into(), max_tokens: 0 })
}

fn check_ids(model: &NativeModel, mut ids: impl Iterator<Item = TokenId>) -> Result<(), ApiError> {
    let Some(id) = ids.find(|&id| id as usize >= model.vocabulary) else { return Ok(()) };
    Err(ApiError::new(
        ErrorKind::InvalidValue,
        format!("token id {id} is past this model's vocabulary of {}", model.vocabulary),
    ))
}
