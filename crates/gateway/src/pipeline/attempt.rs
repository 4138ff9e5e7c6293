//! Retries and failover, and what they teach about health. Workers and upstreams share this one loop.

use std::time::Duration;

use aloft_policy::{FaultSource, Health};
use aloft_types::ApiError;
use jiff::Timestamp;
use tokio::time::sleep;

use crate::backend::{BackendRequest, Fault, Retry};

/// It keeps one bad request from visiting a whole fleet. An attempt that had output and then migrated does not count,
/// since the length of the answer bounds those.
const MAX_ATTEMPTS: usize = 32;
/// Before a server that has just failed is asked again. It doubles.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub async fn until_done<R: BackendRequest>(request: &mut R, count_attempt: impl Fn()) -> Result<(), ApiError> {
    let mut failed_on = Vec::new();
    // Servers whose faults may have been the request's own doing.
    let mut suspects: Vec<(R::Server, String)> = Vec::new();
    // In a row, with no output between them.
    let mut failures = 0;
    let mut attempts = 0;

    request.check_available()?;
    let (mut server, mut target) = request.choose(&failed_on).await?;
    loop {
        let progress = request.progress();
        count_attempt();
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
        let has_progressed = request.progress() > progress;
        failures = if has_progressed { 0 } else { failures + usize::from(is_failure) };
        attempts += usize::from(is_failure || !has_progressed);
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

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use aloft_policy::{Estimate, Servers};
    use aloft_types::ErrorKind;
    use parking_lot::Mutex;
    use tokio::time::Instant;

    use super::*;
    use crate::backend::Settlement;

    /// Each attempt makes so much output, and then ends in a fault. Past the last of these, one succeeds.
    struct Scripted {
        servers: Mutex<Servers>,
        script: VecDeque<(usize, FaultSource, Retry)>,
        can_resume: bool,
        output: usize,
        asked: Vec<usize>,
    }

    impl BackendRequest for Scripted {
        type Server = usize;
        type Target = usize;

        fn estimate(&self) -> Option<Estimate> {
            None
        }

        fn retries(&self) -> usize {
            2
        }

        fn check_available(&self) -> Result<(), ApiError> {
            Ok(())
        }

        async fn choose(&mut self, failed_on: &[usize]) -> Result<(usize, usize), ApiError> {
            let server = self.servers.lock().pick(Timestamp::now(), failed_on, |_| true).unwrap();
            Ok((server, server))
        }

        async fn attempt(&mut self, server: usize) -> Result<(), Fault> {
            self.asked.push(server);
            let Some((output, source, retry)) = self.script.pop_front() else { return Ok(()) };
            self.output += output;
            Err(Fault { error: ApiError::new(ErrorKind::ModelFailed, "failed"), source, retry })
        }

        fn progress(&self) -> usize {
            self.output
        }

        fn can_resume(&self) -> bool {
            self.can_resume || self.output == 0
        }

        fn update_health(&self, server: usize, update: impl FnOnce(&mut Health)) {
            update(self.servers.lock().health_mut(server));
        }

        fn give_up(&self, error: ApiError, _: usize) -> ApiError {
            error
        }

        fn settle(self, _: bool) -> Settlement {
            Settlement::default()
        }
    }

    const UNCLEAR: (usize, FaultSource, Retry) = (0, FaultSource::Unclear, Retry::Anywhere);
    const AFTER_OUTPUT: (usize, FaultSource, Retry) = (1, FaultSource::Other, Retry::Anywhere);

    /// Whether it succeeded, its attempts, and the ejections that it caused.
    async fn run(servers: usize, can_resume: bool, script: &[(usize, FaultSource, Retry)]) -> (bool, usize, u32) {
        let script = script.iter().copied().collect();
        let mut request =
            Scripted { servers: Servers::new(servers).into(), script, can_resume, output: 0, asked: Vec::new() };
        let outcome = until_done(&mut request, || ()).await;
        let ejections = (0..servers).map(|server| request.servers.lock().health(server).ejections()).sum();
        (outcome.is_ok(), request.asked.len(), ejections)
    }

    #[tokio::test(start_paused = true)]
    async fn an_unclear_fault_ejects_a_server_only_once_another_has_done_better() {
        assert_eq!(run(9, true, &[UNCLEAR; 2]).await, (true, 3, 2));
        assert_eq!(run(9, true, &[UNCLEAR; 9]).await, (false, 3, 0));
    }

    #[tokio::test(start_paused = true)]
    async fn the_same_server_is_asked_again_after_a_pause_unless_it_would_do_the_same() {
        let started = Instant::now();
        assert_eq!(run(1, true, &[UNCLEAR; 2]).await, (true, 3, 0));
        assert_eq!(started.elapsed(), RETRY_PAUSE * 3);
        assert_eq!(run(1, true, &[(0, FaultSource::Server, Retry::Elsewhere)]).await, (false, 1, 1));
    }

    #[tokio::test(start_paused = true)]
    async fn output_earns_more_attempts_up_to_a_cap_but_only_where_they_can_resume() {
        assert_eq!(run(2, true, &[UNCLEAR, UNCLEAR, AFTER_OUTPUT, UNCLEAR, UNCLEAR]).await.1, 6);
        assert_eq!(run(2, true, &[AFTER_OUTPUT; 99]).await, (false, MAX_ATTEMPTS, 0));
        assert_eq!(run(2, false, &[AFTER_OUTPUT]).await, (false, 1, 0));
    }

    #[tokio::test(start_paused = true)]
    async fn a_migration_is_no_failure() {
        let started = Instant::now();
        assert_eq!(run(1, true, &[(0, FaultSource::Other, Retry::Migrate); 9]).await, (true, 10, 0));
        assert_eq!(run(1, true, &[(1, FaultSource::Other, Retry::Migrate); 99]).await, (true, 100, 0));
        assert_eq!(started.elapsed(), Duration::ZERO);
    }
}
