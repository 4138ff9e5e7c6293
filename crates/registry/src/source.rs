//! Telling a hub id from a folder or a file.

use std::path::{Path, PathBuf};

use aloft_types::Source;

use crate::Problem;

/// A folder or a file that exists under `base` wins over a hub id of the same spelling.
pub fn parse_source(text: &str, base: &Path) -> Result<Source, Problem> {
    let path = resolve_path(text, base);
    if path.is_dir() {
        return Ok(Source::Folder(path));
    }
    let is_gguf = text.to_lowercase().ends_with(".gguf");
    if path.is_file() {
        let problem =
            Problem::new("is a file").hint("name a .gguf file, or the folder that holds config.json and the weights");
        return if is_gguf { Ok(Source::Gguf(path)) } else { Err(problem) };
    }
    let id = text.trim_start_matches("https://").trim_start_matches("huggingface.co/").trim_start_matches("hf.co/");
    let parts: Vec<&str> = id.trim_end_matches("?download=true").trim_end_matches('/').split('/').collect();
    if text.starts_with(['.', '/', '~']) || (is_gguf && parts.len() < 3) {
        let kind = if is_gguf { "file" } else { "folder" };
        return Err(Problem::new(format!("names the {kind} {}, which does not exist", path.display())));
    }
    let (repo, revision, file) = match &parts[..] {
        [owner, name, "blob" | "resolve", revision, file @ ..] => ([*owner, *name].join("/"), *revision, file),
        _ => (parts[..parts.len().min(2)].join("/"), "main", &parts[parts.len().min(2)..]),
    };
    let gguf = Some(file.join("/")).filter(|file| !file.is_empty());
    if !is_plain_path(&parts.join("/")) || gguf.as_ref().is_some_and(|file| !file.to_lowercase().ends_with(".gguf")) {
        let hint = "write a hub id like \"HuggingFaceTB/SmolLM2-360M-Instruct\" or \"org/repo/file.gguf\", or a path like \"./my-model\"";
        return Err(Problem::new("is neither a hub id nor a folder that exists").hint(hint));
    }
    Ok(Source::Hub { repo, revision: revision.into(), gguf })
}

pub(crate) fn at_revision(source: Source, revision: String) -> Result<Source, Problem> {
    match source {
        Source::Hub { repo, gguf, .. } if is_plain_path(&revision) => Ok(Source::Hub { repo, revision, gguf }),
        Source::Hub { .. } => Err(Problem::new("must be a branch, a tag or a commit")),
        Source::Folder(_) | Source::Gguf(_) => Err(Problem::new("applies to a hub id, and this source is on disk")),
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
