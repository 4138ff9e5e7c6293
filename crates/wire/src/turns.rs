//! Arranging the messages of Responses and of Messages into the turns that every chat template takes.

use aloft_types::{Message, Role};

/// Neighbours of one role become one turn, since many templates insist that roles alternate.
pub fn arrange(messages: impl IntoIterator<Item = Message>) -> Vec<Message> {
    let mut turns: Vec<Message> = Vec::new();
    for mut message in messages {
        let has_begun = turns.last().is_some_and(|last| last.role != Role::System);
        if message.role == Role::System && has_begun {
            message = as_user(message);
        }
        match turns.last_mut().filter(|last| last.role == message.role && last.role != Role::Tool) {
            Some(last) => last.merge(message),
            None => turns.push(message),
        }
    }
    turns
}

/// Many templates refuse a later system message or drop it. Others move it to the top, which defeats the prefix cache.
fn as_user(system: Message) -> Message {
    Message { role: Role::User, content: format!("<system>\n{}\n</system>", system.content), ..system }
}
