//! Telling a hub id from a folder.

use std::path::{Path, PathBuf};

use aloft_types::Source;

use crate::Problem;

/// A folder that exists under `base` wins over a hub id of the same spelling.
pub fn parse_source(text: &str, base: &Path) -> Result<Source, Problem> {
    let path = resolve_path(text, base);
    if path.is_dir() {
        return Ok(Source::Folder(path));
    }
    if text.to_lowercase().ends_with(".gguf") {
        return Err(Problem::new("is a GGUF file, which aloft does not read")
            .hint("name the model's safetensors folder or hub id"));
    }
    if path.is_file() {
        return Err(Problem::new("is a file").hint("name the folder that holds config.json and the weights"));
    }
    if text.starts_with(['.', '/', '~']) {
        return Err(Problem::new(format!("names the folder {}, which does not exist", path.display())));
    }
    let repo = text.trim_start_matches("https://huggingface.co/").trim_end_matches('/');
    if repo.split('/').count() > 2 || !is_plain_path(repo) {
        let hint = "write a hub id like \"HuggingFaceTB/SmolLM2-360M-Instruct\", or a path like \"./my-model\"";
        return Err(Problem::new("is neither a hub id nor a folder that exists").hint(hint));
    }
    Ok(Source::Hub { repo: repo.to_owned(), revision: "main".into() })
}

pub(crate) fn at_revision(source: Source, revision: String) -> Result<Source, Problem> {
    match source {
        Source::Hub { repo, .. } if is_plain_path(&revision) => Ok(Source::Hub { repo, revision }),
        Source::Hub { .. } => Err(Problem::new("must be a branch, a tag or a commit")),
        Source::Folder(_) => Err(Problem::new("applies to a hub id, and this source is a folder")),
    }
}

pub(crate) fn resolve_path(text: &str, base: &Path) -> PathBuf {
    match (text.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => base.join(text),
    }
}

/// Safe within a URL, a header and the cache's folders.
pub(crate) fn is_plain_path(text: &str) -> bool {
    text.split('/').all(|part| {
        part.starts_with(|first| first != '.')
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
    })
}
