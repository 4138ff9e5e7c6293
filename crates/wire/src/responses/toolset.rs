//! The tools of a response. A model knows only functions, so each tool that the client runs becomes one.

use std::collections::HashMap;

use aloft_types::{ApiError, Tool, Tools};
use serde_json::Value;

use super::custom_input;
use crate::field::Field;
use crate::tools;

/// How the types of the tools that OpenAI's own servers run begin.
const HOSTED: [&str; 7] = [
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "tool_search",
    "programmatic_tool_calling",
];
/// The type of the tool with which a model asks its client for more tools, and the name of its function.
pub const SEARCH: &str = "tool_search";
const CLIENT_TOOLS_ONLY: &str = "aloft has tools of type `function`, `custom` and `namespace`, which the client runs";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Kind {
    #[default]
    Function,
    /// Its input is text.
    Custom,
    Search,
}

/// A tool as its client knows it.
#[derive(Default)]
pub struct Declared {
    pub kind: Kind,
    pub namespace: Option<String>,
    pub name: String,
}

/// Each tool, by the name of its function.
#[derive(Default)]
pub struct Toolset(HashMap<String, Declared>);

type Entry = (Tool, Declared);

impl Toolset {
    /// `earlier` has the items of the response that this one follows.
    pub fn read(body: Field<'_>, earlier: &[Value]) -> Result<(Self, Tools), ApiError> {
        let (mut toolset, mut offered) = (Self::default(), Vec::new());
        for (tool, declared) in body.optional("tools", entries)?.unwrap_or_default() {
            toolset.0.insert(tool.name.clone(), declared);
            offered.push(tool);
        }
        let mut added = earlier.iter().map(|item| added_by(Field::root(item))).collect::<Result<Vec<_>, _>>()?;
        if body.value["input"].is_array() {
            added.extend(body.get("input").list(added_by)?);
        }
        // Two searches may find the same tool.
        for (tool, declared) in added.into_iter().flatten() {
            if !toolset.0.contains_key(&tool.name) {
                toolset.0.insert(tool.name.clone(), declared);
                offered.push(tool);
            }
        }
        let choice = tools::openai_choice(body, false, |choice| toolset.chosen(choice))?;
        let tools = tools::offer(body, offered, choice, tools::is_single(body)?)?;
        Ok((toolset, tools))
    }

    pub fn get(&self, function: &str) -> Option<&Declared> {
        self.0.get(function)
    }

    pub fn kind(&self, function: &str) -> Kind {
        self.get(function).map(|declared| declared.kind).unwrap_or_default()
    }

    /// The function that `tool_choice` means. `None` for a hosted tool.
    fn chosen(&self, choice: Field<'_>) -> Result<Option<String>, ApiError> {
        choice.object()?;
        match &*choice.get("type").string()? {
            "function" | "custom" => {}
            SEARCH if self.kind(SEARCH) == Kind::Search => return Ok(Some(SEARCH.into())),
            _ if is_hosted(choice.value) => return Ok(None),
            _ => return Err(choice.get("type").unsupported(CLIENT_TOOLS_ONLY)),
        }
        let name = called(choice)?;
        // OpenAI's schema gives a choice no namespace.
        let namesakes = self.0.iter().filter(|(_, declared)| declared.name == name).map(|(function, _)| function);
        Ok(Some(match namesakes.collect::<Vec<_>>()[..] {
            [only] => only.clone(),
            _ => name,
        }))
    }
}

/// The function that a call or a choice names.
pub fn called(call: Field<'_>) -> Result<String, ApiError> {
    let name = call.get("name").string()?;
    Ok(match call.optional("namespace", |namespace| namespace.string())? {
        Some(namespace) => prefix(&namespace) + &name,
        None => name,
    })
}

/// It also tells the items that such a tool leaves in a conversation, such as a `web_search_call`.
pub fn is_hosted(tool: &Value) -> bool {
    let kind = tool["type"].as_str().unwrap_or_default();
    HOSTED.iter().any(|start| kind.starts_with(start)) && tool["execution"] != "client"
}

/// Hosted APIs allow no dot in a function's name.
fn prefix(namespace: &str) -> String {
    format!("{}__", namespace.strip_suffix("__").unwrap_or(namespace))
}

fn added_by(item: Field<'_>) -> Result<Vec<Entry>, ApiError> {
    match item.value["type"].as_str() {
        Some("additional_tools" | "tool_search_output") => entries(item.get("tools")),
        _ => Ok(Vec::new()),
    }
}

/// The names of the functions that a list of tools becomes.
pub fn names(list: Field<'_>) -> Result<Vec<String>, ApiError> {
    Ok(entries(list)?.into_iter().map(|(tool, _)| tool.name).collect())
}

fn entries(list: Field<'_>) -> Result<Vec<Entry>, ApiError> {
    let entries = list.list(|tool| match tool.value["type"].as_str() {
        _ if is_hosted(tool.value) => Ok(Vec::new()),
        Some("namespace") => namespace(tool),
        Some(SEARCH) => Ok(vec![search(tool)?]),
        _ => Ok(vec![entry(tool)?]),
    })?;
    Ok(entries.into_iter().flatten().collect())
}

fn entry(own: Field<'_>) -> Result<Entry, ApiError> {
    let (kind, tool) = match own.object()?.get("type").and_then(Value::as_str) {
        Some("function") | None => (Kind::Function, tools::tool(own, "parameters")?),
        Some("custom") => (Kind::Custom, custom(own)?),
        Some(_) => return Err(own.get("type").unsupported(CLIENT_TOOLS_ONLY)),
    };
    let declared = Declared { kind, namespace: None, name: tool.name.clone() };
    Ok((tool, declared))
}

fn custom(own: Field<'_>) -> Result<Tool, ApiError> {
    let mut tool = Tool { parameters: custom_input::parameters(), ..tools::tool(own, "parameters")? };
    // A client's description may tell the model to write no JSON.
    tool.description += "\n\nWhatever is said above, call this as a function, with the whole text in `input`.";
    let format = own.get("format");
    if format.value["type"] == "grammar" {
        let (syntax, definition) =
            (format.get("syntax").one_of(&["lark", "regex"])?, format.get("definition").string()?);
        tool.description += &format!(" That text must match this {syntax} grammar:\n{definition}");
    }
    Ok(tool)
}

fn search(own: Field<'_>) -> Result<Entry, ApiError> {
    let mut named = own.value.clone();
    named["name"] = SEARCH.into();
    let tool =
        tools::tool(Field::root(&named), "parameters").map_err(|error| own.invalid(format!("is wrong: {error}")))?;
    Ok((tool, Declared { kind: Kind::Search, namespace: None, name: SEARCH.into() }))
}

fn namespace(own: Field<'_>) -> Result<Vec<Entry>, ApiError> {
    let name = own.get("name").string()?;
    let mut members = own.get("tools").list(entry)?;
    let prefix = prefix(&name);
    for (tool, declared) in &mut members {
        tool.name.insert_str(0, &prefix);
        if !Tool::is_name(&tool.name) {
            let rule = format!("at most {} letters, digits and any of `_-.:/`", Tool::MAX_NAME_BYTES);
            return Err(own.get("name").invalid(format!("and each of its tools' names must together be {rule}")));
        }
        declared.namespace = Some(name.clone());
    }
    // Said once, since it can be long.
    let description = own.optional("description", |text| text.string())?.filter(|text| !text.is_empty());
    if let (Some(description), Some((first, _))) = (description, members.first_mut()) {
        first.description += &format!("\n\nAbout all the `{prefix}` tools: {description}");
    }
    Ok(members)
}
