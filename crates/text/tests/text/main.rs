mod encoders;
mod forms;
mod parser;
mod templates;
mod tokens;
mod tools;

use aloft_checkpoint::{Hub, Manifest};
use aloft_testkit::tiny;
use aloft_text::{LoadError, ModelText, Overrides};
use aloft_types::{ApiError, Conversation, Format, Message, Role, Source, TokenId};
use serde_json::{Value, json};

const CONTEXT: usize = 8192;

/// The tiny model's text, with some of its files replaced. A string is written as it is.
fn load(files: &[(&str, Value)]) -> Result<ModelText, LoadError> {
    load_with(files, Overrides::default())
}

fn load_with(files: &[(&str, Value)], overrides: Overrides<'_>) -> Result<ModelText, LoadError> {
    let folder = tiny::folder(&json!({}), 0);
    std::fs::create_dir(folder.path().join("additional_chat_templates")).unwrap();
    for (name, content) in files {
        std::fs::write(folder.path().join(name), content.as_str().map_or(content.to_string(), str::to_owned)).unwrap();
    }
    read_with(&Source::Folder(folder.path().into()), overrides)
}

fn read(source: &Source) -> Result<ModelText, LoadError> {
    read_with(source, Overrides::default())
}

fn read_with(source: &Source, overrides: Overrides<'_>) -> Result<ModelText, LoadError> {
    let manifest = Manifest::of(source, &Hub::from_env()).unwrap();
    ModelText::new(&manifest.text_origin, &manifest.text, overrides)
}

fn user(content: &str) -> Conversation {
    vec![Message::new(Role::User, content)].into()
}

fn encode(text: &ModelText, conversation: &Conversation) -> Result<Vec<TokenId>, ApiError> {
    text.encode_chat(conversation, &Format::Text, CONTEXT).map(|prompt| prompt.tokens)
}
