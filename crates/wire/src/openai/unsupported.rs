//! Fields that would change the answer, and that aloft cannot honour. Ignoring one would give a
//! wrong answer that looks right, so each is refused unless its value asks for nothing.

use aloft_types::ApiError;
use serde_json::{Value, json};

use crate::Endpoint;
use crate::field::Field;

const OLD_TOOLS: &str = "use `tools` and `tool_choice`";
const NO_GRAMMAR: &str = "use `response_format` with a `json_schema`";
const TEXT_ONLY: &str = "aloft answers in text only";
const OWN_PROMPT: &str = "write the prompt yourself, and send it to /v1/completions";
pub const NO_SETTING: &str = "aloft has no such setting";

pub fn check(endpoint: Endpoint, body: Field<'_>, choices: usize) -> Result<(), ApiError> {
    let refuse_if = |key: &str, reason: &str, asks: &dyn Fn(&Value) -> bool| {
        let field = body.get(key);
        if !field.is_blank() && asks(field.value) { Err(field.unsupported(reason)) } else { Ok(()) }
    };
    let is_chat = endpoint == Endpoint::Chat;
    refuse_if("functions", OLD_TOOLS, &|_| true)?;
    refuse_if("function_call", OLD_TOOLS, &|choice| choice != "none" && choice != "auto")?;
    refuse_if("tools", "use /v1/chat/completions", &|_| !is_chat)?;
    refuse_if("modalities", TEXT_ONLY, &|modalities| *modalities != json!(["text"]))?;
    refuse_if("verbosity", NO_SETTING, &|verbosity| verbosity != "medium")?;
    refuse_if("best_of", "it must equal `n`", &|best_of| *best_of != choices)?;
    for (key, reason) in [
        ("audio", TEXT_ONLY),
        ("moderation", NO_SETTING),
        ("web_search_options", "aloft does not search the web"),
        ("suffix", "aloft does not fill in the middle of a text"),
        // vLLM's own, which programs that move from it may send.
        ("structured_outputs", NO_GRAMMAR),
        ("guided_json", NO_GRAMMAR),
        ("guided_regex", NO_GRAMMAR),
        ("guided_choice", NO_GRAMMAR),
        ("guided_grammar", NO_GRAMMAR),
        ("stop_token_ids", "use `stop`"),
        ("min_tokens", "use `ignore_eos`"),
        ("use_beam_search", NO_SETTING),
        ("bad_words", "use `logit_bias`"),
        ("allowed_token_ids", "use `logit_bias`"),
        ("prompt_logprobs", "use `echo` with `logprobs`"),
        ("truncate_prompt_tokens", "aloft never truncates a prompt"),
        ("include_stop_str_in_output", NO_SETTING),
        ("continue_final_message", OWN_PROMPT),
        ("chat_template", OWN_PROMPT),
    ] {
        refuse_if(key, reason, &|_| true)?;
    }
    refuse_if("echo", OWN_PROMPT, &|_| is_chat)?;
    for (key, usual) in
        [("add_generation_prompt", true), ("skip_special_tokens", true), ("add_special_tokens", !is_chat)]
    {
        if body.value[key] == !usual {
            return Err(body.get(key).unsupported(&format!("it is always {usual} here")));
        }
    }
    Ok(())
}
