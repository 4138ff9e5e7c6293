//! The tokenizer and the chat template that a GGUF file's metadata stands for.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use crate::error::needs_engine;
use crate::files::{TOKENIZER, TextFiles};

/// Values of `tokenizer.ggml.token_type`.
const NORMAL: u64 = 1;
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;

/// A file names one end token, and its chat template may end turns with another.
#[rustfmt::skip]
const TURN_ENDS: [&str; 11] = [
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<turn|>",
    "<|tool_response>", "<|return|>", "<|call|>",
];

/// Every way to cut a piece is tried, which takes the square of its length. SentencePiece's own default is 16 letters.
const MAX_PIECE_BYTES: usize = 256;

const PHI3_UNSTRIPPED: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

const CONTRACTIONS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";

pub fn files(metadata: &Value) -> Result<TextFiles, String> {
    let own = |key: &str| &metadata[format!("tokenizer.ggml.{key}")];
    let tokens: Vec<&str> =
        own("tokens").as_array().ok_or("it has no tokenizer")?.iter().filter_map(Value::as_str).collect();
    let kind = |id: usize| own("token_type")[id].as_u64().unwrap_or(NORMAL);
    let named =
        |name: &str| own(&format!("{name}_token_id")).as_u64().map(|id| id as usize).filter(|&id| id < tokens.len());
    let vocabulary: Map<String, Value> =
        tokens.iter().enumerate().rev().map(|(id, &token)| (token.into(), id.into())).collect();

    let pre = own("pre").as_str().unwrap_or("default");
    let (mut tokenizer, usually_has_bos) = match own("model").as_str().unwrap_or_default() {
        "gpt2" => {
            check_merges(own("merges"), &vocabulary)?;
            (byte_level(pre, own("merges"))?, ["llama-bpe", "llama3", "llama-v3", "tekken"].contains(&pre))
        }
        "llama" => {
            let pieces = (0..tokens.len()).filter(|&id| kind(id) == NORMAL);
            if pieces.clone().any(|id| tokens[id].len() > MAX_PIECE_BYTES) {
                return Err(format!("its tokenizer is damaged: a piece is over {MAX_PIECE_BYTES} bytes long"));
            }
            let scores = pieces.map(|id| (tokens[id], (own("scores")[id].as_f64().unwrap_or_default(), id))).collect();
            (sentencepiece(&scores, own("add_space_prefix") != false, named("unknown").map(|id| tokens[id])), true)
        }
        "gemma4" => (whole_text_merges(own("merges"), &vocabulary)?, true),
        other => return Err(needs_engine(&format!("it has a `{other:.64}` tokenizer"))),
    };
    tokenizer["model"]["vocab"] = vocabulary.into();
    // The file does not say which tokens swallow the white space after them, so llama.cpp goes by the model's name.
    let name = metadata["general.name"].as_str().unwrap_or_default().to_lowercase();
    let is_phi3 = name.contains("phi-3") || name.contains("phi3");
    let added = (0..tokens.len()).filter(|&id| [UNKNOWN, CONTROL, USER_DEFINED].contains(&kind(id))).map(|id| {
        json!({
            "id": id, "content": tokens[id], "special": kind(id) != USER_DEFINED,
            "normalized": false, "single_word": false, "lstrip": false,
            "rstrip": is_phi3 && !PHI3_UNSTRIPPED.contains(&tokens[id]),
        })
    });
    tokenizer["added_tokens"] = added.collect();
    if let Some(bos) = named("bos").filter(|_| own("add_bos_token").as_bool().unwrap_or(usually_has_bos)) {
        let template =
            json!([{ "SpecialToken": { "id": "bos", "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }]);
        let special = json!({ "bos": { "id": "bos", "ids": [bos], "tokens": [tokens[bos]] } });
        tokenizer["post_processor"] =
            json!({ "type": "TemplateProcessing", "single": template, "pair": template, "special_tokens": special });
    }

    let spelling = |name: &str| named(name).map(|id| tokens[id]);
    let templates = [("default", "tokenizer.chat_template"), ("tool_use", "tokenizer.chat_template.tool_use")];
    let template = match templates.map(|(name, key)| (name, &metadata[key])) {
        [(_, only), (_, Value::Null)] => only.clone(),
        both => both.map(|(name, template)| json!({ "name": name, "template": template })).into(),
    };
    let config = json!({ "chat_template": template, "bos_token": spelling("bos"), "eos_token": spelling("eos") });
    let turn_ends = (0..tokens.len()).filter(|&id| kind(id) != NORMAL && TURN_ENDS.contains(&tokens[id]));
    let ends = ["eos", "eot", "eom"].into_iter().filter_map(named).chain(turn_ends);
    let ends = json!({ "eos_token_id": ends.collect::<Value>() });
    let files = [(TOKENIZER, tokenizer), ("tokenizer_config.json", config), ("generation_config.json", ends)];
    Ok(files.into_iter().map(|(name, json)| (name, json.to_string())).collect())
}

/// The `tokenizers` crate panics on a merge that is longer than every token.
fn check_merges(merges: &Value, vocabulary: &Map<String, Value>) -> Result<(), String> {
    let mut merges = merges.as_array().into_iter().flatten().filter_map(Value::as_str);
    match merges.position(|merge| !merge.starts_with("#version") && !vocabulary.contains_key(&merge.replace(' ', ""))) {
        Some(index) => Err(format!("its tokenizer is damaged: merge {index} makes no token")),
        None => Ok(()),
    }
}

/// `pre` names the rule that splits text into words. The file does not hold the rule itself.
fn byte_level(pre: &str, merges: &Value) -> Result<Value, String> {
    let bytes = |own_rule: bool| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": own_rule });
    let split_by = |words: &str, digits: &str, letters: &str, after_symbols: &str| {
        let rule = format!(r"{words}|{digits}| ?[^\s{letters}\p{{N}}]+[{after_symbols}]*|\s*[\r\n]+|\s+(?!\S)|\s+");
        json!([{ "type": "Split", "pattern": { "Regex": rule }, "behavior": "Isolated", "invert": false }, bytes(false)])
    };
    let split = |words: &str, digits: &str, after_symbols: &str| split_by(words, digits, r"\p{L}", after_symbols);
    let words = format!(r"{CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+");
    let cased_words = |suffix: &str| {
        let lead = r"[^\r\n\p{L}\p{N}]?";
        let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
        let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
        format!("{lead}{upper}*{lower}+{suffix}|{lead}{upper}+{lower}*{suffix}")
    };
    let (steps, whole_words_first) = match pre {
        "default" | "gpt-2" | "phi-2" | "olmo" => (json!([bytes(true)]), false),
        "smollm" | "starcoder" | "refact" => {
            (json!([{ "type": "Digits", "individual_digits": true }, bytes(true)]), false)
        }
        "llama-bpe" | "llama3" | "llama-v3" | "smaug-bpe" | "dbrx" | "glm4" | "chatglm-bpe" => {
            (split(&words, r"\p{N}{1,3}", r"\r\n"), true)
        }
        "qwen2" | "deepseek-r1-qwen" => (split(&words, r"\p{N}", r"\r\n"), false),
        "qwen35" => {
            let words = format!(r"{CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?[\p{{L}}\p{{M}}]+");
            (split_by(&words, r"\p{N}", r"\p{L}\p{M}", r"\r\n"), false)
        }
        "tekken" => (split(&cased_words(""), r"\p{N}", r"\r\n/"), true),
        "gpt-4o" => (split(&cased_words(&format!("{CONTRACTIONS}?")), r"\p{N}{1,3}", r"\r\n/"), false),
        _ => return Err(needs_engine(&format!("its tokenizer splits words by the `{pre:.64}` rule"))),
    };
    Ok(json!({
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "decoder": bytes(true),
        "model": { "type": "BPE", "merges": merges.as_array().unwrap_or(&Vec::new()), "ignore_merges": whole_words_first },
    }))
}

/// Gemma 4 has SentencePiece's pieces, with their merges listed.
fn whole_text_merges(merges: &Value, vocabulary: &Map<String, Value>) -> Result<Value, String> {
    check_merges(merges, vocabulary)?;
    let mut tokenizer = sentencepiece(&HashMap::new(), false, None);
    tokenizer["model"]["merges"] = merges.as_array().cloned().unwrap_or_default().into();
    Ok(tokenizer)
}

/// SentencePiece joins the two neighbours that make the piece with the best score. So every way to cut a
/// piece in two is a merge, ranked by that piece's score and id.
fn sentencepiece(scores: &HashMap<&str, (f64, usize)>, space_prefix: bool, unknown: Option<&str>) -> Value {
    let mut merges = Vec::new();
    for (piece, &rank) in scores {
        let cuts = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
        merges.extend(
            cuts.filter(|(left, right)| scores.contains_key(left) && scores.contains_key(right)).map(|cut| (rank, cut)),
        );
    }
    merges.sort_by(|(a, first), (b, second)| b.0.total_cmp(&a.0).then((a.1, first).cmp(&(b.1, second))));
    let spaces = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": if space_prefix { "always" } else { "never" }, "split": false });
    let prefix = space_prefix.then(|| json!({ "type": "Prepend", "prepend": "▁" }));
    let replace = json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" });
    json!({
        "normalizer": { "type": "Sequence", "normalizers": prefix.into_iter().chain([replace]).collect::<Value>() },
        "decoder": { "type": "Sequence", "decoders": [spaces, { "type": "ByteFallback" }] },
        "model": {
            "type": "BPE", "merges": merges.into_iter().map(|(_, cut)| json!(cut)).collect::<Value>(),
            "byte_fallback": true, "fuse_unk": true, "unk_token": unknown,
        },
    })
}
