//! The fields that change how a conversation becomes a prompt.

use aloft_types::{ApiError, Conversation, Role};
use serde_json::Value;

use crate::field::Field;

/// These are the request's own, or tell transformers how to render and are no variables.
const RESERVED_ARGUMENTS: [&str; 4] = ["messages", "tools", "chat_template", "continue_final_message"];

pub fn apply(body: Field<'_>, conversation: &mut Conversation) -> Result<(), ApiError> {
    let arguments = body.get("chat_template_kwargs");
    if !arguments.value.is_null() {
        RESERVED_ARGUMENTS.into_iter().try_for_each(|key| arguments.refuse(key, "it is not a client's to set"))?;
        let variables = arguments.object()?.iter().filter(|(name, value)| {
            !value.is_null() && *name != "enable_thinking" && !RESERVED_ARGUMENTS.contains(&name.as_str())
        });
        conversation.template_arguments = variables.map(|(name, value)| (name.clone(), value.clone())).collect();
        let switch = arguments.optional("enable_thinking", |_| arguments.flag("enable_thinking"))?;
        conversation.thinking = switch.or(conversation.thinking);
    }
    let documents = body.get("documents");
    if !documents.is_blank() {
        documents.list(|document| document.object().map(drop))?;
        conversation.template_arguments.insert("documents".into(), documents.value.clone());
    }

    if body.flag("continue_final_message")? {
        take_prefill(conversation, "continue_final_message")
    } else if let Some(index) = prefix_index(body.value) {
        take_prefill(conversation, &format!("messages[{index}].prefix"))
    } else {
        if !body.flag_or("add_generation_prompt", true)? {
            conversation.template_arguments.insert("add_generation_prompt".into(), false.into());
        }
        Ok(())
    }
}

/// The index of the last message, if it has `prefix`, which is how LiteLLM, Mistral and DeepSeek have it continued.
pub fn prefix_index(body: &Value) -> Option<usize> {
    let messages = body["messages"].as_array()?;
    (messages.last()?["prefix"] == true).then(|| messages.len() - 1)
}

/// Makes the last message the start of the answer. `param` is the field that asked for that.
fn take_prefill(conversation: &mut Conversation, param: &str) -> Result<(), ApiError> {
    // Messages does this unasked.
    if !conversation.prefill.is_empty() {
        return Ok(());
    }
    let last = conversation.messages.pop_if(|last| {
        last.role == Role::Assistant
            && last.tool_calls.is_empty()
            && last.reasoning.as_ref().is_none_or(String::is_empty)
    });
    let Some(last) = last.filter(|_| !conversation.messages.is_empty()) else {
        let rule = "needs a last message that is the assistant's, has only text, and follows another message";
        return Err(ApiError::invalid(param, format!("`{param}` {rule}")));
    };
    conversation.prefill = last.content;
    Ok(())
}
