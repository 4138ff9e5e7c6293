//! Reading the text and the images of a message, in Responses and in Messages.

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
    if !content.value.is_array() {
        return Ok(Message::new(role, content.text()?));
    }
    let part = |part: Field<'_>| match part.value["type"].as_str() {
        Some("image") if images == Images::Kept => anthropic_image(part),
        Some("input_image") if images == Images::Kept => responses_image(part),
        Some("document" | "input_file" | "input_audio") if images == Images::Kept => {
            Err(part.unsupported("this route reads text and images, not audio or files"))
        }
        _ => part.text_part().map(ContentPart::Text),
    };
    Ok(Message::of_parts(role, content.list(part)?))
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
