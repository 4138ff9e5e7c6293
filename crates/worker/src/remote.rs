//! A worker on a machine of its own: joining a gateway, joining it again, and knowing when to stop.

use std::convert::Infallible;
use std::fs::File;
use std::future::pending;
use std::path::PathBuf;
use std::pin::{Pin, pin};
use std::time::Duration;

use aloft_link::{DialError, HEARTBEAT, Introduction, dial};
use aloft_types::protocol::{Command, Hello, Message, Welcome};
use aloft_types::{Hardware, Span};
use tokio::sync::mpsc::unbounded_channel;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::interruption;
use crate::worker::Worker;

const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(2)];
/// For the gateway to hear that the worker is leaving. It finds out anyway when the connection closes.
const FAREWELL_LIMIT: Duration = Duration::from_secs(1);
/// Of the two minutes that a notice gives. The rest is in hand for the poll, and for a notice that came late.
const NOTICE_PERIOD: Duration = Duration::from_secs(100);

pub struct JoinConfig {
    /// Of an active gateway and its standbys. They are tried in turn.
    pub gateways: Vec<String>,
    pub token: String,
    pub introduction: Introduction,
    /// In place of the pool's, which is known only after the first join.
    pub orphan_timeout: Option<Duration>,
    pub max_lifetime: Option<Duration>,
    /// Where to ask for EC2's interruption notice.
    pub metadata_url: Option<String>,
    /// Written every second while the worker has a gateway.
    pub health_file: Option<PathBuf>,
}

/// Why a worker stopped.
#[derive(Debug, PartialEq)]
pub enum ExitReason {
    Notice,
    /// Its cloud has given notice, and has yet to take the machine.
    Preempted,
    ShutDown,
    Expired,
    Failed(String),
}

/// Makes the worker, at the first join, for the hardware that its pool gives it.
type Start<'a> = &'a dyn Fn(Hardware) -> Result<(Hello, Worker), String>;

struct Connection<'a> {
    config: &'a JoinConfig,
    start: Start<'a>,
    worker: Option<(Hello, Worker)>,
    orphan_timeout: Option<Duration>,
    /// When the gateway was last there.
    seen_at: Instant,
    is_warned: watch::Receiver<bool>,
}

/// Works until `notice` completes, or there is another reason to stop.
pub async fn work(config: &JoinConfig, start: Start<'_>, notice: impl Future<Output = ()>) -> ExitReason {
    let warning = watch::Sender::new(false);
    match work_until_stopped(config, start, notice, &warning).await {
        reason if reason == ExitReason::Notice || !*warning.borrow() => reason,
        _ => ExitReason::Preempted,
    }
}

async fn work_until_stopped(
    config: &JoinConfig,
    start: Start<'_>,
    notice: impl Future<Output = ()>,
    warning: &watch::Sender<bool>,
) -> ExitReason {
    let (expiry, is_warned) = (config.max_lifetime.map(|lifetime| Instant::now() + lifetime), warning.subscribe());
    let interruption = async {
        let Some(url) = &config.metadata_url else { return pending().await };
        interruption::notice(url).await;
        tracing::warn!("the cloud is taking this machine back");
        warning.send_replace(true);
        sleep(NOTICE_PERIOD).await;
    };
    let mut stop = pin!(async {
        tokio::select! { () = notice => ExitReason::Notice, () = interruption => ExitReason::Preempted, () = until(expiry) => ExitReason::Expired }
    });
    let (orphan_timeout, seen_at) = (config.orphan_timeout, Instant::now());
    let mut connection = Connection { config, start, worker: None, orphan_timeout, seen_at, is_warned };
    let (mut pause, mut last_problems, mut turn) = (RETRY_PAUSES[0], vec![String::new(); config.gateways.len()], 0);
    loop {
        let (before, gateway) = (connection.seen_at, &config.gateways[turn]);
        let problem = match connection.connect(gateway, stop.as_mut()).await {
            Ok(reason) => return reason,
            Err(problem) => problem,
        };
        if problem != last_problems[turn] || connection.seen_at != before {
            tracing::warn!(gateway, problem, "no gateway; trying again");
        }
        pause = if connection.seen_at == before { (pause * 2).min(RETRY_PAUSES[1]) } else { RETRY_PAUSES[0] };
        if let Some(limit) = connection.orphan_timeout.filter(|&limit| connection.seen_at.elapsed() >= limit) {
            return ExitReason::Failed(format!(
                "there has been no gateway at {gateway} for {}: {problem}",
                Span(limit)
            ));
        }
        last_problems[turn] = problem;
        turn = (turn + 1) % config.gateways.len();
        // The jitter keeps a fleet from dialling a restarted gateway all at once.
        if let Ok(reason) =
            timeout(pause.mul_f64((0.5 + fastrand::f64() / 2.0) / config.gateways.len() as f64), stop.as_mut()).await
        {
            return reason;
        }
    }
}

impl Connection<'_> {
    /// One connection. An error is a reason to try another.
    async fn connect(
        &mut self,
        gateway: &str,
        mut stop: Pin<&mut impl Future<Output = ExitReason>>,
    ) -> Result<ExitReason, String> {
        let JoinConfig { token, introduction, health_file, .. } = self.config;
        let greeting = async {
            let mut socket = dial(gateway, token, introduction).await?;
            let welcome: Welcome = socket.receive().await.map_err(|error| DialError::Unavailable(error.to_string()))?;
            Ok((socket, welcome))
        };
        let (mut socket, welcome) = tokio::select! {
            reason = stop.as_mut() => return Ok(reason),
            greeting = greeting => match greeting {
                Ok(greeting) => greeting,
                Err(DialError::Refused(reason)) => return Ok(ExitReason::Failed(format!("cannot join {gateway}: {reason}"))),
                Err(DialError::Unavailable(problem)) => return Err(problem),
            },
        };
        self.orphan_timeout = self.config.orphan_timeout.or(welcome.orphan_timeout);
        let (hello, worker) = match &mut self.worker {
            Some(started) => started,
            unstarted => match (self.start)(welcome.hardware) {
                Ok(started) => unstarted.insert(started),
                Err(problem) => return Ok(ExitReason::Failed(problem)),
            },
        };
        socket.send(hello).await.map_err(|error| error.to_string())?;
        tracing::info!(id = welcome.id, gateway, "joined");

        let (sink, outgoing) = unbounded_channel();
        let farewell = sink.clone();
        worker.connect(Box::new(move |message| _ = sink.send(message)));
        let mut link = pin!(socket.pump(outgoing, |command| match command {
            Command::Shutdown => false,
            command => {
                worker.obey(command);
                true
            }
        }));
        let pass_on_warning = async {
            if self.is_warned.wait_for(|&is_warned| is_warned).await.is_ok() {
                let _ = farewell.send(Message::PreemptionNotice);
            }
            pending().await
        };
        let outcome = tokio::select! {
            never = pass_on_warning => never,
            ending = &mut link => ending.map(|()| ExitReason::ShutDown).map_err(|error| error.to_string()),
            never = refresh(health_file.as_ref()) => match never {},
            problem = worker.failure() => Ok(ExitReason::Failed(problem)),
            reason = stop => {
                let _ = farewell.send(Message::Leaving);
                let _ = timeout(FAREWELL_LIMIT, link).await;
                Ok(reason)
            }
        };
        worker.connect(Box::new(drop));
        self.seen_at = Instant::now();
        outcome
    }
}

/// Never returns. A failure to write shows as ill health.
async fn refresh(health_file: Option<&PathBuf>) -> Infallible {
    loop {
        let _ = health_file.map(File::create);
        sleep(HEARTBEAT).await;
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}
