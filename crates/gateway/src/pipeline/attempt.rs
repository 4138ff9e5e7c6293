//! Retries and failover, and what they teach about health. Workers and upstreams share this one loop.

use std::time::Duration;

use aloft_policy::{FaultSource, Health};
use aloft_types::ApiError;
use jiff::Timestamp;
use tokio::time::sleep;

use crate::backend::{BackendRequest, Fault, Retry};

/// For any reason. It also keeps one bad request from visiting a whole fleet.
const MAX_ATTEMPTS: usize = 32;
/// Before a server that has just failed is asked again. It doubles.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub async fn until_done<R: BackendRequest>(request: &mut R) -> Result<(), ApiError> {
    let mut failed_on = Vec::new();
    // Servers whose faults may have been the request's own doing.
    let mut suspects: Vec<(R::Server, String)> = Vec::new();
    // In a row, with no output between them.
    let mut failures = 0;
    let mut attempts = 0;

    request.check_available()?;
    let (mut server, mut target) = request.choose(&failed_on).await?;
    loop {
        attempts += 1;
        let progress = request.progress();
        let Err(Fault { error, source, retry }) = request.attempt(target).await else {
            request.update_health(server, Health::succeed);
            for (suspect, reason) in suspects.iter().filter(|(suspect, _)| *suspect != server) {
                request.update_health(*suspect, |health| health.eject(Timestamp::now(), reason));
            }
            return Ok(());
        };

        let is_failure = matches!(retry, Retry::Anywhere | Retry::Elsewhere);
        if is_failure {
            let is_retry = failed_on.contains(&server);
            request.update_health(server, |health| health.fail(Timestamp::now(), source, &error.message, is_retry));
            failed_on.push(server);
            suspects.extend((source == FaultSource::Unclear).then(|| (server, error.message.clone())));
        }
        failures = if request.progress() > progress { 0 } else { failures + usize::from(is_failure) };
        let may_go_on = retry != Retry::Never && request.can_resume() && failures <= request.retries();
        if !may_go_on || attempts == MAX_ATTEMPTS || request.check_available().is_err() {
            return Err(request.give_up(error, failures));
        }

        (server, target) = request.choose(&failed_on).await?;
        if is_failure && failed_on.contains(&server) {
            if retry == Retry::Elsewhere {
                return Err(request.give_up(error, failures));
            }
            sleep(RETRY_PAUSE * (1 << failures.saturating_sub(1))).await;
        }
    }
}
