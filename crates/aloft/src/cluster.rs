//! Several gateways on one database: becoming the active one, finding it, and learning that another has.

use std::time::Duration;

use aloft_ledger::{Claim, Leadership, Lease, Ledger};
use aloft_registry::Registry;
use anyhow::{Result, bail};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::{block_on, data_dir, health};

const POLL: Duration = Duration::from_secs(1);

/// `None` for a ledger that is not shared.
pub fn lease(ledger: &Ledger, url: Option<String>) -> Result<Option<Lease>> {
    Ok(ledger.lease(aloft_gateway::new_secret("")?, url))
}

/// Waits for as long as it takes. `meanwhile` is started once it is clear that this gateway is a standby.
pub async fn stand_by(mut lease: Lease, meanwhile: impl FnOnce()) -> Leadership {
    let (mut meanwhile, mut was_failing) = (Some(meanwhile), false);
    loop {
        match lease.claim().await {
            Ok(Claim::Won(leadership)) => {
                tracing::info!(term = leadership.term(), "this gateway is now the active one");
                return leadership;
            }
            Ok(Claim::Held | Claim::Undecided) => {
                was_failing = false;
                if let Some(meanwhile) = meanwhile.take() {
                    tracing::info!("standing by");
                    meanwhile();
                }
            }
            Err(error) => {
                if !std::mem::replace(&mut was_failing, true) {
                    tracing::warn!(%error, "cannot read the lease; trying again");
                }
                sleep(POLL).await;
            }
        }
    }
}

/// For a command that changes keys or budgets, which the active gateway would not see.
pub async fn borrow_lease(ledger: &Ledger) -> Result<Leadership> {
    let Some(mut lease) = lease(ledger, None)? else { return Ok(Leadership::default()) };
    loop {
        match lease.claim().await? {
            Claim::Won(leadership) => return Ok(leadership),
            Claim::Held => bail!(
                "a gateway is active on this database, and cannot be reached from here\n  help: name it with --url, or set \
                 `join_url` under [fleet]"
            ),
            Claim::Undecided => {}
        }
    }
}

/// Completes when another gateway has taken over. One that is cut off from the database alone finds out from its rival.
pub async fn lost_leadership(leadership: &Leadership, peers: &[String]) {
    let outranked = async {
        loop {
            sleep(POLL).await;
            for url in peers.iter().filter(|_| !leadership.is_valid()) {
                let url = url.clone();
                if spawn_blocking(move || term_at(&url)).await.is_ok_and(|term| term > leadership.term()) {
                    return;
                }
            }
        }
    };
    tokio::select! { () = leadership.ended() => {}, () = outranked => {} }
}

/// The database is asked last, since this must work while it is away.
pub fn active_gateway(registry: &Registry) -> Result<Option<String>> {
    let mut known =
        data_dir::running_gateway(&registry.server.data_dir)?.into_iter().chain(registry.fleet.join_urls.clone());
    if let Some(url) = known.find(|url| term_at(url).is_some()) {
        return Ok(Some(url));
    }
    let url = block_on(async { Ok(data_dir::open_ledger(&registry.server).await?.active_url().await?) })?;
    Ok(url.filter(|url| term_at(url).is_some()))
}

/// `None` unless an active gateway answers there.
fn term_at(url: &str) -> Option<u64> {
    health::ask(url).ok()?["term"].as_u64()
}
