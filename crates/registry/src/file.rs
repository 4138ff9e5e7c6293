//! Reads the file, and applies the rules that span its tables.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use toml::de::DeTable;

use crate::models::assign_engines;
use crate::names::{Names, names};
use crate::pools::{fleet, pools};
use crate::sections::{CACHE, LEDGER, TOP};
use crate::server::{review, server, tracing, webhook};
use crate::storage::{batches, responses, shared_storage};
use crate::table::Table;
use crate::values::{boolean, bytes, duration};
use crate::workloads::{missing_price, workloads};
use crate::{Cache, Entries, Error, Problem, Registry};

const MAX_FILE_BYTES: u64 = 1 << 20;

impl Registry {
    /// Relative paths in the file start from the file's folder.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let text = read_text(path).map_err(|problem| Error::new(path, "", problem))?;
        Self::parse(&text, path)
    }

    pub fn parse(text: &str, path: &Path) -> Result<Self, Error> {
        let text = text.trim_start_matches('\u{feff}');
        registry(text, path.parent().unwrap_or(Path::new(""))).map_err(|problem| Error::new(path, text, problem))
    }

    /// For a file that is refused: every default, but for the lines that say where its ledger and its gateway are.
    pub fn salvage(path: &Path) -> Self {
        let (base, text) = (path.parent().unwrap_or(Path::new("")), read_text(path).unwrap_or_default());
        let mut salvaged = Self::default();
        salvaged.server.data_dir = base.join(&salvaged.server.data_dir);
        for line in text.trim_start_matches('\u{feff}').lines() {
            let Ok(document) = DeTable::parse(line) else { continue };
            let top = Table::new(document.get_ref());
            let mut tables = [top.table("server", ""), top.table("fleet", ""), Ok(top)].map(Result::unwrap_or_default);
            for table in &mut tables {
                table.entries.retain(|entry| {
                    ["data_dir", "database", "database_env", "listen", "join_url"].contains(&entry.key)
                });
                let has = |key: &str| table.entry(key).is_some();
                if let Ok(found) = server(table, base) {
                    salvaged.server.database = found.database.or(salvaged.server.database);
                    salvaged.server.listen = if has("listen") { found.listen } else { salvaged.server.listen };
                    salvaged.server.data_dir = if has("data_dir") { found.data_dir } else { salvaged.server.data_dir };
                } else if let Ok(found) = fleet(table, &[]) {
                    salvaged.fleet = found;
                }
            }
        }
        salvaged
    }
}

/// Follows a symbolic link anew each time.
pub fn read_text(path: &Path) -> Result<String, Problem> {
    use std::io::Read;

    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if let Err(error) = read {
        let hint = "name a registry with --config, or serve one model without any: aloft serve --model HuggingFaceTB/SmolLM2-360M-Instruct";
        return Err(Problem::new(format!("cannot be read: {error}")).hint(hint));
    }
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Problem::new("is larger than 1 MiB, which no registry is"));
    }
    if bytes.contains(&0) {
        return Err(Problem::new("is UTF-16, or not text at all").hint("save it as UTF-8"));
    }
    String::from_utf8(bytes).map_err(|error| {
        let line = error.as_bytes()[..error.utf8_error().valid_up_to()].split(|&byte| byte == b'\n').count();
        Problem::new(format!("is not UTF-8 on line {line}")).hint("save it as UTF-8")
    })
}

fn registry(text: &str, base: &Path) -> Result<Registry, Problem> {
    let document = DeTable::parse(text).map_err(|error| syntax_problem(text, &error))?;
    let top = Table::new(document.get_ref());
    TOP.check(&top)?;
    let pool_tables = top.table("pools", "pools.NAME")?;
    let mut pools = pools(&pool_tables, base)?;
    let server = server(&top.table("server", "server")?, base)?;
    let cache = cache(&top.table("cache", "cache")?)?;
    let Names { mut models, adapters, upstreams, splits } = names(&top.table("models", "models.NAME")?, &pools, base)?;
    assign_engines(&pool_tables, &mut pools, &mut models, base)?;
    let missing_price = missing_price(&pools, !models.is_empty(), &upstreams);
    let ledger = top.table("ledger", "ledger")?;
    let (workload_tables, notifications) =
        (top.table("workloads", "workloads.NAME")?, top.table("notifications", "notifications")?);
    let hosted = models
        .iter()
        .chain(adapters.iter().map(|adapter| &adapter.settings))
        .map(|model| (&model.name, &model.aliases));
    let named = hosted
        .chain(upstreams.iter().map(|own| (&own.name, &own.aliases)))
        .chain(splits.iter().map(|own| (&own.name, &own.aliases)));
    let names: Vec<(&str, &str)> = named
        .flat_map(|(name, aliases)| aliases.iter().chain([name]).map(move |written| (&**written, &**name)))
        .collect();
    let workloads = workloads(&workload_tables, missing_price.as_deref(), &names)?;
    let mut workload_webhooks = BTreeMap::new();
    for entry in &workload_tables.entries {
        workload_webhooks.extend(webhook(&entry.table("workloads.NAME")?)?.map(|url| (entry.key.to_owned(), url)));
    }
    Ok(Registry {
        server,
        cache,
        models,
        adapters,
        upstreams,
        splits,
        workloads,
        workload_webhooks,
        entries: Entries::of(document.get_ref()),
        retention: retention(&ledger)?,
        journal: ledger.get("journal", boolean)?,
        shared_storage: shared_storage(&ledger)?,
        review: review(&notifications)?,
        webhook: webhook(&notifications)?,
        tracing: tracing(&top.table("tracing", "tracing")?)?,
        fleet: fleet(&top.table("fleet", "fleet")?, &pools)?,
        responses: responses(&top.table("responses", "responses")?)?,
        batches: batches(&top.table("batches", "batches")?)?,
        pools,
    })
}

fn cache(table: &Table<'_>) -> Result<Cache, Problem> {
    CACHE.check(table)?;
    let default = Cache::default();
    Ok(Cache {
        bytes: table.get("size", bytes)?.unwrap_or(default.bytes),
        ttl: table.get("ttl", duration)?.unwrap_or(default.ttl),
    })
}

fn retention(table: &Table<'_>) -> Result<Duration, Problem> {
    LEDGER.check(table)?;
    Ok(table.get("retention", duration)?.unwrap_or(Registry::default().retention))
}

fn syntax_problem(text: &str, error: &toml::de::Error) -> Problem {
    let span = error.span().unwrap_or(0..0);
    let line_start = text[..text.floor_char_boundary(span.start)].rfind('\n').map_or(0, |newline| newline + 1);
    let line = text[line_start..].lines().next().unwrap_or("");
    let hint = if line.contains(['“', '”', '‘', '’']) {
        "use straight quotes: \""
    } else if line.contains(|letter: char| letter.is_whitespace() && !letter.is_ascii()) {
        "this line has a no-break space; type a plain one"
    } else if text.contains('\r') && !text.contains('\n') {
        "save the file with LF or CRLF line endings"
    } else if error.message().contains("duplicate") {
        "a key or a table may be given only once"
    } else if line.trim_start().starts_with('[') {
        "a name with spaces, dots or slashes needs quotes: [models.\"my/model\"]"
    } else if line.contains('\\') {
        "write a backslash twice, or put the text in single quotes"
    } else {
        "each line is `key = value`; text, sizes and times go in double quotes, and decimals take a point"
    };
    Problem::new(format!("invalid TOML: {}", error.message())).at(span).hint(hint)
}
