//! The `--config` option, and the registry that it names.

use std::path::{Path, PathBuf};

use aloft_ledger::Ledger;
use aloft_registry::{Model, Registry, Server, parse_source};

use crate::data_dir;

pub struct Config(pub Option<PathBuf>);

impl Config {
    pub fn path(&self) -> &Path {
        self.0.as_deref().unwrap_or(Path::new("models.toml"))
    }

    /// The registry's model of this name or alias, or else the one at this source.
    pub fn model(&self, text: &str) -> anyhow::Result<(Registry, Model)> {
        let registry = self.read_or_default(None)?;
        if registry.upstreams.iter().any(|upstream| upstream.name == text)
            || registry.splits.iter().any(|split| split.name == text)
        {
            anyhow::bail!("`{text}` is not a model that aloft runs itself\n  help: name one that has a `source`");
        }
        if let Some(adapter) = registry.adapters.iter().find(|adapter| adapter.settings.name == text) {
            anyhow::bail!("`{text}` is an adapter\n  help: name its base, `{}`", adapter.base);
        }
        let known = registry
            .models
            .iter()
            .find(|model| model.name == text || model.aliases.iter().any(|alias| alias == text))
            .cloned();
        let direct = || parse_source(text, Path::new("")).map(|source| Model::new(text.into(), source));
        Ok((registry, known.map_or_else(direct, Ok).map_err(|problem| anyhow::anyhow!("`{text}` {problem}"))?))
    }

    /// For the commands that need no model: `aloft serve --model` leaves them no file to read.
    pub fn read_or_default(&self, data_dir: Option<PathBuf>) -> anyhow::Result<Registry> {
        let absent = self.0.is_none() && !self.path().exists();
        let mut registry = if absent { Registry::default() } else { Registry::read(self.path())? };
        registry.server.data_dir = data_dir.unwrap_or(registry.server.data_dir);
        Ok(registry)
    }

    /// For the commands that an operator needs most when the file is broken. They need only to find its ledger or its gateway.
    pub fn read_or_salvage(&self, data_dir: Option<PathBuf>) -> anyhow::Result<Registry> {
        self.read_or_default(data_dir.clone()).or_else(|error| {
            let salvaged = self.salvage(data_dir);
            let Server { database, data_dir, .. } = &salvaged.server;
            if database.is_none() && !Ledger::exists(data_dir) && data_dir::gateway_url(data_dir).is_none() {
                return Err(error);
            }
            eprintln!("warning: {}", error.to_string().lines().next().unwrap_or_default());
            Ok(salvaged)
        })
    }

    pub fn salvage(&self, data_dir: Option<PathBuf>) -> Registry {
        let mut salvaged = Registry::salvage(self.path());
        salvaged.server.data_dir = data_dir.unwrap_or(salvaged.server.data_dir);
        salvaged
    }
}
