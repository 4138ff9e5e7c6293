//! What sets off a reload: a change to the registry's file, SIGHUP, and `aloft reload`.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aloft_gateway::Gateway;
use aloft_registry::{Registry, read_text};
use aloft_wire::admin::RegistryStatus;
use anyhow::Result;
use tokio::signal::unix::Signal;
use tokio::time::{Instant, sleep};
use ureq::http::Method;

use crate::admin::Target;
use crate::output;
use crate::{Config, startup, status};

/// The contents are compared, since editors and Kubernetes replace a file in ways that events miss.
const POLL: Duration = Duration::from_millis(100);
/// A file that is being written, or saved again and again, is left until it has stayed the same this long.
const SETTLE: Duration = Duration::from_millis(500);

/// The registry's file, and what it held when it was last read.
pub struct Watched {
    path: PathBuf,
    read: RefCell<Option<String>>,
}

impl Watched {
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), read: RefCell::default() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn read(&self) -> Result<Registry> {
        self.read.replace(self.contents());
        Ok(self
            .read
            .borrow()
            .as_ref()
            .map_or_else(|| Registry::read(&self.path), |text| Registry::parse(text, &self.path))?)
    }

    async fn watch(&self, gateway: &Gateway) {
        let (mut seen, mut since) = (self.contents(), Instant::now());
        loop {
            sleep(POLL).await;
            let contents = self.contents();
            if contents != seen {
                seen = contents;
                since = Instant::now();
            } else if since.elapsed() >= SETTLE && self.read.replace(seen.clone()) != seen {
                gateway.ask_for_reload("file edit");
            }
        }
    }

    fn contents(&self) -> Option<String> {
        read_text(&self.path).ok()
    }
}

/// Never returns. `registry` reads the file, if there is one, and lays the command's flags over it.
pub async fn follow(
    gateway: &Gateway,
    file: Option<&Watched>,
    mut hangups: Signal,
    registry: impl Fn() -> Result<Registry>,
) {
    let resolved = async || startup::resolve(registry()?, true).await;
    let signals = async {
        while hangups.recv().await.is_some() {
            gateway.ask_for_reload("SIGHUP");
        }
    };
    let changes = async {
        if let Some(file) = file {
            file.watch(gateway).await;
        }
    };
    tokio::join!(gateway.follow(async || resolved().await.map_err(|error| format!("{error:#}"))), signals, changes);
}

/// `aloft reload`.
pub fn run(config: &Config, target: &Target) -> Result<()> {
    let outcome = status::ask(target, &target.registry_or_salvage(config)?, Method::POST, "reload")?;
    let pending = status::understood::<RegistryStatus>(&outcome)?.needs_restart;
    let text = match &pending[..] {
        [] => "Reloaded.\n".into(),
        _ => format!("Reloaded. These changes take a restart: {}.\n", pending.join(", ")),
    };
    Ok(if target.json { output::print_json(&outcome) } else { output::print(&text) }?)
}
