//! A request's grammar: some reasoning, and then text, JSON or calls.

use std::sync::Arc;

use aloft_types::form::{CallForm, CallShape, Headers, Layout, NamedCall};
use aloft_types::{ApiError, ErrorKind, Format, Named, OutputFormat, ReasoningState, Tool, ToolChoice, Tools};
use serde_json::{Value, json};

use crate::constraint::check;
use crate::definitions::{Definitions, sequence};
use crate::gbnf::lark_literal as quoted;
use crate::pattern;
use crate::schema::{self, Effort, Gaps, any_object};
use crate::stack::on_deep_stack;
use crate::unenforced::{Subject, Unenforced};

/// In one answer that must be calls. A small model may not stop by itself.
const MAX_CALLS: usize = 32;
const TERMINALS: &str = r"ANY: /(?s:.*)/
SPACE: /[ \n]{1,4}/";

pub struct Rules<'a> {
    pub format: &'a Format,
    pub tools: &'a Tools,
    pub output_format: OutputFormat,
    /// The first token may carry a space that is no part of the text.
    pub leading_space: bool,
}

/// Whether an answer must be held to a grammar.
pub fn is_needed(format: &Format, Tools { offered, choice, .. }: &Tools) -> bool {
    *format != Format::Text || *choice != ToolChoice::Auto || offered.iter().any(|tool| tool.strict)
}

/// `None` where the answer is free. An error names the strict schema that cannot be enforced.
pub fn write(rules: &Rules<'_>, unenforced: &mut Unenforced) -> Result<Option<Arc<str>>, ApiError> {
    if !is_needed(rules.format, rules.tools) {
        if !rules.tools.offered.is_empty() {
            unenforced.add_all_tools();
        }
        return Ok(None);
    }
    on_deep_stack(|| rules.checked(unenforced)).map(|grammar| Some(grammar.into()))
}

impl Rules<'_> {
    /// Most grammars compile whole. Only one that does not is taken apart, to find what to relax or to blame.
    fn checked(&self, unenforced: &mut Unenforced) -> Result<String, ApiError> {
        let mut problem = String::new();
        for effort in Effort::ALL {
            *unenforced = Unenforced::default();
            let grammar = self.grammar(effort, unenforced)?;
            match check(&grammar) {
                Ok(()) => return Ok(grammar),
                Err(complaint) => problem = complaint,
            }
        }
        Err(unenforceable("tools", "the schemas together", &problem))
    }

    fn grammar(&self, effort: Effort, unenforced: &mut Unenforced) -> Result<String, ApiError> {
        let mut json_rule = |schema: &Value, strict| {
            let schema = schema::enforced(Subject::Answer, schema, strict, effort, unenforced)?;
            Ok(schema::json_rule(Subject::Answer, schema))
        };
        let json = match self.format {
            _ if self.tools.choice != ToolChoice::Auto => None,
            Format::Text => None,
            Format::Object => Some(json_rule(&any_object(), true)),
            Format::Schema { schema, strict } => Some(json_rule(schema, *strict)),
            Format::Pattern(pattern) => Some(pattern::rule(pattern)),
        };
        let mut definitions = Definitions::default();
        if let Some(json) = json {
            definitions.define("json", &json?);
        }

        let is_callable = |tool: &&Tool| !matches!(&self.tools.choice, ToolChoice::Named(name) if *name != tool.name);
        let mut callable = Vec::new();
        for tool in self.tools.offered.iter().filter(is_callable) {
            callable.push((&*tool.name, self.arguments(tool, effort, &mut definitions, unenforced)?));
        }
        let header = self.form().headers.as_ref().map(|headers| quoted(headers.answer)).unwrap_or_default();
        let answer = match (self.format, &self.tools.choice) {
            _ if callable.is_empty() => format!("{header} json"),
            (Format::Text, ToolChoice::Auto) => self.prose_or_calls(&mut definitions),
            (_, ToolChoice::Auto) => format!("{header} json | calls"),
            _ => "calls".into(),
        };
        if !callable.is_empty() {
            self.define_calls(&callable, &mut definitions);
        }
        Ok(format!("{}\nanswer: {answer}\n{TERMINALS}\n{}", self.start(), definitions.into_text()))
    }

    fn form(&self) -> &'static CallForm {
        self.output_format.tool_format.form()
    }

    fn start(&self) -> String {
        let OutputFormat { reasoning, reasoning_state, .. } = self.output_format;
        let lead = if self.leading_space { r#"" "?"# } else { "" };
        let start = match reasoning_state {
            ReasoningState::Closed => format!("{lead} answer"),
            ReasoningState::Possible => {
                format!("{lead} (opener message)? answer\nopener[lazy]: {lead} {}", quoted(reasoning.opener))
            }
            ReasoningState::Open => "message answer".into(),
        };
        let next = self.form().headers.as_ref().map_or("SPACE?".into(), |headers| quoted(headers.start));
        format!("start: {start}\nmessage: thought {next}\nthought[lazy]: ANY {}", quoted(reasoning.closer))
    }

    /// Text is free until it opens a call.
    fn prose_or_calls(&self, definitions: &mut Definitions) -> String {
        let CallForm { opener, is_bare, layouts, headers, .. } = self.form();
        let opener = quoted(opener);
        if let Some(Headers { answer, preamble, .. }) = headers {
            // Text that ended its message could go on to a call.
            let text = definitions.without(self.output_format.reasoning.closer);
            format!("({} message)? (calls | {} {text}?)", quoted(preamble), quoted(answer))
        } else if let Some(first) = layouts[0].first_mark().filter(|_| *is_bare) {
            definitions.define("WORDS", &format!(r"/\s*[^{}\s](?s:.*)/", regex_syntax::escape(first)));
            definitions.define("prose[lazy]", &format!(r"(WORDS | /\s*/) {opener}"));
            "SPACE? opened | prose opened | WORDS?".into()
        } else {
            definitions.define("prose[lazy]", &format!("ANY {opener}"));
            let is_closed = layouts.iter().all(|layout| !layout.closer.is_empty());
            if is_closed { "(prose opened)* ANY?" } else { "prose opened | ANY?" }.into()
        }
    }

    /// The name of the rule for a tool's arguments.
    fn arguments(
        &self,
        tool: &Tool,
        effort: Effort,
        definitions: &mut Definitions,
        unenforced: &mut Unenforced,
    ) -> Result<String, ApiError> {
        let subject = Subject::Tool(&tool.name);
        let schema = schema::enforced(subject, &as_object(&tool.parameters), tool.strict, effort, unenforced)?;
        let Some(pairs) = self.form().pairs() else { return Ok(definitions.rule(schema::json_rule(subject, schema))) };
        let (rule, Gaps { values, keywords }) = schema::pairs_rule(tool, &schema, pairs, definitions);
        if let Some(pointer) = keywords.first().filter(|_| tool.strict) {
            let form = self.output_format.tool_format.name();
            return Err(
                subject.refusal(&format!("#{pointer} cannot be followed in this model's form of call, `{form}`"))
            );
        }
        keywords.iter().chain(&values).for_each(|pointer| unenforced.add(subject, pointer));
        Ok(definitions.rule(rule))
    }

    /// Defines `calls`, and `opened` for what follows an opener. Each tool comes with the rule for its arguments.
    fn define_calls(&self, callable: &[(&str, String)], definitions: &mut Definitions) {
        let CallForm { opener, is_bare, layouts, .. } = self.form();
        let is_single = self.tools.single || matches!(self.tools.choice, ToolChoice::Named(_));
        let mut opened = Vec::new();
        for Layout { before, call, between, closer } in *layouts {
            let call = definitions.rule(any_call(call, callable));
            let more = between.filter(|_| !is_single);
            let more = more.map(|between| format!("({} {call}){{0,{}}}", sequence(between), MAX_CALLS - 1));
            opened.push(format!("{} {call} {} {}", sequence(before), more.unwrap_or_default(), sequence(closer)));
        }
        definitions.define("opened", &opened.join(" | "));
        definitions.define("calls", &format!("{}{} opened", quoted(opener), if *is_bare { "?" } else { "" }));
    }
}

fn any_call(shape: &CallShape, callable: &[(&str, String)]) -> String {
    let call = |(name, arguments): &(&str, String)| match shape {
        CallShape::Object(key) => format!(r#"{} {arguments} "}}""#, quoted(&CallShape::object_head(name, key))),
        CallShape::Named(NamedCall { before_name, after_name, end, .. }) => {
            format!("{} {} {} {arguments} {}", sequence(before_name), quoted(name), sequence(after_name), sequence(end))
        }
    };
    callable.iter().map(call).collect::<Vec<_>>().join(" | ")
}

/// Arguments are an object whether or not their schema says so, and one with no properties is empty.
fn as_object(parameters: &Value) -> Value {
    let mut schema = parameters.clone();
    schema["type"] = "object".into();
    if parameters["properties"] == json!({}) && parameters["additionalProperties"].is_null() {
        schema["additionalProperties"] = false.into();
    }
    schema
}

fn unenforceable(param: &str, what: &str, problem: &str) -> ApiError {
    ApiError::new(ErrorKind::Unsupported, format!("{what} cannot be enforced: {problem}")).at(param)
}
