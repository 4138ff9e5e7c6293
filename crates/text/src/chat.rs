//! A model's forms of tool call and reasoning, and making up for what its chat template leaves out.

use std::path::Path;

use aloft_types::form::ReasoningForm;
use aloft_types::{Conversation, Message, OutputFormat, ReasoningState, Role, ToolFormat};
use serde_json::{Value, json};

use crate::call_text;
use crate::probe::{TemplateSupport, ToolsIn};
use crate::template::ChatTemplate;
use crate::tojson::dumps;
use crate::variables::variables;

/// How far back a result's call is looked for.
const MAX_MESSAGES_TO_CALL: usize = 1_024;

/// What an operator says of a model, in place of what its files suggest.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Overrides<'a> {
    pub tool_format: Option<ToolFormat>,
    pub reasoning: Option<bool>,
    /// A file and its contents.
    pub chat_template: Option<(&'a Path, &'a str)>,
    /// The sampling defaults in `generation_config.json` are read.
    pub generation_config: bool,
}

pub struct Chat {
    pub template: ChatTemplate,
    pub tool_format: ToolFormat,
    pub reasoning: ReasoningForm,
    pub reasons: bool,
    /// Its template takes a `reasoning_effort`, which some do without marking reasoning as aloft reads it.
    pub reads_effort: bool,
    /// Its template has a form of tool call that the parser does not read.
    pub has_foreign_tool_format: bool,
    supports: TemplateSupport,
}

impl Chat {
    /// `is_token` says whether the model's vocabulary has a text as one token.
    pub fn new(
        template: ChatTemplate,
        source: &str,
        overrides: Overrides<'_>,
        is_token: impl Fn(&str) -> bool,
    ) -> Self {
        let mut supports = TemplateSupport::of(&template, source);
        let known_format = overrides.tool_format.or(supports.tool_format);
        let tool_format = known_format.unwrap_or(ToolFormat::Hermes);
        // It would teach the model a form that the parser does not read.
        let has_foreign_tool_format = known_format.is_none() && supports.tools.is_some();
        if has_foreign_tool_format {
            (supports.tools, supports.calls) = (None, false);
        }
        // Many templates write any role. Results keep theirs beside calls that aloft writes only in a family's own form.
        supports.results &= supports.calls || supports.tool_format.is_some_and(|own| own != ToolFormat::Hermes);
        let has_headers = tool_format.form().headers.is_some();
        supports.shape.has_thinking = has_headers;
        if !supports.calls {
            supports.shape.has_text_arguments = tool_format.form().pairs().is_none();
        }

        let is_mentioned = |form: &ReasoningForm| source.contains(form.opener) || source.contains(form.closer);
        let own = has_headers.then_some(ReasoningForm::HARMONY).or(ReasoningForm::TAGS.into_iter().find(is_mentioned));
        let reasons = has_headers || overrides.reasoning.unwrap_or(own.is_some());
        let by_token = ReasoningForm::TAGS.into_iter().find(|form| reasons && is_token(form.closer));
        Self {
            template,
            tool_format,
            reasoning: own.or(by_token).unwrap_or(ReasoningForm::THINK),
            reasons,
            reads_effort: source.contains("reasoning_effort"),
            has_foreign_tool_format,
            supports,
        }
    }

    /// The template's variables, with the messages in an order and in roles that it takes.
    pub fn variables(&self, conversation: &Conversation) -> Value {
        let mut messages = Vec::new();
        for message in &conversation.messages {
            self.add(message.clone(), &mut messages);
        }
        let arranged = Conversation {
            messages,
            tools: conversation.tools.clone(),
            thinking: conversation.thinking,
            reasoning_effort: conversation.reasoning_effort.clone(),
            template_arguments: conversation.template_arguments.clone(),
            prefill: String::new(),
        };
        variables(&arranged, self.supports.shape)
    }

    /// Writes into the messages all that the template would leave out. `schema` is the answer's, or null.
    ///
    /// The client's text has been defused by now, so the marks that this adds can be special tokens.
    pub fn complete(&self, variables: &mut Value, schema: &Value) {
        let has_tools = !variables["tools"].is_null();
        let tools =
            if self.supports.tools == Some(ToolsIn::Variable) { Value::Null } else { variables["tools"].take() };
        let Some(messages) = variables["messages"].as_array_mut() else { return };
        if !self.supports.calls {
            messages.iter_mut().for_each(|message| self.write_calls(message));
        }
        match tools.as_array().map(|tools| functions(tools)) {
            Some(functions) if self.supports.tools == Some(ToolsIn::SystemMessage) => {
                self.instruct(messages, "");
                messages[0]["tools"] = dumps(&json!(functions)).into();
            }
            Some(functions) => self.instruct(messages, &self.tool_prompt(&functions)),
            None => {}
        }
        if !schema.is_null() {
            // Told only of the schema, a model makes up what it should have looked up.
            let answer = match has_tools {
                false => "Your answer",
                true => {
                    "First call a function for any fact that one can give. Only once you have its result, your final answer"
                }
            };
            self.instruct(messages, &format!("{answer} is JSON that follows this schema: {schema}"));
        }
    }

    /// Adds the start of the answer to a rendered prompt, and says how the model will go on.
    pub fn begin_answer(&self, prompt: &mut String, prefill: &str) -> OutputFormat {
        let reasoning_state =
            if prefill.is_empty() { self.reasoning_state(prompt) } else { self.add_prefill(prompt, prefill) };
        OutputFormat { tool_format: self.tool_format, reasoning: self.reasoning, reasoning_state }
    }

    fn reasoning_state(&self, prompt: &str) -> ReasoningState {
        match prompt.trim_end() {
            _ if !self.reasons => ReasoningState::Closed,
            prompt if prompt.ends_with(self.reasoning.opener) => ReasoningState::Open,
            _ if self.tool_format.form().headers.is_some() => ReasoningState::Possible,
            prompt if prompt.ends_with(self.reasoning.closer) => ReasoningState::Closed,
            _ => ReasoningState::Possible,
        }
    }

    /// A prefill is the very start of the answer, so it takes the place of any reasoning that the template has opened.
    fn add_prefill(&self, prompt: &mut String, prefill: &str) -> ReasoningState {
        let ReasoningForm { opener, closer } = self.reasoning;
        if self.reasoning_state(prompt) == ReasoningState::Open {
            prompt.truncate(prompt.trim_end().len() - opener.len());
        }
        prompt.extend(self.tool_format.form().headers.as_ref().map(|headers| headers.answer));
        *prompt += prefill;
        let is_open = prefill.trim_start().starts_with(opener) && !prefill.contains(closer);
        if self.reasons && is_open { ReasoningState::Open } else { ReasoningState::Closed }
    }

    fn add(&self, mut message: Message, messages: &mut Vec<Message>) {
        let form = self.tool_format.form();
        if message.role == Role::Tool && !self.supports.results {
            let result = format!("<tool_response>\n{}\n</tool_response>", message.content);
            return add_to_turn(messages, &result);
        } else if message.role == Role::User && messages.last().is_some_and(is_results) && !self.supports.results {
            return add_to_turn(messages, &message.content);
        } else if message.role == Role::Tool && form.headers.is_some() {
            return add_after_call(messages, message);
        } else if self.supports.calls && form.has_one_call() {
            // Its templates refuse or drop a second call in a turn.
            let earlier = message.tool_calls.drain(..message.tool_calls.len().saturating_sub(1));
            messages
                .extend(earlier.map(|call| Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") }));
        } else if self.supports.calls && self.tool_format == ToolFormat::Mistral {
            let ids = message.tool_calls.iter_mut().map(|call| &mut call.id).chain(&mut message.tool_call_id);
            for id in ids {
                *id = mistral_id(id);
            }
        }
        messages.push(message);
    }

    fn write_calls(&self, message: &mut Value) {
        if let Some(Value::Array(calls)) = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"))
        {
            let written = call_text::write(self.tool_format.form(), &functions(&calls));
            message["content"] = paragraphs(content(message), &written);
        }
    }

    /// Adds to the system message, or to the first of the user's where the template takes none.
    fn instruct(&self, messages: &mut Vec<Value>, instruction: &str) {
        match messages.first_mut() {
            Some(first) if first["role"] == "system" => first["content"] = paragraphs(content(first), instruction),
            Some(first) if !self.supports.system => first["content"] = paragraphs(instruction, content(first)),
            _ => messages.insert(0, json!({ "role": "system", "content": instruction })),
        }
    }

    fn tool_prompt(&self, functions: &[&Value]) -> String {
        let form = self.tool_format.form();
        let (described, arguments) = match form.pairs() {
            None => ("a JSON object of arguments", json!("{...}")),
            Some(_) => ("each argument", json!({ "KEY": "VALUE" })),
        };
        format!(
            "You can call these functions:\n{}\n\nTo call one, write this, with its name and {described}:\n{}\n\n\
             Its result comes in the next message. If you need no function, answer as usual.",
            functions.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"),
            call_text::write(form, &[&json!({ "name": "NAME", "arguments": arguments })])
        )
    }
}

/// Of tools or of calls.
fn functions(items: &[Value]) -> Vec<&Value> {
    items.iter().map(|item| &item["function"]).collect()
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn paragraphs(first: &str, second: &str) -> Value {
    let gap = if first.is_empty() || second.is_empty() { "" } else { "\n\n" };
    [first, gap, second].concat().into()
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

/// gpt-oss's template takes each result for that of the call just before it.
fn add_after_call(messages: &mut Vec<Message>, result: Message) {
    let has_call =
        |message: &Message| message.tool_calls.iter().any(|call| Some(&call.id) == result.tool_call_id.as_ref());
    let later = messages.iter().rev().take(MAX_MESSAGES_TO_CALL).position(has_call).unwrap_or(0);
    messages.insert(messages.len() - later, result);
}

/// Mistral's templates refuse an id that is not nine letters and digits. Ids differ most at their ends.
fn mistral_id(id: &str) -> String {
    let letters: String = id.chars().filter(char::is_ascii_alphanumeric).collect();
    format!("{:0>9}", &letters[letters.len().saturating_sub(9)..])
}
