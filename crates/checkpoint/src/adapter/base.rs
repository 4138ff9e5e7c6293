//! Whether an adapter names the model that it is put on. Shapes cannot tell a base model from its fine-tunes.

use std::path::Path;

use aloft_types::Source;

use crate::manifest::cached_digest;
use crate::tensors::weight_files;

/// Words that publishers add to the name of a quantized copy.
#[rustfmt::skip]
const COPY_WORDS: [&str; 17] = [
    "unsloth", "bnb", "4bit", "8bit", "awq", "gptq", "gguf", "fp8", "bf16", "int4", "int8", "dynamic", "quantized", "w4a16",
    "w8a8", "meta", "hf",
];

/// False only where the two are known to differ. `named` is what the adapter's config says.
pub fn may_be_same(named: &str, base: &Source) -> bool {
    match (hub_name(named), base) {
        (Some(name), Source::Hub { repo, .. }) => hub_name(repo).is_none_or(|own| essence(own) == essence(name)),
        (_, Source::Folder(folder)) => match folder.to_str().and_then(cached_name).zip(hub_name(named)) {
            Some((own, name)) => essence(own) == essence(name),
            None => {
                // A relative path is from wherever the adapter was trained.
                let theirs = Some(Path::new(named)).filter(|path| path.is_absolute()).and_then(first_digest);
                theirs.is_none_or(|theirs| first_digest(folder).is_none_or(|own| theirs == own))
            }
        },
        _ => true,
    }
}

/// The name of a model on the hub, without its owner.
fn hub_name(text: &str) -> Option<&str> {
    let is_id =
        |(owner, name): &(&str, &str)| !owner.is_empty() && !owner.starts_with(['.', '~']) && !name.contains('/');
    cached_name(text).or(text.split_once('/').filter(is_id).map(|(_, name)| name))
}

/// Likewise, from a path into the hub's cache.
fn cached_name(path: &str) -> Option<&str> {
    path.split('/').find_map(|part| Some(part.strip_prefix("models--")?.split_once("--")?.1))
}

fn essence(name: &str) -> Vec<String> {
    let words = name.split(['-', '_', '.']).map(str::to_lowercase);
    words.filter(|word| !COPY_WORDS.contains(&word.as_str())).collect()
}

/// `None` if the folder has no weights in one file. A sharded model's index is the same for all its fine-tunes.
fn first_digest(folder: &Path) -> Option<String> {
    let path = weight_files(folder);
    let name = path.file_name()?.to_str().filter(|name| !name.ends_with(".json"))?;
    cached_digest(folder, name).ok().map(|file| file.digest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_the_same_model_and_a_fine_tune_is_not() {
        let base = Source::Hub { repo: "meta-llama/Llama-3.1-8B-Instruct".into(), revision: "main".into(), gguf: None };
        for (named, is_same) in [
            ("unsloth/meta-llama-3.1-8b-instruct-unsloth-bnb-4bit", true),
            ("/cache/hub/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/0e9e39f", true),
            ("/mnt/training/base", true),
            ("meta-llama/Llama-3.1-8B", false),
            ("/cache/hub/models--meta-llama--Meta-Llama-3-8B-Instruct/snapshots/5f0b02c", false),
        ] {
            assert_eq!(may_be_same(named, &base), is_same, "{named}");
        }
    }
}
