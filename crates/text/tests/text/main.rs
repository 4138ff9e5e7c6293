mod templates;
mod tokens;

use aloft_checkpoint::{Hub, Manifest};
use aloft_testkit::tiny;
use aloft_text::{LoadError, ModelText};
use aloft_types::{Conversation, Message, Role, Source};
use serde_json::{Value, json};

const CONTEXT: usize = 8192;

/// The tiny model's text, with some of its files replaced. A string is written as it is.
fn load(files: &[(&str, Value)]) -> Result<ModelText, LoadError> {
    let folder = tiny::folder(&json!({}), 0);
    for (name, content) in files {
        std::fs::write(folder.path().join(name), content.as_str().map_or(content.to_string(), str::to_owned)).unwrap();
    }
    read(&Source::Folder(folder.path().into()))
}

fn read(source: &Source) -> Result<ModelText, LoadError> {
    let manifest = Manifest::of(source, &Hub::from_env()).unwrap();
    ModelText::new(&manifest.text_origin, &manifest.text)
}

fn user(content: &str) -> Conversation {
    Conversation { messages: vec![Message::new(Role::User, content)], tools: Vec::new() }
}
