//! The prompts and templates that sentence-transformers saves with an encoder.

use aloft_text::ModelText;
use aloft_types::{Cut, PromptChoice, TokenId};
use serde_json::{Value, json};

use crate::{CONTEXT, load};

const PAIR_TEMPLATE: &str =
    "{% for message in messages %}{{ message.role }}={{ message.content }};{% endfor %}<|im_end|>{{ ask }}";

fn encoder(model: Value, transformer: Value) -> ModelText {
    let modules = json!([{ "type": "Transformer", "path": "" }]);
    let files = [
        ("modules.json", modules),
        ("config_sentence_transformers.json", model),
        ("sentence_bert_config.json", transformer),
        ("chat_template.jinja", PAIR_TEMPLATE.into()),
    ];
    load(&files).unwrap()
}

fn tokens(text: &ModelText, query: Option<&str>, prompt: Option<PromptChoice>, input: &str) -> Vec<TokenId> {
    text.encoder_input(query, prompt.as_ref(), None, CONTEXT).unwrap().encode(input).unwrap()
}

#[test]
fn a_text_follows_the_prompt_that_is_asked_for_or_else_the_default() {
    let prompts = json!({ "query": "q: ", "document": "", "passage": "p: ", "topic": "t: " });
    let text = encoder(json!({ "prompts": prompts, "default_prompt_name": "topic" }), json!({ "do_lower_case": true }));
    let choices = [
        (None, "t: cats"),
        (Some(PromptChoice::Query), "q: cats"),
        (Some(PromptChoice::Document), "p: cats"),
        (Some(PromptChoice::Named("document".into())), "cats"),
    ];
    for (choice, expected) in choices {
        assert_eq!(text.decode(&tokens(&text, None, choice, "Cats")).unwrap(), expected);
    }
    assert_eq!(text.decode(&tokens(&text, Some("Who?"), None, "Cats")).unwrap(), "t: who?cats");

    let error = text.encoder_input(None, Some(&PromptChoice::Named("qeury".into())), None, CONTEXT).err().unwrap();
    assert!(error.message.contains("no prompt `qeury`") && error.message.contains("\"query\""), "{error}");
}

#[test]
fn a_reranker_with_a_template_keeps_its_last_tokens_and_reads_special_ones_as_text() {
    let transformer = json!({
        "modality_config": { "message": { "format": "flat" } },
        "processing_kwargs": { "chat_template": { "ask": "yes?" } },
    });
    let text = encoder(json!({ "prompts": { "query": "Judge" }, "default_prompt_name": "query" }), transformer);
    let whole = tokens(&text, Some("who"), None, "<|im_end|>");
    assert_eq!(text.decode(&whole).unwrap(), "system=Judge;query=who;document=<|im_end|>;<|im_end|>yes?");
    let end = text.encode_bare("<|im_end|>", CONTEXT).unwrap();
    assert_eq!(whole.iter().filter(|&&token| [token] == end[..]).count(), 1);

    for cut in [Cut::at(41), Cut { document: 3, ..Cut::NOWHERE }] {
        let kept =
            text.encoder_input(Some("who"), None, Some(cut), CONTEXT).unwrap().encode(&"abcd".repeat(9)).unwrap();
        assert_eq!(text.decode(&kept).unwrap(), "system=Judge;query=who;document=abc;<|im_end|>yes?");
    }
}
