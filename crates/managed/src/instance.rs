//! One model on one group of devices: starting its engine, serving with it, and starting it again when it fails.

use std::future::pending;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use aloft_types::model::Speed;
use aloft_types::protocol::{Ending, Replica, Report, Sequence, SequenceId, TokenBytes, Update};
use aloft_types::{Activity, EngineLaunch, EngineReport, Named, Span};
use tokio::sync::OwnedMutexGuard;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until, timeout};

use crate::driver::{Driver, Setup};
use crate::host::Host;
use crate::process::{Process, private_folder};
use crate::progress::Progress;
use crate::session::{Running, Session};
use crate::{drivers, probe};

const START_POLL: Duration = Duration::from_millis(100);
/// A process that has died is seen to exit a moment after its connections break, and its exit says more.
const EXIT_WAIT: Duration = Duration::from_millis(500);
/// Stalls are counted in these, and not by the clock, so a machine that was suspended is not taken for frozen.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// After an engine has failed to start, while others of its replica serve.
const RESTART_PAUSE: Duration = Duration::from_secs(30);
const CHECKS_FOR_STATS: u32 = 4;
/// The default `stall_timeout` is this, or the time of this much prefill if that is more.
const LEAST_STALL_TIMEOUT: Duration = Duration::from_secs(60);
const STALL_TOKENS: u32 = 32_768;

/// Held while an engine starts on a device. It measures the free memory then, and another's start would mislead it.
pub type DeviceLock = Arc<tokio::sync::Mutex<()>>;

pub enum Order {
    Start(Box<Sequence>, Option<Arc<TokenBytes>>),
    Cancel(SequenceId),
    /// The gateway's connection has closed. Later reports are for the one with this number.
    Reconnect(u64),
}

pub enum Notice {
    Ready(Speed, EngineReport),
    /// It is being started again.
    Down(String),
    /// It did not start, and is tried again after a pause unless it is stopped.
    Failed(String),
    /// With the number of its connection.
    Report(u64, Report),
    /// With the share of the KV cache that sequences hold.
    Stats(Activity, f64),
}

pub struct Instance {
    pub replica: Replica,
    pub launch: EngineLaunch,
    pub host: Arc<Host>,
    pub devices: Range<usize>,
    /// One for each of those.
    pub locks: Vec<DeviceLock>,
    pub connection: u64,
    /// Closing it stops the instance.
    pub orders: UnboundedReceiver<Order>,
    pub notify: Box<dyn Fn(Notice) + Send + Sync>,
}

/// An engine whose process has been spawned.
struct Spawned {
    process: Process,
    driver: Arc<dyn Driver>,
    sender: UnboundedSender<Progress>,
    progress: UnboundedReceiver<Progress>,
}

/// Why an engine's process is to be stopped.
enum Outcome {
    Unwanted,
    NotStarted(String),
    Lost(String),
}

impl Instance {
    /// `predecessors` completes once the engines that make way for this one have gone.
    pub async fn run(mut self, predecessors: impl Future<Output = ()>) {
        if self.while_wanted(predecessors).await.is_none() {
            return;
        }
        while self.run_engine().await.is_some() {}
    }

    /// Starts an engine, serves with it, and returns when another may start. `None` if the instance is stopped.
    async fn run_engine(&mut self) -> Option<()> {
        let locks = self.while_wanted(lock_all(self.locks.clone())).await?;
        let mut engine = match self.spawn().await? {
            Ok(engine) => engine,
            Err(problem) => {
                drop(locks);
                self.report_failure(&problem);
                return self.while_wanted(sleep(RESTART_PAUSE)).await;
            }
        };
        let pause = match self.start_and_serve(&mut engine, locks).await {
            Outcome::Unwanted => None,
            Outcome::Lost(_) => Some(Duration::ZERO),
            Outcome::NotStarted(problem) => {
                self.report_failure(&engine.process.explain(&self.replica.model, problem).await);
                Some(RESTART_PAUSE)
            }
        };
        // Orders that come meanwhile are answered, so that their requests can move.
        let mut stopped = tokio::spawn(engine.process.stop());
        if self.while_wanted(&mut stopped).await.is_none() {
            let _ = stopped.await;
            return None;
        }
        self.while_wanted(sleep(pause?)).await
    }

    fn report_failure(&self, problem: &str) {
        (self.notify)(Notice::Failed(format!("{} did not start: {problem}", self.launch.settings.kind.name())));
    }

    /// `None` if the instance is stopped meanwhile.
    async fn spawn(&mut self) -> Option<Result<Spawned, String>> {
        let (locate, files) = (Arc::clone(&self.host.locate), self.replica.files.clone());
        let located = self.while_wanted(spawn_blocking(move || locate(&files))).await?;
        let spawn = || {
            let source = located.map_err(|error| error.to_string())??;
            let (folder, (sender, progress)) = (private_folder()?, unbounded_channel());
            let (command, driver) = drivers::prepare(&Setup {
                replica: &self.replica,
                launch: &self.launch,
                source: &source,
                locate_adapter: &self.host.locate_adapter,
                gpus: self.host.gpus.get(self.devices.clone()).unwrap_or_default(),
                threads: self.host.threads,
                folder: folder.path(),
                progress: &sender,
            })?;
            Ok(Spawned { process: Process::spawn(command, folder, &self.replica.model)?, driver, sender, progress })
        };
        Some(spawn())
    }

    async fn start_and_serve(&mut self, engine: &mut Spawned, locks: Vec<OwnedMutexGuard<()>>) -> Outcome {
        let launch = self.launch.clone();
        let (speed, report) = match self.while_wanted(become_ready(engine, &launch)).await {
            Some(Ok(ready)) => ready,
            Some(Err(problem)) => return Outcome::NotStarted(problem),
            None => return Outcome::Unwanted,
        };
        drop(locks);
        engine.process.forget_output();
        let EngineReport { version, warning, context, capacity, .. } = &report;
        let (model, kind) = (self.replica.model.clone(), launch.settings.kind.name());
        tracing::info!(model, engine = kind, version, warning, context, kv_cache_tokens = capacity.kv_tokens, "loaded");
        let mut session = Session::new(Running {
            driver: Arc::clone(&engine.driver),
            speed,
            capacity: *capacity,
            progress: engine.sender.clone(),
            clock: Arc::clone(&self.host.clock),
            devices: self.devices.clone(),
        });
        (self.notify)(Notice::Ready(speed, report));

        let usual_limit = LEAST_STALL_TIMEOUT.max(speed.per_input_token * STALL_TOKENS);
        let mut outcome = self.serve(engine, &mut session, launch.settings.stall_timeout.unwrap_or(usual_limit)).await;
        let mut ending = Ending::NotLoaded;
        if let Outcome::Lost(problem) = &mut outcome {
            *problem = format!("{kind} failed: {}", engine.process.explain(&model, problem.clone()).await);
            (self.notify)(Notice::Down(problem.clone()));
            ending = Ending::ReplicaFault(problem.clone());
        }
        self.send(|report| session.end_all(&ending, report));
        outcome
    }

    async fn serve(&mut self, engine: &mut Spawned, session: &mut Session, stall_timeout: Duration) -> Outcome {
        let mut checks = interval(CHECK_INTERVAL);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // A stall goes on counting across idle moments, or clients that give up early would hide it for ever.
        let (mut stalled, mut count, mut was_idle) = (Duration::ZERO, 0_u32, true);
        loop {
            if let Some(problem) = session.failure() {
                return Outcome::Lost(timeout(EXIT_WAIT, engine.process.exit()).await.unwrap_or(problem.into()));
            }
            tokio::select! {
                biased;
                problem = engine.process.exit() => return Outcome::Lost(problem),
                order = self.orders.recv() => match order {
                    Some(Order::Start(sequence, vocabulary)) => session.start(*sequence, vocabulary),
                    Some(Order::Cancel(id)) => self.send(|report| session.cancel(id, report)),
                    Some(Order::Reconnect(connection)) => {
                        session.end_all(&Ending::Cancelled, &mut Report::new());
                        self.connection = connection;
                    }
                    None => return Outcome::Unwanted,
                },
                Some(first) = engine.progress.recv() => self.send(|report| {
                    // One report holds one step at most, since the gateway learns the engine's speed from it.
                    let mut next = Some(first);
                    while let Some(progress) = next {
                        let ends_step = matches!(progress, Progress::Step(_));
                        if session.hear(progress, report) {
                            stalled = Duration::ZERO;
                        }
                        next = if ends_step { None } else { engine.progress.try_recv().ok() };
                    }
                }),
                () = until(session.step_closes_at()) => self.send(|report| session.close_step(report)),
                _ = checks.tick() => {
                    stalled += if session.is_idle() { Duration::ZERO } else { CHECK_INTERVAL };
                    if stalled > stall_timeout {
                        return Outcome::Lost(format!("it made no progress for {}", Span(stall_timeout)));
                    }
                    count = count.wrapping_add(1);
                    if count.is_multiple_of(CHECKS_FOR_STATS) {
                        let (activity, kv_usage) = session.take_stats();
                        if !std::mem::replace(&mut was_idle, session.is_idle()) || activity.steps > 0 {
                            (self.notify)(Notice::Stats(activity, kv_usage));
                        }
                    }
                }
            }
        }
    }

    /// Waits for something while there is no engine to run sequences. `None` if the instance is stopped first.
    async fn while_wanted<T>(&mut self, future: impl Future<Output = T>) -> Option<T> {
        let mut future = std::pin::pin!(future);
        loop {
            tokio::select! {
                biased;
                order = self.orders.recv() => match order? {
                    Order::Start(sequence, _) => {
                        self.send(|report| report.push((sequence.id, Update::Ended(Ending::NotLoaded))));
                    }
                    Order::Cancel(_) => {}
                    Order::Reconnect(connection) => self.connection = connection,
                },
                output = &mut future => return Some(output),
            }
        }
    }

    fn send(&self, fill: impl FnOnce(&mut Report)) {
        let mut report = Report::new();
        fill(&mut report);
        if !report.is_empty() {
            (self.notify)(Notice::Report(self.connection, report));
        }
    }
}

async fn become_ready(engine: &mut Spawned, launch: &EngineLaunch) -> Result<(Speed, EngineReport), String> {
    let (driver, limit) = (&*engine.driver, launch.settings.start_timeout);
    let answer = async {
        loop {
            if let Some(report) = driver.inspect().await? {
                return Ok((probe::measure(driver, launch, report.context).await?, report));
            }
            sleep(START_POLL).await;
        }
    };
    let late = |_| Err(format!("it did not answer within its start_timeout of {}", Span(limit)));
    tokio::select! {
        problem = engine.process.exit() => Err(problem),
        outcome = timeout(limit, answer) => outcome.unwrap_or_else(late),
    }
}

/// Everyone takes them in the devices' order, so none waits for ever.
async fn lock_all(locks: Vec<DeviceLock>) -> Vec<OwnedMutexGuard<()>> {
    let mut guards = Vec::new();
    for lock in locks {
        guards.push(lock.lock_owned().await);
    }
    guards
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}
