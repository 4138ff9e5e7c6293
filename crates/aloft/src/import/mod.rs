//! `aloft import`.

mod deployment;
mod litellm;
mod settings;

use std::io::{IsTerminal, stdout};
use std::path::{Path, PathBuf};

use aloft_registry::{Registry, read_text};
use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};
use serde_saphyr::options::DuplicateKeyPolicy;

use crate::output::{self, printable};

#[derive(clap::Subcommand)]
pub enum Source {
    /// Print a models.toml for a LiteLLM proxy's config, and list what did not carry over
    Litellm {
        /// Its config.yaml
        file: PathBuf,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(Source::Litellm { file, json }: &Source) -> Result<()> {
    let text = read_text(file).map_err(|problem| anyhow!("{} {}", file.display(), problem.message))?;
    // LiteLLM's own parser lets the later of two equal keys win.
    let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
    let documents: Vec<Value> =
        serde_saphyr::from_str_multiple_with_options(text.trim_start_matches('\u{feff}'), options).map_err(
            |error| {
                // The rest quotes the file, which may hold a key.
                let error = error.to_string();
                anyhow!(
                    "{} is not valid YAML: {}",
                    file.display(),
                    error.lines().next().unwrap_or_default().trim_start_matches("error: ")
                )
            },
        )?;
    let mut documents = documents.into_iter().filter(|document| !document.is_null());
    let config = documents.next().unwrap_or_default();
    ensure!(documents.next().is_none(), "{} has several YAML documents, and a LiteLLM config is one", file.display());
    let (document, left_out) = litellm::convert(config).with_context(|| file.display().to_string())?;
    let registry = document.to_string();
    Registry::parse(&registry, Path::new("models.toml")).context("the result is not a valid registry")?;
    if *json {
        return Ok(output::print_json(&json!({ "models_toml": registry, "not_carried_over": left_out }))?);
    }
    let notes: String = left_out.iter().map(|note| format!("# - {}\n", printable(note))).collect();
    let notes = if notes.is_empty() { notes } else { format!("\n# Not carried over:\n{notes}") };
    if !stdout().is_terminal() {
        eprint!("{}", notes.replace("\n# ", "\n").trim_start());
    }
    Ok(output::print(&(registry + &notes))?)
}
