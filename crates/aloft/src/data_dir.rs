//! The folder that holds the admin key, the journal, and the ledger unless that is in PostgreSQL.
//!
//! Whoever changes keys or budgets holds its lock: a gateway for as long as it runs, or a command
//! for a moment. A gateway leaves its address in the lock file, so that commands can ask it instead.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use aloft_ledger::Ledger;
use aloft_registry::Server;
use anyhow::{Context, Result, anyhow, bail, ensure};

const LOCK_FILE: &str = "gateway.lock";
const ADMIN_KEY_FILE: &str = "admin.key";
/// It is there once a gateway has required keys, whatever becomes of the ledger that has them.
const HAD_KEYS_FILE: &str = "keys.required";
/// It is there once a gateway has gone on in PostgreSQL from the SQLite ledger, which is then out of date.
const MOVED_FILE: &str = "ledger.moved";
const MIN_ADMIN_KEY_BYTES: usize = 16;
/// For a command that has the lock, or a gateway that has not yet left its address.
const LOCK_WAIT: Duration = Duration::from_secs(10);

pub struct DataDir {
    path: PathBuf,
    lock: File,
}

impl DataDir {
    /// `None` if a gateway is running on it.
    pub fn claim(path: &Path) -> Result<Option<Self>> {
        let unusable = || format!("cannot use {} as the data_dir", path.display());
        DirBuilder::new().recursive(true).mode(0o700).create(path).with_context(unusable)?;
        let lock = File::options().create(true).append(true).open(path.join(LOCK_FILE)).with_context(unusable)?;
        let started = Instant::now();
        loop {
            match lock.try_lock() {
                // The address of a gateway that has ended goes with it.
                Ok(()) => {
                    return lock.set_len(0).map(|()| Some(Self { path: path.to_owned(), lock })).with_context(unusable);
                }
                Err(TryLockError::WouldBlock) if gateway_url(path).is_some() => return Ok(None),
                Err(TryLockError::WouldBlock) if started.elapsed() < LOCK_WAIT => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                Err(error) => return Err(error).with_context(unusable),
            }
        }
    }

    pub fn announce(&self, address: SocketAddr) -> Result<()> {
        Ok((&self.lock).write_all(reachable(address).as_bytes())?)
    }

    /// Unless the environment has one, it is made on first use, for its owner's eyes only.
    pub fn admin_key(&self) -> Result<String> {
        if let Some(key) = key_from("ALOFT_ADMIN_KEY")? {
            return Ok(key);
        }
        let path = self.path.join(ADMIN_KEY_FILE);
        if fs::metadata(&path).map_or(true, |file| file.len() == 0) {
            let key = aloft_gateway::new_secret("aloft-admin-")?;
            let file = File::options().create(true).append(true).mode(0o600).open(&path);
            file.and_then(|mut file| file.write_all(format!("{key}\n").as_bytes()))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        read_admin_key(&self.path)
    }
}

/// The URL at which this machine reaches a gateway that listens on `address`.
pub fn reachable(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { IpAddr::from(Ipv4Addr::LOCALHOST) } else { Ipv6Addr::LOCALHOST.into() });
    }
    format!("http://{address}")
}

/// `None` if no gateway is running on it.
pub fn running_gateway(data_dir: &Path) -> Result<Option<String>> {
    let is_running = data_dir.join(LOCK_FILE).exists() && DataDir::claim(data_dir)?.is_none();
    Ok(is_running.then(|| gateway_url(data_dir)).flatten())
}

/// That of the latest gateway, which may have ended.
pub fn gateway_url(data_dir: &Path) -> Option<String> {
    fs::read_to_string(data_dir.join(LOCK_FILE)).ok().filter(|url| !url.is_empty())
}

pub fn read_admin_key(data_dir: &Path) -> Result<String> {
    let path = data_dir.join(ADMIN_KEY_FILE);
    let text =
        fs::read_to_string(&path).with_context(|| format!("cannot read the admin key from {}", path.display()))?;
    match text.trim_start_matches('\u{feff}').trim() {
        key if is_strong(key) => Ok(key.to_owned()),
        _ => bail!(
            "{} must hold one key of {MIN_ADMIN_KEY_BYTES} or more ASCII characters\n  help: delete it to get a new one",
            path.display()
        ),
    }
}

/// A key that a gateway is to accept.
pub fn key_from(name: &str) -> Result<Option<String>> {
    match crate::variable(name) {
        Some(key) if !is_strong(&key) => {
            bail!("{name} must be {MIN_ADMIN_KEY_BYTES} or more ASCII characters, with no spaces")
        }
        key => Ok(key),
    }
}

fn is_strong(key: &str) -> bool {
    key.len() >= MIN_ADMIN_KEY_BYTES && key.bytes().all(|byte| byte.is_ascii_graphic())
}

/// For reading, which needs no lock.
pub async fn existing_ledger(server: &Server) -> Result<Option<Ledger>> {
    if server.database.is_some() || Ledger::exists(&server.data_dir) {
        open_ledger(server).await.map(Some)
    } else {
        Ok(None)
    }
}

pub async fn required_ledger(server: &Server) -> Result<Ledger> {
    let absent = || {
        format!(
            "there is no ledger in {}\n  help: run `aloft serve` first, or name its --data-dir",
            server.data_dir.display()
        )
    };
    existing_ledger(server).await?.with_context(absent)
}

pub async fn has_api_key(ledger: &Ledger) -> Result<bool> {
    Ok(ledger.keys().await?.iter().any(|key| key.holder.workload().is_some()))
}

/// For an SQLite ledger that has just been restored.
pub fn note_ledger_is_current(data_dir: &Path) -> std::io::Result<()> {
    let marker = data_dir.join(MOVED_FILE);
    if marker.exists() { fs::remove_file(marker) } else { Ok(()) }
}

pub fn note_keys_required(data_dir: &Path) {
    if let Err(error) = fs::write(data_dir.join(HAD_KEYS_FILE), "") {
        tracing::warn!(%error, "cannot write {HAD_KEYS_FILE}");
    }
}

/// A gateway that had keys must not start on a ledger that has none: it would answer anyone, with every budget unspent.
pub async fn check_keys_survive(server: &Server, ledger: &Ledger) -> Result<()> {
    let has_keys = has_api_key(ledger).await?;
    if server.database.is_some() && Ledger::exists(&server.data_dir) && !server.data_dir.join(MOVED_FILE).exists() {
        let local = Ledger::open(&server.data_dir).await?;
        let (had_keys, began_at) = (has_api_key(&local).await?, local.first_activity().await?);
        local.close().await;
        ensure!(
            has_keys || !had_keys,
            "the database has no keys, and the ledger in {0} has some\n  help: move that ledger with `aloft ledger copy --to URL`; or to start afresh, take {0} and {HAD_KEYS_FILE} away",
            Ledger::path_in(&server.data_dir).display()
        );
        if had_keys || (began_at.is_some() && began_at == ledger.first_activity().await?) {
            fs::write(server.data_dir.join(MOVED_FILE), "").with_context(|| format!("cannot write {MOVED_FILE}"))?;
        }
    }
    if has_keys {
        note_keys_required(&server.data_dir);
        return Ok(());
    }
    let marker = server.data_dir.join(HAD_KEYS_FILE);
    ensure!(
        server.require_keys || !marker.exists(),
        "this gateway has had keys, and its ledger now has none\n  help: bring them back with `aloft ledger copy` or `aloft ledger restore`; or to start afresh, delete {}",
        marker.display()
    );
    Ok(())
}

pub async fn open_ledger(Server { database, data_dir, .. }: &Server) -> Result<Ledger> {
    match database {
        Some(url) => {
            let url = url.reveal()?;
            let opened = async { Ledger::connect(&url).await?.with_data_dir(data_dir).await };
            opened.await.map_err(|error| anyhow!("cannot open the ledger in PostgreSQL: {error}"))
        }
        None => {
            let marker = data_dir.join(MOVED_FILE);
            ensure!(
                !marker.exists(),
                "the ledger has moved to PostgreSQL, so the one in {} is out of date\n  help: set `database` under [server], or \
                 move back with `aloft ledger restore`; to use the old one all the same, delete {}",
                data_dir.display(),
                marker.display()
            );
            Ledger::open(data_dir).await.with_context(|| format!("cannot open the ledger in {}", data_dir.display()))
        }
    }
}
