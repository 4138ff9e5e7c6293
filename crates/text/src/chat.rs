//! What a chat template knows of tools and reasoning, and making up for what it does not.

use aloft_types::{Conversation, Format, Message, ReasoningState, Role, Tool, ToolCall, ToolFormat, Tools};
use serde_json::json;

use crate::ChatTemplate;
use crate::template::variables;

/// What an operator says of a model, in place of what its template suggests.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Overrides {
    pub tool_format: Option<ToolFormat>,
    pub reasoning: Option<bool>,
}

pub struct Chat {
    pub template: ChatTemplate,
    pub tool_format: ToolFormat,
    pub reasons: bool,
    /// Its template takes a `reasoning_effort`, which some do without marking reasoning as aloft reads it.
    pub reads_effort: bool,
    /// Its template has a form of tool call that no parser here reads.
    pub has_foreign_tool_format: bool,
    supports: TemplateSupport,
}

/// What a template puts into the prompt, as found by trying it.
struct TemplateSupport {
    system: bool,
    tools: bool,
    calls: bool,
    results: bool,
}

impl Chat {
    pub fn new(template: ChatTemplate, source: &str, overrides: Overrides) -> Self {
        let mut supports = TemplateSupport::of(&template);
        let tool_format = overrides.tool_format.or_else(|| tool_format_of(source));
        // It would teach the model a form that no parser here reads.
        let has_foreign_tool_format = tool_format.is_none() && supports.tools;
        if has_foreign_tool_format {
            supports.tools = false;
            supports.calls = false;
            supports.results = false;
        }
        let reasons = overrides
            .reasoning
            .unwrap_or(source.contains(ReasoningState::OPENER) || source.contains(ReasoningState::CLOSER));
        Self {
            template,
            tool_format: tool_format.unwrap_or(ToolFormat::Hermes),
            reasons,
            reads_effort: source.contains("reasoning_effort"),
            has_foreign_tool_format,
            supports,
        }
    }

    /// The conversation, with all that the template would leave out written into its messages.
    pub fn adapt(&self, conversation: &Conversation, format: &Format) -> Conversation {
        let (mut tools, mut messages) = (conversation.tools.clone(), Vec::new());
        for message in &conversation.messages {
            self.add(message.clone(), &mut messages);
        }
        if !self.supports.tools && !tools.offered.is_empty() {
            self.instruct(&mut messages, &self.tool_prompt(&std::mem::take(&mut tools.offered)));
        }
        if let Format::Schema { schema, .. } = format {
            // Told only of the schema, a model makes up what it should have looked up.
            let answer = match conversation.tools.offered.is_empty() {
                true => "Your answer",
                false => {
                    "First call a function for any fact that one can give. Only once you have its result, your final answer"
                }
            };
            self.instruct(&mut messages, &format!("{answer} is JSON that follows this schema: {schema}"));
        }
        Conversation {
            messages,
            tools,
            thinking: conversation.thinking,
            reasoning_effort: conversation.reasoning_effort.clone(),
            template_arguments: conversation.template_arguments.clone(),
            prefill: String::new(),
        }
    }

    /// Where a rendered prompt leaves the model.
    pub fn reasoning_state(&self, prompt: &str) -> ReasoningState {
        match prompt.trim_end() {
            _ if !self.reasons => ReasoningState::Closed,
            prompt if prompt.ends_with(ReasoningState::OPENER) => ReasoningState::Open,
            prompt if prompt.ends_with(ReasoningState::CLOSER) => ReasoningState::Closed,
            _ => ReasoningState::Possible,
        }
    }

    /// A prefill is the very start of the answer, so it takes the place of any reasoning that the template has opened.
    pub fn add_prefill(&self, prompt: &mut String, prefill: &str) -> ReasoningState {
        if self.reasoning_state(prompt) == ReasoningState::Open {
            prompt.truncate(prompt.trim_end().len() - ReasoningState::OPENER.len());
        }
        *prompt += prefill;
        let is_open =
            prefill.trim_start().starts_with(ReasoningState::OPENER) && !prefill.contains(ReasoningState::CLOSER);
        if self.reasons && is_open { ReasoningState::Open } else { ReasoningState::Closed }
    }

    fn add(&self, mut message: Message, messages: &mut Vec<Message>) {
        if message.role == Role::Tool && !self.supports.results {
            let result = format!("<tool_response>\n{}\n</tool_response>", message.content);
            return add_to_turn(messages, &result);
        } else if message.role == Role::User && messages.last().is_some_and(is_results) && !self.supports.results {
            return add_to_turn(messages, &message.content);
        } else if !self.supports.calls {
            let calls = std::mem::take(&mut message.tool_calls);
            let written: Vec<_> = calls.iter().map(|call| self.written(&call.name, &call.arguments)).collect();
            message.append(&written.join("\n"));
        } else if self.tool_format == ToolFormat::Llama3 {
            // Its templates refuse more than one call in a turn.
            let earlier = message.tool_calls.drain(..message.tool_calls.len().saturating_sub(1));
            messages
                .extend(earlier.map(|call| Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") }));
        } else if self.tool_format == ToolFormat::Mistral {
            let ids = message.tool_calls.iter_mut().map(|call| &mut call.id).chain(&mut message.tool_call_id);
            for id in ids {
                *id = mistral_id(id);
            }
        }
        messages.push(message);
    }

    /// Adds to the system message, or to the first of the user's where the template takes none.
    fn instruct(&self, messages: &mut Vec<Message>, instruction: &str) {
        match messages.first_mut() {
            Some(first) if first.role == Role::System => first.append(instruction),
            Some(first) if !self.supports.system => first.content = format!("{instruction}\n\n{}", first.content),
            _ => messages.insert(0, Message::new(Role::System, instruction)),
        }
    }

    fn tool_prompt(&self, tools: &[Tool]) -> String {
        let listed: Vec<_> = tools.iter().map(|tool| tool.definition()["function"].to_string()).collect();
        format!(
            "You can call these functions:\n{}\n\nTo call one, write this, with its name and a JSON object of arguments:\n{}\n\n\
             Its result comes in the next message. If you need no function, answer as usual.",
            listed.join("\n"),
            self.written("NAME", "{...}")
        )
    }

    fn written(&self, name: &str, arguments: &str) -> String {
        let format = self.tool_format;
        let arguments = if arguments.trim().is_empty() { "{}" } else { arguments };
        let call = format!("{}{arguments}}}", format.head(name));
        match format {
            ToolFormat::Hermes => format!("{}\n{call}\n{}", format.opener(), ToolFormat::HERMES_CLOSER),
            ToolFormat::Llama3 => call,
            ToolFormat::Mistral => format!("{}[{call}]", format.opener()),
        }
    }
}

impl TemplateSupport {
    fn of(template: &ChatTemplate) -> Self {
        const SIGN: &str = "sign_9f3a";
        let renders_sign = |messages: &[Message], tool: &str| {
            let parameters =
                json!({ "type": "object", "properties": { "a": { "type": "string", "description": "A." } } });
            let tool = Tool { name: tool.into(), description: "A tool.".into(), parameters, strict: false };
            let tools = Tools { offered: vec![tool], ..Tools::default() };
            let rendered = template.render(&variables(&Conversation { tools, ..messages.to_vec().into() }));
            rendered.is_ok_and(|text| text.contains(SIGN))
        };
        let user = || Message::new(Role::User, "Hello");
        let round_trip = |argument: &str, result: &str| {
            let id = mistral_id("");
            let arguments = json!({ "a": argument }).to_string();
            let call = ToolCall { id: id.clone(), name: "f".into(), arguments };
            let asking = Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") };
            renders_sign(&[user(), asking, Message::tool_result(id, result.into())], "f")
        };
        let calls = round_trip(SIGN, "");
        Self {
            system: renders_sign(&[Message::new(Role::System, SIGN), user()], "f"),
            tools: renders_sign(&[user()], SIGN),
            calls,
            results: calls && round_trip("", SIGN),
        }
    }
}

fn tool_format_of(source: &str) -> Option<ToolFormat> {
    let has = |text: &str| source.contains(text);
    if has(ToolFormat::Mistral.opener()) {
        Some(ToolFormat::Mistral)
    } else if has(ToolFormat::Hermes.opener()) && !has("<function=") && !has("<arg_key>") {
        Some(ToolFormat::Hermes)
    } else {
        (has("<|start_header_id|>") && has("ipython")).then_some(ToolFormat::Llama3)
    }
}

fn is_results(message: &Message) -> bool {
    message.role == Role::User && message.content.ends_with("</tool_response>")
}

/// Many templates insist that the user and the assistant take turns.
fn add_to_turn(messages: &mut Vec<Message>, text: &str) {
    match messages.last_mut().filter(|last| last.role == Role::User) {
        Some(last) => last.append(text),
        None => messages.push(Message::new(Role::User, text)),
    }
}

/// Mistral's templates refuse an id that is not nine letters and digits. Ids differ most at their ends.
fn mistral_id(id: &str) -> String {
    let letters: String = id.chars().filter(char::is_ascii_alphanumeric).collect();
    format!("{:0>9}", &letters[letters.len().saturating_sub(9)..])
}
