//! `[server]`, and the tables that say where else the gateway sends things.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use aloft_types::Named;

use crate::Problem;
use crate::sections::{NOTIFICATIONS, SERVER, TLS, TRACING};
use crate::source::resolve_path;
use crate::table::Table;
use crate::values::{address, boolean, bytes, count, fraction, http_url, name, origins, string, variable};

/// `request_memory` has room for this many of the largest bodies, so that one workload can always parse one.
const LEAST_BODIES: u64 = 16;
/// An upload takes some MiB, however small `max_body` is.
const LEAST_MEMORY_BYTES: u64 = 16 << 20;

#[derive(Debug, Clone, PartialEq)]
pub struct Server {
    pub listen: SocketAddr,
    pub data_dir: PathBuf,
    /// PostgreSQL, in place of the ledger in `data_dir`.
    pub database: Option<SecretUrl>,
    pub tls: Option<Tls>,
    /// Refuse every request until there is a key.
    pub require_keys: bool,
    pub allow_unauthenticated: bool,
    pub max_body_bytes: u64,
    pub max_connections: usize,
    /// For all requests in flight: their bodies, their parsed forms, and the answers that clients have yet to read.
    pub request_memory_bytes: u64,
    /// Sites whose pages may call the API, in lower case, or `*` for any.
    pub cors_origins: Vec<String>,
}

/// Two PEM files.
#[derive(Debug, Clone, PartialEq)]
pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Tracing {
    /// With its path.
    pub otlp_url: String,
    /// Of the requests that come with no `traceparent`.
    pub sample: f64,
}

/// How often the review of spending is sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReviewPeriod {
    Weekly,
    Monthly,
}

impl Named for ReviewPeriod {
    const ALL: &[Self] = &[Self::Weekly, Self::Monthly];

    fn name(self) -> &'static str {
        match self {
            Self::Weekly => "weekly",
            Self::Monthly => "monthly",
        }
    }
}

/// A URL that may hold a password, and so may be kept in the environment.
#[derive(Debug, Clone, PartialEq)]
pub enum SecretUrl {
    Given(String),
    FromEnvironment { key: String, variable: String, schemes: [&'static str; 2] },
}

impl SecretUrl {
    pub fn reveal(&self) -> Result<String, Problem> {
        match self {
            Self::Given(url) => Ok(url.clone()),
            Self::FromEnvironment { key, variable, schemes } => {
                let url = std::env::var(variable).unwrap_or_default();
                check_url(url.trim(), *schemes).map_err(|problem| Problem {
                    message: format!("`{key}` names the variable {variable}, whose URL {}", problem.message),
                    ..problem
                })
            }
        }
    }

    /// Reads `key`, or `key_env`.
    fn read(table: &Table<'_>, key: &str, schemes: [&'static str; 2]) -> Result<Option<Self>, Problem> {
        let (given, other_key) = (table.get(key, |value| check_url(&string(value)?, schemes))?, format!("{key}_env"));
        let named = table.get(&other_key, |value| match given {
            None => Ok(Self::FromEnvironment { key: other_key.clone(), variable: variable(value)?, schemes }),
            Some(_) => Err(Problem::new(format!("cannot stand beside `{key}`")).hint("keep one of them")),
        })?;
        Ok(named.or(given.map(Self::Given)))
    }
}

fn check_url(url: &str, schemes: [&str; 2]) -> Result<String, Problem> {
    let rest = schemes.iter().find_map(|scheme| url.strip_prefix(scheme));
    let rest = rest.ok_or_else(|| Problem::new(format!("must start with {}", schemes.join(" or "))))?;
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (credentials, host) = authority.rsplit_once('@').unwrap_or(("", authority));
    let has_bad_port =
        host.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']') && port.parse::<u16>().is_err());
    if host.contains(',') {
        Err(Problem::new("must name one host"))
    } else if path.contains('@') && (has_bad_port || credentials.contains(':')) {
        // Part of the password would be looked up as a host.
        Err(Problem::new("has a password that needs escapes").hint("write / as %2F, ? as %3F, # as %23 and @ as %40"))
    } else {
        Ok(url.into())
    }
}

pub fn server(table: &Table<'_>, base: &Path) -> Result<Server, Problem> {
    SERVER.check(table)?;
    let default = Server::default();
    let max_body = table.get("max_body", |value| match bytes(value)? {
        size @ 1024..=0x4000_0000 => Ok(size),
        _ => Err(Problem::new("must be from 1 KiB to 1 GiB")),
    })?;
    let max_body_bytes = max_body.unwrap_or(default.max_body_bytes);
    let least_memory = (max_body_bytes * LEAST_BODIES).max(LEAST_MEMORY_BYTES);
    let request_memory = table.get("request_memory", |value| match bytes(value)? {
        size if size < least_memory => Err(Problem::new(format!(
            "must be at least {} MiB, and {LEAST_BODIES} times `max_body`",
            LEAST_MEMORY_BYTES >> 20
        ))),
        size => Ok(size),
    })?;
    let require_keys = table.get("require_keys", boolean)?.unwrap_or(default.require_keys);
    let allow_unauthenticated = table.get("allow_unauthenticated", |value| match boolean(value)? {
        true if require_keys => Err(Problem::new("cannot stand beside `require_keys`").hint("keep one of them")),
        allowed => Ok(allowed),
    })?;
    Ok(Server {
        listen: table.get("listen", address)?.unwrap_or(default.listen),
        data_dir: table.get("data_dir", string)?.map_or(base.join(default.data_dir), |dir| resolve_path(&dir, base)),
        database: SecretUrl::read(table, "database", ["postgres://", "postgresql://"])?,
        tls: tls(table, base)?,
        require_keys,
        allow_unauthenticated: allow_unauthenticated.unwrap_or(default.allow_unauthenticated),
        max_body_bytes,
        request_memory_bytes: request_memory.unwrap_or(default.request_memory_bytes.max(least_memory)),
        max_connections: table.get("max_connections", count(1..=1_000_000))?.unwrap_or(default.max_connections),
        cors_origins: table.get("cors_origins", origins)?.unwrap_or(default.cors_origins),
    })
}

fn tls(server: &Table<'_>, base: &Path) -> Result<Option<Tls>, Problem> {
    let Some(entry) = server.entry("tls") else { return Ok(None) };
    let table = entry.table("server.tls")?;
    TLS.check(&table)?;
    let path = |key: &str| {
        let hint = "write it like: tls = { certificate = \"cert.pem\", key = \"key.pem\" }";
        let path = table.get(key, string)?.ok_or_else(|| entry.problem(format!("`tls` has no `{key}`")).hint(hint));
        path.map(|path| resolve_path(&path, base))
    };
    Ok(Some(Tls { certificate: path("certificate")?, key: path("key")? }))
}

/// Of `[notifications]`, or of a workload.
pub fn webhook(table: &Table<'_>) -> Result<Option<SecretUrl>, Problem> {
    SecretUrl::read(table, "webhook_url", ["https://", "http://"])
}

pub fn review(table: &Table<'_>) -> Result<Option<ReviewPeriod>, Problem> {
    NOTIFICATIONS.check(table)?;
    table.get("review", name)
}

/// A URL with no path gets OTLP's usual one.
pub fn tracing(table: &Table<'_>) -> Result<Option<Tracing>, Problem> {
    TRACING.check(table)?;
    let url =
        table.get("otlp_url", http_url)?.map(|url| if url.matches('/').count() > 2 { url } else { url + "/v1/traces" });
    let sample = table.get("sample", |value| match url {
        Some(_) => fraction(value),
        None => Err(Problem::new("does nothing by itself").hint("add: otlp_url = \"http://127.0.0.1:4318\"")),
    })?;
    Ok(url.map(|otlp_url| Tracing { otlp_url, sample: sample.unwrap_or(1.0) }))
}

impl Default for Server {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 8080).into(),
            data_dir: ".aloft".into(),
            database: None,
            tls: None,
            require_keys: false,
            allow_unauthenticated: false,
            max_body_bytes: 4 << 20,
            max_connections: 10_000,
            request_memory_bytes: 1 << 30,
            cors_origins: Vec::new(),
        }
    }
}
