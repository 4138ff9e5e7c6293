//! Who honours each field that some server would ignore. Anyone else refuses it, unless its value asks for nothing.

use aloft_types::EngineKind::{self, LlamaServer, Sglang, Vllm};
use aloft_types::{ApiError, Named};
use serde_json::{Value, json};

use crate::Endpoint;
use crate::field::Field;
use crate::settings::NO_SETTING;

const OLD_TOOLS: &str = "use `tools` and `tool_choice`";
const TEXT_ONLY: &str = "aloft answers in text only";
const OWN_PROMPT: &str = "write the prompt yourself, and send it to /v1/completions";
const NO_SAMPLER: &str = "aloft samples with `temperature`, `min_p`, `top_k`, `top_p` and the penalties";
const NO_BUDGET: &str = "use `reasoning_effort` or `max_tokens`";
const NO_IDS: &str = "use `logprobs`, or /tokenize";

/// Fields that are treated alike.
struct Row {
    keys: &'static [&'static str],
    /// Whether a value other than null asks for nothing. It is given the whole body too.
    is_idle: fn(&Value, &Value) -> bool,
    /// The engines that honour them, in these words or in their own.
    engines: &'static [EngineKind],
    /// Why aloft refuses them where it handles a model's text. `None` if it honours them.
    refusal: Option<&'static str>,
}

const fn honoured(keys: &'static [&'static str], engines: &'static [EngineKind]) -> Row {
    Row { keys, is_idle: is_blank, engines, refusal: None }
}

const fn refused(keys: &'static [&'static str], engines: &'static [EngineKind], reason: &'static str) -> Row {
    Row { keys, is_idle: is_blank, engines, refusal: Some(reason) }
}

const IN_GENERATION: &[Row] = &[
    honoured(&["min_tokens", "stop_token_ids", "include_stop_str_in_output", "no_stop_trim"], &[Vllm, Sglang]),
    honoured(&["skip_special_tokens"], &[Vllm, Sglang]).unless(is_on),
    // OpenAI's
    refused(&["functions"], &[], OLD_TOOLS),
    refused(&["function_call"], &[], OLD_TOOLS).unless(|choice, _| choice == "none" || choice == "auto"),
    refused(&["audio"], &[], TEXT_ONLY),
    refused(&["modalities"], &[], TEXT_ONLY).unless(|kinds, _| *kinds == json!(["text"]) || *kinds == json!([])),
    refused(&["verbosity"], &[], NO_SETTING).unless(|verbosity, _| verbosity == "medium"),
    refused(&["moderation"], &[], NO_SETTING).unless(is_off),
    refused(&["web_search_options"], &[], "aloft does not search the web").unless(is_off),
    refused(&["best_of"], &[], "it must equal `n`").unless(|count, body| *count == 0 || equals_n(count, body)),
    // vLLM's
    refused(&["use_beam_search", "repetition_detection", "watermarking", "vllm_xargs"], &[Vllm], NO_SETTING),
    refused(&["bad_words", "allowed_token_ids"], &[Vllm], "use `logit_bias`"),
    refused(&["prompt_logprobs"], &[Vllm], "use `echo` with `logprobs`").unless(|count, _| *count == false),
    refused(&["logprob_token_ids", "return_tokens_as_token_ids"], &[Vllm], NO_IDS),
    refused(&["return_token_ids"], &[Vllm, Sglang], NO_IDS),
    refused(&["truncate_prompt_tokens"], &[Vllm], "aloft never truncates a prompt"),
    refused(&["thinking_token_budget"], &[Vllm], NO_BUDGET).unless(is_negative),
    refused(&["chat_template"], &[Vllm], OWN_PROMPT),
    refused(&["prompt_embeds"], &[Vllm], "a prompt must be text or token ids"),
    refused(&["guided_whitespace_pattern", "structural_tag", "logits_processors"], &[Vllm], NO_SETTING),
    // SGLang's
    refused(&["stop_regex"], &[Sglang], "use `stop`"),
    refused(&["input_ids"], &[Sglang], OWN_PROMPT),
    refused(&["lora_path", "session_params", "custom_logit_processor", "watermark"], &[Sglang], NO_SETTING),
    refused(&["return_hidden_states", "return_routed_experts"], &[Sglang], NO_SETTING),
    refused(&["return_prompt_token_ids"], &[Sglang], NO_IDS),
    refused(&["separate_reasoning"], &[Sglang], NO_SETTING).unless(is_on),
    // llama-server's
    refused(
        &["mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier", "samplers"],
        &[LlamaServer],
        NO_SAMPLER,
    ),
    refused(&["typical_p"], &[LlamaServer], NO_SAMPLER).unless(|mass, _| mass.as_f64() >= Some(1.0)),
    refused(&["top_n_sigma"], &[LlamaServer], NO_SAMPLER).unless(is_not_positive),
    refused(&["adaptive_target"], &[LlamaServer], NO_SAMPLER).unless(is_negative),
    refused(&["min_keep"], &[LlamaServer], NO_SAMPLER).unless(|count, _| *count == 0 || *count == 1),
    refused(&["repeat_last_n"], &[LlamaServer], "penalties count the whole context").unless(limits_no_penalty),
    refused(&["n_indent", "t_max_predict_ms"], &[LlamaServer], NO_SETTING).unless(is_not_positive),
    refused(&["n_cmpl"], &[LlamaServer], "use `n`").unless(equals_n),
    refused(&["n_probs", "post_sampling_probs"], &[LlamaServer], "use `logprobs`"),
    refused(&["lora", "grammar_lazy", "generation_prompt"], &[LlamaServer], NO_SETTING),
    refused(&["thinking_budget_tokens", "reasoning_budget_tokens"], &[LlamaServer], NO_BUDGET).unless(is_negative),
    refused(&["reasoning_format"], &[LlamaServer], NO_SETTING).unless(|form, _| form == "auto" || form == "deepseek"),
    // LiteLLM's
    refused(&["mock_response", "mock_tool_calls", "guardrails"], &[], NO_SETTING),
    refused(&["prompt_id", "litellm_system_prompt"], &[], "put the prompt in `messages`"),
    refused(&["api_base"], &[], "only the gateway's own configuration names upstreams"),
    refused(&["extra_body"], &[], "put its fields at the top level of the request"),
];

const IN_CHATS: &[Row] = &[
    honoured(&["documents"], &[Vllm]),
    honoured(&["include_reasoning"], &[Vllm]).unless(is_on),
    honoured(&["add_generation_prompt"], &[Vllm, LlamaServer])
        .unless(|adds, body| *adds == true || body["continue_final_message"] == true),
    refused(&["echo", "add_special_tokens"], &[Vllm], OWN_PROMPT),
    refused(&["suffix"], &[], "use /v1/completions"),
];

const IN_COMPLETIONS: &[Row] = &[
    // vLLM itself refuses it for all but a few models.
    honoured(&["suffix"], &[Vllm]),
    honoured(&["add_special_tokens"], &[Vllm]).unless(is_on),
    refused(&["tools", "continue_final_message"], &[], "use /v1/chat/completions"),
];

const IN_ENCODING: &[Row] = &[
    honoured(&["prompt_name"], &[]),
    refused(&["add_special_tokens"], &[Vllm], "a model is given the tokens that it was trained with").unless(is_on),
    refused(&["truncation_side"], &[Vllm], "only the end of an input can be cut").unless(|side, _| side == "right"),
    refused(&["chat_template", "chat_template_kwargs", "instruction"], &[Vllm], "write it into the text"),
];

const IN_EMBEDDINGS: &[Row] = &[
    refused(&["normalize", "use_activation"], &[Vllm], "a model that normalizes cannot be kept from it").unless(is_on),
    refused(&["embed_dtype"], &[Vllm], NO_SETTING).unless(|dtype, _| dtype == "float32"),
    refused(&["endianness"], &[Vllm], NO_SETTING).unless(|order, _| order == "native" || order == "little"),
];

const IN_RERANKS: &[Row] = &[
    honoured(&["use_activation", "activation"], &[Vllm]).unless(is_on),
    refused(&["max_tokens_per_query"], &[Vllm], "use `truncate_prompt_tokens`"),
];

impl Row {
    const fn unless(self, is_idle: fn(&Value, &Value) -> bool) -> Self {
        Self { is_idle, ..self }
    }
}

/// Refuses what `engine` would ignore, or with `None` what aloft cannot do.
pub fn check(engine: Option<EngineKind>, endpoint: Endpoint, body: Field<'_>) -> Result<(), ApiError> {
    let rows = match endpoint {
        Endpoint::Chat | Endpoint::Responses | Endpoint::Messages => [IN_GENERATION, IN_CHATS],
        Endpoint::Completions => [IN_GENERATION, IN_COMPLETIONS],
        Endpoint::Embeddings => [IN_ENCODING, IN_EMBEDDINGS],
        Endpoint::Rerank => [IN_ENCODING, IN_RERANKS],
    };
    for Row { keys, is_idle, engines, refusal } in rows.into_iter().flatten() {
        let mut fields = keys.iter().map(|key| body.get(key));
        let Some(field) = fields.find(|field| !field.value.is_null() && !is_idle(field.value, body.value)) else {
            continue;
        };
        match (engine, refusal) {
            (None, Some(reason)) => return Err(field.unsupported(reason)),
            (Some(engine), _) if !engines.contains(&engine) => {
                return Err(field.unsupported(&format!("this model runs on {}, which would ignore it", engine.name())));
            }
            _ => {}
        }
    }
    Ok(())
}

/// Those that a conversation may have.
pub fn keys() -> impl Iterator<Item = &'static str> {
    IN_GENERATION.iter().chain(IN_CHATS).flat_map(|row| row.keys).copied()
}

fn is_blank(value: &Value, body: &Value) -> bool {
    is_off(value, body) || value.as_f64() == Some(0.0) || value.as_object().is_some_and(|fields| fields.is_empty())
}

/// For a field that an empty object turns on.
fn is_off(value: &Value, _: &Value) -> bool {
    Field::root(value).is_blank()
}

fn is_on(value: &Value, _: &Value) -> bool {
    *value == true
}

fn is_negative(value: &Value, _: &Value) -> bool {
    value.as_f64().is_some_and(|number| number < 0.0)
}

fn is_not_positive(value: &Value, _: &Value) -> bool {
    value.as_f64().is_some_and(|number| number <= 0.0)
}

fn equals_n(count: &Value, body: &Value) -> bool {
    count.as_f64() == body["n"].as_f64().or(Some(1.0))
}

fn limits_no_penalty(window: &Value, body: &Value) -> bool {
    let penalties =
        [("repeat_penalty", 1.0), ("repetition_penalty", 1.0), ("presence_penalty", 0.0), ("frequency_penalty", 0.0)];
    *window == -1 || penalties.into_iter().all(|(key, off)| body[key].as_f64().is_none_or(|penalty| penalty == off))
}
