//! Reading the text and the images of a message or of a tool's result.

use aloft_types::{ApiError, ContentPart, Message, Role};

use crate::field::Field;

/// Whether the model that is to answer may be able to see.
#[derive(Clone, Copy, PartialEq)]
pub enum Images {
    Refused,
    Kept,
}

/// `content` is a string or a list of parts.
pub fn message(role: Role, content: Field<'_>, images: Images) -> Result<Message, ApiError> {
    read(role, content, |own| part(own, images))
}

/// What the model cannot read becomes a note. An agent does not choose what a tool returns, and a 400 would end its run.
pub fn tool_result(content: Field<'_>, images: Images) -> Result<Message, ApiError> {
    read(Role::Tool, content, |own| {
        let text = match own.value["type"].as_str() {
            Some("image" | "input_image" | "image_url") if images == Images::Refused => left_out("An image"),
            Some("document") if own.value["source"]["type"] == "text" => own.get("source").get("data").string()?,
            Some("document" | "input_file" | "file" | "input_audio") => left_out("A file"),
            Some("search_result") => {
                let (title, source) = (own.get("title").string()?, own.get("source").string()?);
                format!("{title} ({source})\n{}", own.get("content").text()?)
            }
            Some("tool_reference") => available_tools(&[own.get("tool_name").string()?]),
            _ => return part(own, images),
        };
        Ok(ContentPart::Text(text))
    })
}

pub fn left_out(what: &str) -> String {
    format!("[{what} was left out here, because this model cannot read it.]")
}

/// The result of a search for tools. Their definitions are with the other tools'.
pub fn available_tools(names: &[String]) -> String {
    if names.is_empty() { "No tool was found.".into() } else { format!("You can now call: {}", names.join(", ")) }
}

fn read(
    role: Role,
    content: Field<'_>,
    part: impl Fn(Field<'_>) -> Result<ContentPart, ApiError>,
) -> Result<Message, ApiError> {
    if content.value.is_array() {
        Ok(Message::of_parts(role, content.list(part)?))
    } else {
        Ok(Message::new(role, content.text()?))
    }
}

fn part(part: Field<'_>, images: Images) -> Result<ContentPart, ApiError> {
    match part.value["type"].as_str() {
        Some("image") if images == Images::Kept => anthropic_image(part),
        Some("input_image") if images == Images::Kept => responses_image(part),
        Some("document" | "input_file" | "input_audio") if images == Images::Kept => {
            Err(part.unsupported("this route reads text and images, not audio or files"))
        }
        _ => part.text_part().map(ContentPart::Text),
    }
}

pub fn anthropic_image(block: Field<'_>) -> Result<ContentPart, ApiError> {
    let source = block.get("source");
    source.object()?;
    let url = match source.get("type").one_of(&["base64", "url"])? {
        "url" => source.get("url").string()?,
        _ => {
            let media_type =
                source.get("media_type").one_of(&["image/jpeg", "image/png", "image/gif", "image/webp"])?;
            format!("data:{media_type};base64,{}", source.get("data").string()?)
        }
    };
    Ok(ContentPart::Image { url, detail: None })
}

fn responses_image(part: Field<'_>) -> Result<ContentPart, ApiError> {
    part.refuse("file_id", "aloft stores no images; put a data URL in `image_url`")?;
    let detail = part.optional("detail", |detail| detail.string())?;
    Ok(ContentPart::Image { url: part.get("image_url").string()?, detail })
}
