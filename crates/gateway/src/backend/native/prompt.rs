//! Turning a request's input into tokens, and the checks that need the model.

use std::sync::Arc;

use aloft_grammar::{Rules, Unenforced};
use aloft_text::ChatPrompt;
use aloft_types::model::SECOND_SEGMENT;
use aloft_types::{ApiError, ErrorKind, Format, Input, OutputFormat, Prompt, Request, Texts, TokenId, Tools};

use super::model::NativeModel;
use crate::resources::{Cpu, HangUp};

/// It takes a few milliseconds to tokenize.
pub const LONG_INPUT_BYTES: usize = 8 << 10;
/// What a template adds.
const BYTES_PER_MESSAGE: usize = 32;
/// Logprobs in one answer, alternatives included.
const MAX_LOGPROBS: usize = 4_000_000;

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
    pub unenforced: Unenforced,
}

pub async fn tokenize(model: &Arc<NativeModel>, request: &Arc<Request>, cpu: Cpu<'_>) -> Result<Tokenized, ApiError> {
    let (model, request) = (Arc::clone(model), Arc::clone(request));
    let job = cpu.run(is_long(&request), move |hang_up| {
        let (prompts, output_format) = fit_all(&model, &request, hang_up)?;
        let mut unenforced = Unenforced::default();
        let grammar = grammar(&model, &request, output_format, &mut unenforced)?;
        Ok(Tokenized { prompts, output_format, grammar, unenforced })
    });
    job.await
}

/// The tokens of a chat's prompt, whether or not they fit.
pub async fn count(model: &Arc<NativeModel>, request: &Arc<Request>, cpu: Cpu<'_>) -> Result<usize, ApiError> {
    let (model, request) = (Arc::clone(model), Arc::clone(request));
    let job = cpu.run(is_long(&request), move |hang_up| match request.conversation() {
        Some(chat) => model.text().count_chat(chat, &request.format, model.context(), || hang_up.check().is_ok()),
        None => Ok(0),
    });
    job.await
}

/// Tools, formats and a template's arguments are not measured, since that would be a long job itself.
pub fn is_long(request: &Request) -> bool {
    let bytes: usize = match &request.input {
        Input::Chat(chat) if !chat.tools.offered.is_empty() || !chat.template_arguments.is_empty() => return true,
        _ if !matches!(request.format, Format::Text | Format::Object) => return true,
        Input::Chat(chat) => {
            let calls = chat.messages.iter().flat_map(|message| &message.tool_calls).map(|call| call.arguments.len());
            let texts = chat.messages.iter().map(|message| message.content.len() + BYTES_PER_MESSAGE);
            texts.chain(calls).sum::<usize>() + chat.prefill.len()
        }
        Input::Prompts(prompts) => {
            let suffix = request.suffix.as_ref().map_or(0, String::len);
            prompts.iter().filter_map(Prompt::text).map(|text| text.len() + suffix).sum()
        }
        Input::Texts(Texts { query, texts, .. }) => {
            texts.iter().map(|text| text.len() + query.as_ref().map_or(0, String::len)).sum()
        }
    };
    bytes > LONG_INPUT_BYTES
}

fn grammar(
    model: &NativeModel,
    request: &Request,
    output_format: OutputFormat,
    unenforced: &mut Unenforced,
) -> Result<Option<Arc<str>>, ApiError> {
    let (chat, no_tools) = (request.conversation(), Tools::default());
    let (tools, format) = (chat.map_or(&no_tools, |chat| &chat.tools), &request.format);
    let leading_space = chat.is_some() && model.text().vocabulary().has_leading_space();
    let Some(grammar) = aloft_grammar::write(&Rules { format, tools, output_format, leading_space }, unenforced)?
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

fn fit_all(model: &NativeModel, request: &Request, hang_up: &HangUp) -> Result<(Vec<Fitted>, OutputFormat), ApiError> {
    let mut output_format = OutputFormat::default();
    check_ids(model, request.sampling.logit_bias.keys().copied()).map_err(|error| error.at("logit_bias"))?;
    check_ids(model, request.stop_tokens.iter().copied()).map_err(|error| error.at("stop_token_ids"))?;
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
            let encode = |prompt: &Prompt| hang_up.check().and_then(|()| encode_prompt(model, prompt, request));
            prompts
                .iter()
                .enumerate()
                .map(|(index, prompt)| fit(encode(prompt)).map_err(|error| numbered(index, error)))
                .collect()
        }
        Input::Texts(Texts { query, texts, cut, prompt }) => {
            let input = model.text().encoder_input(query.as_deref(), prompt.as_ref(), *cut, model.context());
            let input = input.map_err(|error| if error.param.is_some() { error } else { error.at("query") })?;
            let fit = |text: &str| hang_up.check().and_then(|()| fit_text(model, input.encode(text)?));
            texts.iter().enumerate().map(|(index, text)| fit(text).map_err(|error| numbered(index, error))).collect()
        }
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

fn encode_prompt(model: &NativeModel, prompt: &Prompt, request: &Request) -> Result<Vec<TokenId>, ApiError> {
    let encode = |text: &str| match request.adds_special_tokens {
        true => model.text().encode_prompt(text, model.context()),
        false => model.text().encode_bare(text, model.context()),
    };
    let obstacle = match (prompt, &request.suffix, model.text().infill()) {
        (Prompt::Text(text), None, _) => return encode(text),
        (Prompt::Tokens(tokens), None, _) => return Ok(tokens.clone()),
        (Prompt::Text(prefix), Some(suffix), Some(infill)) => return encode(&infill.prompt(prefix, suffix)),
        (_, Some(_), None) => "this model has no fill-in-the-middle tokens that aloft knows",
        (Prompt::Tokens(_), Some(_), _) => "it needs a `prompt` that is text",
    };
    Err(ApiError::new(ErrorKind::Unsupported, format!("`suffix` is not supported: {obstacle}")).at("suffix"))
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
    if let Some(cap) = cap.filter(|&cap| cap >= context && length < context) {
        // No shorter prompt would help, so this lacks the words that make an agent compact.
        let message = format!(
            "`max_tokens` asks for {cap} tokens, but this model's maximum context length is {context} tokens, and the prompt has {length}"
        );
        return Err(ApiError::new(ErrorKind::ContextLengthExceeded, message));
    } else if length + max_tokens > context {
        let answer = cap.map_or("the answer needs one".into(), |cap| format!("`max_tokens` asks for {cap}"));
        // Claude Code reads the first two numbers, and LiteLLM looks for the words after them.
        let message = format!(
            "{length} tokens > {} maximum, since this model's maximum context length is {context} tokens and {answer}",
            context.saturating_sub(max_tokens)
        );
        return Err(ApiError::too_long(message));
    }
    if request.min_tokens > max_tokens {
        let message = format!("`min_tokens` is {}, but the answer has room for {max_tokens}", request.min_tokens);
        return Err(ApiError::invalid("min_tokens", message));
    }
    Ok(Fitted { tokens: tokens.into(), max_tokens })
}

fn fit_text(model: &NativeModel, tokens: Vec<TokenId>) -> Result<Fitted, ApiError> {
    check_ids(model, tokens.iter().map(|token| token & !SECOND_SEGMENT))?;
    Ok(Fitted { tokens: tokens.into(), max_tokens: 0 })
}

pub fn check_ids(model: &NativeModel, mut ids: impl Iterator<Item = TokenId>) -> Result<(), ApiError> {
    let Some(id) = ids.find(|&id| id as usize >= model.vocabulary) else { return Ok(()) };
    Err(ApiError::new(
        ErrorKind::InvalidValue,
        format!("token id {id} is past this model's vocabulary of {}", model.vocabulary),
    ))
}
