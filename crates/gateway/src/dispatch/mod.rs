//! The fleet policy, joined to the world: requests on one side, workers and providers on the other.
//!
//! One lock covers the policy and the links, so an action is carried out before anything can change
//! the state that it was decided in. Nothing under the lock waits.

mod job;
mod layout;
mod report;
mod session;
mod vitals;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use aloft_fleet::{DeploymentInfo, ProviderEvent, Reconciler};
use aloft_ledger::{Ledger, Machine, Recorder, Rental};
use aloft_policy::fleet::{
    Action, BatchBacklog, Contract, Coverage, Decision, Fleet, MachineCapacity, MachineId, RequestId,
};
use aloft_types::protocol::Command;
use aloft_types::{Named, OffPeak, Pool, Tier};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::mpsc::unbounded_channel;
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

pub(crate) use job::{Attempt, Job};
pub(crate) use layout::Version;
pub use report::{Finding, audit_json};
pub use session::Session;
pub(crate) use session::{Applicant, Host};

use crate::Notifier;
use crate::telemetry::Metrics;
use layout::Layout;
use session::{Link, quoted};

const TICK: Duration = Duration::from_millis(250);
/// An event brings the next tick forward, but no closer to the last than this.
const LEAST_TICK: Duration = Duration::from_millis(5);
const KEPT_DECISIONS: usize = 100;

pub struct Dispatcher {
    state: Mutex<State>,
    reconciler: Reconciler,
    recorder: Recorder,
    notifier: Notifier,
    metrics: Arc<Metrics>,
    /// Brings the next tick forward.
    stirred: Notify,
    /// Changes after every tick.
    ticked: watch::Sender<()>,
    tasks: Mutex<Vec<AbortHandle>>,
}

struct State {
    fleet: Fleet,
    layout: Layout,
    links: HashMap<MachineId, Link>,
    /// Where each job's sequences are now.
    attempts: HashMap<RequestId, job::Running>,
    /// Providers' names for their machines, and manual workers' for their own.
    instances: HashMap<MachineId, String>,
    /// For the machines whose price has changed since they started.
    bills: HashMap<MachineId, Machine>,
    orphans: Vec<MachineId>,
    decisions: VecDeque<Decision>,
    /// Numbers links and sequences.
    serial: u64,
}

impl Dispatcher {
    /// It has no models until it is given them: see `layout.rs`.
    pub(crate) async fn start(
        pools: &[Pool],
        site: DeploymentInfo,
        providers: aloft_fleet::ProviderFactory,
        ledger: &Ledger,
        recorder: Recorder,
        notifier: Notifier,
        metrics: Arc<Metrics>,
    ) -> Result<Arc<Self>, aloft_ledger::Error> {
        let shaped =
            pools.iter().map(|pool| (pool.clone(), MachineCapacity { devices: 1, memory_bytes: 0, rooms: Vec::new() }));
        let fleet = Fleet::new(shaped.collect(), Vec::new(), None, fastrand::u32(..), Timestamp::now());
        let (sender, mut news) = unbounded_channel();
        let dispatcher = Arc::new(Self {
            reconciler: Reconciler::start(pools, site, providers, ledger, &recorder, sender).await?,
            state: Mutex::new(State {
                fleet,
                layout: Layout { pools: pools.to_vec(), ..Layout::default() },
                links: HashMap::new(),
                attempts: HashMap::new(),
                instances: HashMap::new(),
                bills: HashMap::new(),
                orphans: Vec::new(),
                decisions: VecDeque::new(),
                serial: 0,
            }),
            recorder,
            notifier,
            metrics,
            stirred: Notify::new(),
            ticked: watch::Sender::new(()),
            tasks: Mutex::default(),
        });
        // Inherited machines must be known before their workers dial, and before anything is launched.
        while let Ok(news) = news.try_recv() {
            dispatcher.hear(news);
        }
        let listener = Arc::clone(&dispatcher);
        dispatcher.spawn(async move {
            while let Some(news) = news.recv().await {
                listener.hear(news);
            }
        });
        Ok(dispatcher)
    }

    /// Decisions begin. The embedded worker should have joined, or a machine might be rented in its place.
    pub(crate) fn begin(self: &Arc<Self>) {
        let (ticker, auditor) = (Arc::clone(self), Arc::clone(self));
        self.tick();
        self.spawn(async move { auditor.audit_daily().await });
        self.spawn(async move {
            loop {
                sleep(LEAST_TICK).await;
                let _ = timeout(TICK, ticker.stirred.notified()).await;
                ticker.tick();
            }
        });
    }

    /// Stops deciding, and ends the machines that are not to outlive the gateway.
    pub(crate) async fn close(&self, has_lost_leadership: bool) {
        self.tasks.lock().drain(..).for_each(|task| task.abort());
        let left = self.reconciler.close(has_lost_leadership).await;
        if !left.is_empty() {
            let machines = left.join(", ");
            tracing::warn!(
                machines,
                "these are left for the next gateway to adopt, and end themselves after their orphan_timeout"
            );
        }
    }

    pub(crate) fn coverage(&self, model: usize) -> Coverage {
        self.state.lock().fleet.coverage(model)
    }

    pub(crate) fn set_chores(&self, chores: Vec<BatchBacklog>, off_peak: Option<OffPeak>) {
        self.update(|state, _| state.fleet.set_chores(chores, off_peak));
    }

    /// Completes after the next tick.
    pub(crate) fn ticks(&self) -> watch::Receiver<()> {
        self.ticked.subscribe()
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.lock().push(tokio::spawn(task).abort_handle());
    }

    pub(crate) fn tick(&self) {
        let mut state = self.state.lock();
        state.sweep(Timestamp::now());
        state.fleet.tick(Timestamp::now());
        self.act(&mut state);
        self.ticked.send_replace(());
    }

    /// Tells the policy of an event, carries out what it says at once, and has it think again soon.
    fn update<T>(&self, event: impl FnOnce(&mut State, Timestamp) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = event(&mut state, Timestamp::now());
        self.act(&mut state);
        self.stirred.notify_one();
        outcome
    }

    fn act(&self, state: &mut State) {
        for action in state.fleet.take_actions() {
            match action {
                Action::Launch(id) => {
                    state.fleet.machine(&id).inspect(|machine| self.reconciler.launch(state.billed(&machine.contract)));
                }
                Action::End(id) => {
                    state.links.remove(&id).into_iter().for_each(Link::dismiss);
                    if !self.reconciler.end(&id) {
                        state.forget(&id);
                    }
                }
                Action::SetReplicas(id, models) => {
                    let Some(link) = state.links.get_mut(&id) else { continue };
                    let replicas: Vec<_> =
                        models.iter().filter_map(|&model| state.layout.replica(link, model)).collect();
                    link.spelled.retain(|model| replicas.iter().any(|replica| replica.model == *model));
                    link.send(Command::SetReplicas(replicas));
                }
                Action::Migrate(job) => state.cancel(job),
                Action::Record(decision) => self.tell(state, decision),
            }
        }
    }

    fn hear(&self, news: ProviderEvent) {
        self.update(|state, now| match news {
            ProviderEvent::Inherited(rental) => self.take_over(state, now, rental),
            ProviderEvent::Orphan(rental) => {
                let (subject, instance) = (rental.machine.id.clone(), rental.instance.clone().unwrap_or_default());
                let reason = format!(
                    "{instance} carries this deployment's id, but no launch answers for it, so it is being ended"
                );
                self.tell(
                    state,
                    Decision { at: now, action: "orphan", subject: subject.clone(), reason, notable: true },
                );
                state.orphans.push(subject.into());
                self.take_over(state, now, rental);
            }
            ProviderEvent::Launched { machine, instance } => _ = state.instances.insert(machine.into(), instance),
            ProviderEvent::LaunchFailed { machine, problem } => {
                state.fleet.launch_failed(now, &machine, &quoted(&problem))
            }
            ProviderEvent::Priced { machine, bill } => state.rebill(&machine, bill),
            ProviderEvent::Failed { machine, problem } => state.fleet.failed(now, &machine, &quoted(&problem)),
            ProviderEvent::Missing(machine) => state.fleet.missing(now, &machine),
            ProviderEvent::Gone(machine) => state.forget(&machine),
            ProviderEvent::Trouble { subject, problem } => {
                self.tell(state, Decision { at: now, action: "trouble", subject, reason: problem, notable: true });
            }
        });
    }

    /// The machine keeps the price that it was rented at, whatever the registry says now.
    fn take_over(&self, state: &mut State, now: Timestamp, Rental { machine, bill, instance, ending }: Rental) {
        let Some(pool) = state.layout.pool(&machine.pool) else { return };
        let tier = Tier::from_name(&machine.tier).unwrap_or(state.layout.pools[pool].tier);
        let contract = Contract { id: machine.id.into(), pool, tier, rate: bill.rate, started_at: machine.started_at };
        state.bills.insert(Arc::clone(&contract.id), bill);
        state.instances.extend(instance.map(|instance| (Arc::clone(&contract.id), instance)));
        if ending { state.fleet.adopt_ending(now, contract) } else { state.fleet.adopt(now, contract) }
    }

    fn tell(&self, state: &mut State, decision: Decision) {
        let Decision { at, action, subject, reason, .. } = &decision;
        tracing::info!(action, subject, reason, "decision");
        self.metrics.count_decision(action);
        let (action, subject, reason) = (action.to_string(), subject.clone(), reason.clone());
        if decision.notable {
            self.notifier.send(&format!("{subject}: {reason}"));
        }
        self.recorder.record_decision(aloft_ledger::Decision { at: *at, action, subject, reason });
        state.decisions.truncate(KEPT_DECISIONS - 1);
        state.decisions.push_front(decision);
    }
}

impl State {
    fn billed(&self, Contract { id, pool, tier, rate, started_at }: &Contract) -> Machine {
        let pool = self.layout.pools[*pool].name.clone();
        Machine { id: id.to_string(), pool, tier: tier.name().into(), rate: *rate, started_at: *started_at }
    }

    /// From now on the machine's time is charged to `bill`. Requests under way keep the price that they began at.
    fn rebill(&mut self, id: &str, bill: Machine) {
        let Some(Contract { id, tier, .. }) = self.fleet.machine(id).map(|machine| machine.contract.clone()) else {
            return;
        };
        self.fleet.reprice(&id, Tier::from_name(&bill.tier).unwrap_or(tier), bill.rate);
        if let Some(link) = self.links.get_mut(&id) {
            link.host = Arc::new(Host { id: Arc::clone(&id), bill: bill.clone(), hello: link.host.hello.clone() });
        }
        self.bills.insert(id, bill);
    }

    fn forget(&mut self, machine: &str) {
        self.fleet.gone(Timestamp::now(), machine);
        self.links.remove(machine);
        self.instances.remove(machine);
        self.bills.remove(machine);
        self.orphans.retain(|orphan| **orphan != *machine);
    }
}
