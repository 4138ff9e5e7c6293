//! Each table of the file, and the rules that span tables.

use std::path::Path;
use std::time::Duration;

use toml::de::DeTable;

use crate::models::{MODEL, SLO};
use crate::names::{Names, names};
use crate::pools::{FLEET, POOL, fleet, pools};
use crate::providers::{COMMAND, EC2, KUBERNETES};
use crate::server::{NOTIFICATIONS, SERVER, TLS, TRACING, server, tracing, webhook};
use crate::source::is_plain_path;
use crate::storage::{BATCHES, RESPONSES, batches, responses};
use crate::table::{Entry, Table, suggest};
use crate::upstreams::{UPSTREAM, UPSTREAM_MODEL};
use crate::values::{bytes, duration};
use crate::workloads::{BUDGET, LIMITS, WORKLOAD, workloads};
use crate::{Cache, Problem, Registry};

pub const MAX_NAME_BYTES: usize = 256;

pub struct Section {
    pub header: &'static str,
    pub keys: &'static [&'static str],
}

const TOP: Section = Section {
    header: "this file",
    keys: &[
        "server",
        "cache",
        "models",
        "pools",
        "fleet",
        "workloads",
        "ledger",
        "notifications",
        "tracing",
        "responses",
        "batches",
    ],
};
const CACHE: Section = Section { header: "[cache]", keys: &["size", "ttl"] };
const LEDGER: Section = Section { header: "[ledger]", keys: &["retention"] };

/// vLLM's and LiteLLM's names for our keys.
const OTHER_NAMES: [(&str, &str); 10] = [
    ("model", "source"),
    ("max_model_len", "context"),
    ("dtype", "precision"),
    ("quantization", "precision"),
    ("max_num_seqs", "batch_sequences"),
    ("max_num_batched_tokens", "batch_tokens"),
    ("api_base", "url"),
    ("api_key", "api_key_env"),
    ("rpm", "requests_per_minute"),
    ("tpm", "tokens_per_minute"),
];

pub fn registry(text: &str, base: &Path) -> Result<Registry, Problem> {
    let document = DeTable::parse(text).map_err(|error| syntax_problem(text, &error))?;
    let top = Table::new(document.get_ref());
    TOP.check(&top)?;
    let pools = pools(&top.table("pools", "pools.NAME")?, base)?;
    let (server, cache) = (server(&top.table("server", "server")?, base)?, cache(&top.table("cache", "cache")?)?);
    let Names { models, upstreams, splits } = names(&top.table("models", "models.NAME")?, &pools, base)?;
    let has_price =
        pools.iter().any(|pool| pool.rate.is_some()) || upstreams.iter().any(|upstream| upstream.price.is_some());
    Ok(Registry {
        server,
        cache,
        models,
        upstreams,
        splits,
        workloads: workloads(&top.table("workloads", "workloads.NAME")?, (!has_price).then(|| &pools[0]))?,
        retention: retention(&top.table("ledger", "ledger")?)?,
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

/// The name of a pool or a workload goes into headers, URLs and commands as it is.
pub fn check_name(entry: &Entry<'_>) -> Result<(), Problem> {
    if !is_plain_path(entry.key) || entry.key.contains('/') || entry.key.len() > MAX_NAME_BYTES {
        return Err(entry.problem("this name may hold only letters, digits, `.`, `_` and `-`"));
    }
    Ok(())
}

impl Section {
    /// The table `[parent.NAME]`.
    pub fn open<'a>(&self, entry: &Entry<'a>, parent: &str) -> Result<Table<'a>, Problem> {
        let table = entry.table(&format!("{parent}.NAME"))?;
        if let Some(rest) = self.rest_of_dotted_name(&table) {
            let name = format!("{}.{rest}", entry.key);
            let problem = entry.problem(format!("TOML reads the dot in `{name}` as a table within a table"));
            return Err(problem.hint(format!("quote the name: [{parent}.\"{name}\"]")));
        }
        self.check(&table).map(|()| table)
    }

    /// The rest of a name that its dots split into tables, with this section's keys in the last.
    fn rest_of_dotted_name(&self, table: &Table<'_>) -> Option<String> {
        table.entries.iter().filter(|entry| !self.keys.contains(&entry.key)).find_map(|entry| {
            let inner = entry.table("").ok()?;
            let holds_settings = inner.entries.iter().any(|entry| self.keys.contains(&entry.key));
            let deeper = self.rest_of_dotted_name(&inner).map(|rest| format!("{}.{rest}", entry.key));
            deeper.or(holds_settings.then(|| entry.key.to_owned()))
        })
    }

    pub fn check(&self, table: &Table<'_>) -> Result<(), Problem> {
        let Some(stray) = table.entries.iter().find(|entry| !self.keys.contains(&entry.key)) else { return Ok(()) };
        let hint = match [
            SERVER,
            CACHE,
            LEDGER,
            NOTIFICATIONS,
            MODEL,
            SLO,
            POOL,
            COMMAND,
            FLEET,
            WORKLOAD,
            BUDGET,
            LIMITS,
            UPSTREAM_MODEL,
            BATCHES,
            RESPONSES,
            KUBERNETES,
            EC2,
            TLS,
            TRACING,
        ]
        .iter()
        // Its keys, such as `model`, would be a poor guess anywhere else.
        .chain((self.keys == UPSTREAM_MODEL.keys).then_some(&UPSTREAM))
        .find(|section| section.keys.contains(&stray.key))
        {
            Some(section) if section.header == MODEL.header && self.keys.contains(&"aliases") => {
                "it is for a model that aloft runs itself, from a `source`".into()
            }
            Some(section) => format!("it belongs under {}", section.header),
            None => match OTHER_NAMES.iter().find(|(theirs, ours)| *theirs == stray.key && self.keys.contains(ours)) {
                Some((_, ours)) => format!("aloft calls it `{ours}`"),
                None => suggest(stray.key, self.keys),
            },
        };
        Err(stray.problem(format!("unknown key `{}` in {}", stray.key, self.header)).hint(hint))
    }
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
