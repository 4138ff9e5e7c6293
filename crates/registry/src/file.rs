//! Reads the file, and applies the rules that span its tables.

use std::path::{Path, PathBuf};
use std::time::Duration;

use toml::de::DeTable;

use crate::models::assign_engines;
use crate::names::{Names, names};
use crate::pools::{fleet, pools};
use crate::sections::{CACHE, LEDGER, TOP};
use crate::server::{server, tracing, webhook};
use crate::storage::{batches, responses, shared_storage};
use crate::table::Table;
use crate::values::{boolean, bytes, duration};
use crate::workloads::{missing_price, workloads};
use crate::{Cache, Error, Problem, Registry, Server, source};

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
}

/// The data_dir of a file that may not parse: as a line that sets it says, or else the default.
pub fn guess_data_dir(path: &Path) -> PathBuf {
    let setting = |line: &str| {
        let table = toml::de::DeTable::parse(line).ok()?;
        Some(table.get_ref().get("data_dir")?.get_ref().as_str()?.trim().to_owned())
    };
    let base = path.parent().unwrap_or(Path::new(""));
    let text = read_text(path).unwrap_or_default();
    text.lines().find_map(setting).map_or(base.join(Server::default().data_dir), |dir| source::resolve_path(&dir, base))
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
    Ok(Registry {
        server,
        cache,
        models,
        adapters,
        upstreams,
        splits,
        workloads: workloads(&top.table("workloads", "workloads.NAME")?, missing_price.as_deref())?,
        retention: retention(&ledger)?,
        journal: ledger.get("journal", boolean)?,
        shared_storage: shared_storage(&ledger)?,
        webhook: webhook(&top.table("notifications", "notifications")?)?,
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
