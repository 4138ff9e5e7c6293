//! The engines that a worker has, brought into line with those that it is told to have, and which has each sequence.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use aloft_types::model::Speed;
use aloft_types::protocol::{Command, Ending, Message, Replica, Report, Sequence, SequenceId, TokenBytes, Update};
use aloft_types::{EngineReport, RecentPrefixes, WorkerStats};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_util::task::TaskTracker;

use crate::host::Host;
use crate::instance::{DeviceLock, Instance, Notice, Order};

/// An engine with one more sequence than another must have this much more of a prompt cached to be given it.
const SEQUENCE_TOKENS: isize = 256;

type Sink = Box<dyn FnMut(Message) + Send>;

/// The handle on a worker's managed engines, which share one thread. Dropping it stops them.
pub struct Engines {
    inputs: UnboundedSender<Input>,
    thread: JoinHandle<()>,
}

enum Input {
    Command(Command),
    Connect(Sink),
    /// From one of the instances of the replica with this serial number.
    Notice {
        serial: u64,
        instance: usize,
        notice: Notice,
    },
    Stop,
}

struct Supervisor {
    host: Arc<Host>,
    inputs: UnboundedSender<Input>,
    sink: Sink,
    connection: u64,
    replicas: Vec<Managed>,
    serials: u64,
    /// Each sequence's replica, by serial number, and its instance.
    places: HashMap<SequenceId, (u64, usize)>,
    vocabularies: HashMap<String, Arc<TokenBytes>>,
    locks: Vec<DeviceLock>,
    /// The tasks of replicas that are no longer wanted, and may still hold memory.
    stopping: Vec<TaskTracker>,
}

struct Managed {
    serial: u64,
    replica: Replica,
    instances: Vec<InstanceState>,
    /// The gateway has been told that it is loaded.
    is_open: bool,
    tasks: TaskTracker,
}

struct InstanceState {
    orders: UnboundedSender<Order>,
    ready: Option<(Speed, EngineReport)>,
    /// Why it is being started again.
    problem: Option<String>,
    sequences: usize,
    prefixes: RecentPrefixes,
    kv_usage: f64,
}

impl Engines {
    pub fn spawn(host: Host) -> std::io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (inputs, inbox) = unbounded_channel();
        let supervisor = Supervisor {
            locks: (0..host.gpus.len().max(1)).map(|_| DeviceLock::default()).collect(),
            host: Arc::new(host),
            inputs: inputs.clone(),
            sink: Box::new(drop),
            connection: 0,
            replicas: Vec::new(),
            serials: 0,
            places: HashMap::new(),
            vocabularies: HashMap::new(),
            stopping: Vec::new(),
        };
        let thread =
            thread::Builder::new().name("engines".into()).spawn(move || runtime.block_on(supervisor.run(inbox)))?;
        Ok(Self { inputs, thread })
    }

    /// Ends the sequences of the connection before, and keeps its engines.
    pub fn connect(&self, sink: Sink) {
        let _ = self.inputs.send(Input::Connect(sink));
    }

    /// Of the replicas in a command, it takes only those that have an engine.
    pub fn obey(&self, command: Command) {
        let _ = self.inputs.send(Input::Command(command));
    }

    pub fn has_crashed(&self) -> bool {
        self.thread.is_finished()
    }
}

impl Drop for Engines {
    fn drop(&mut self) {
        let _ = self.inputs.send(Input::Stop);
    }
}

impl Supervisor {
    async fn run(mut self, mut inbox: UnboundedReceiver<Input>) {
        while let Some(input) = inbox.recv().await {
            match input {
                Input::Command(command) => self.obey(command),
                Input::Connect(sink) => self.connect(sink),
                Input::Notice { serial, instance, notice } => self.hear(serial, instance, notice),
                Input::Stop => return,
            }
        }
    }

    fn connect(&mut self, sink: Sink) {
        self.sink = sink;
        self.connection += 1;
        self.places.clear();
        for instance in self.replicas.iter_mut().flat_map(|managed| &mut managed.instances) {
            instance.sequences = 0;
            let _ = instance.orders.send(Order::Reconnect(self.connection));
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Start(sequences) => sequences.into_iter().for_each(|sequence| self.start(sequence)),
            Command::SetVocabulary { model, token_bytes } => _ = self.vocabularies.insert(model, token_bytes),
            Command::Cancel(id) => {
                if let Some(instance) = self.places.get(&id).copied().and_then(|place| self.instance(place)) {
                    let _ = instance.orders.send(Order::Cancel(id));
                }
            }
            Command::SetReplicas(replicas) => self.set_replicas(replicas),
            Command::Shutdown => self.set_replicas(Vec::new()),
        }
    }

    fn set_replicas(&mut self, mut wanted: Vec<Replica>) {
        wanted.retain(|replica| replica.engine.is_some());
        self.vocabularies.retain(|model, _| wanted.iter().any(|replica| replica.model == *model));
        let unwanted: Vec<_> = self.replicas.extract_if(.., |managed| !wanted.contains(&managed.replica)).collect();
        for managed in unwanted {
            // An engine cannot be resized.
            if managed.is_open && wanted.iter().any(|replica| replica.model == managed.replica.model) {
                let (model, problem) = (managed.replica.model.clone(), "its share of the memory has changed".into());
                (self.sink)(Message::Unloaded { model, problem });
            }
            self.stop(managed);
        }
        for replica in wanted {
            match self.replicas.iter().find(|managed| managed.replica == replica) {
                Some(managed) => {
                    managed.announcement().filter(|_| managed.is_open).into_iter().for_each(&mut self.sink)
                }
                None => self.launch(replica),
            }
        }
    }

    fn launch(&mut self, replica: Replica) {
        let Some(launch) = replica.engine.as_deref() else { return };
        let groups = self.host.groups(launch.settings.gpus);
        if groups.is_empty() {
            let problem =
                format!("it needs {} GPUs, and the worker has {}", launch.settings.gpus, self.host.gpus.len());
            return (self.sink)(Message::LoadFailed { model: replica.model, problem });
        }
        self.serials += 1;
        self.stopping.retain(|tasks| !tasks.is_empty());
        let (serial, tasks, mut instances) = (self.serials, TaskTracker::new(), Vec::new());
        for (index, devices) in groups.into_iter().enumerate() {
            let ((orders, inbox), inputs) = (unbounded_channel(), self.inputs.clone());
            let instance = Instance {
                replica: replica.clone(),
                launch: launch.clone(),
                host: Arc::clone(&self.host),
                locks: self.locks[devices.clone()].to_vec(),
                devices,
                connection: self.connection,
                orders: inbox,
                notify: Box::new(move |notice| _ = inputs.send(Input::Notice { serial, instance: index, notice })),
            };
            let predecessors = self.stopping.clone();
            tasks.spawn(instance.run(async move {
                for tasks in predecessors {
                    tasks.wait().await;
                }
            }));
            let prefixes = RecentPrefixes::default();
            instances.push(InstanceState { orders, ready: None, problem: None, sequences: 0, prefixes, kv_usage: 0.0 });
        }
        tasks.close();
        self.replicas.push(Managed { serial, replica, instances, is_open: false, tasks });
    }

    /// Its instances stop when their orders close.
    fn stop(&mut self, managed: Managed) {
        tracing::info!(model = managed.replica.model, "unloaded");
        let displaced = self.places.extract_if(|_, (serial, _)| *serial == managed.serial);
        let report: Report = displaced.map(|(id, _)| (id, Update::Ended(Ending::NotLoaded))).collect();
        if !report.is_empty() {
            (self.sink)(Message::Report(report));
        }
        self.stopping.push(managed.tasks);
    }

    fn start(&mut self, sequence: Sequence) {
        let managed = self.replicas.iter_mut().find(|managed| managed.replica.model == sequence.model);
        let Some((managed, index)) = managed.and_then(|managed| managed.place(&sequence).map(|at| (managed, at)))
        else {
            return (self.sink)(Message::Report(vec![(sequence.id, Update::Ended(Ending::NotLoaded))]));
        };
        self.places.insert(sequence.id, (managed.serial, index));
        let vocabulary = self.vocabularies.get(&sequence.model).cloned();
        let _ = managed.instances[index].orders.send(Order::Start(Box::new(sequence), vocabulary));
    }

    fn hear(&mut self, serial: u64, index: usize, notice: Notice) {
        let Some(place) = self.replicas.iter().position(|managed| managed.serial == serial) else { return };
        let managed = &mut self.replicas[place];
        let instance = &mut managed.instances[index];
        match notice {
            Notice::Report(connection, report) if connection == self.connection => {
                let ended = report.iter().filter(|(_, update)| matches!(update, Update::Ended(_)));
                instance.sequences -= ended.filter(|(id, _)| self.places.remove(id).is_some()).count();
                (self.sink)(Message::Report(report));
            }
            Notice::Report(..) => {}
            Notice::Stats(activity, kv_usage) => {
                instance.kv_usage = kv_usage;
                let kv_pages = vec![(managed.replica.model.clone(), managed.kv_pages())];
                (self.sink)(Message::Stats(WorkerStats { activity, kv_pages }));
            }
            Notice::Ready(speed, report) => {
                (instance.ready, instance.problem) = (Some((speed, report)), None);
                let is_starting = |instance: &InstanceState| instance.ready.is_none() && instance.problem.is_none();
                managed.is_open |= !managed.instances.iter().any(is_starting);
                managed.announcement().filter(|_| managed.is_open).into_iter().for_each(&mut self.sink);
            }
            // The replica stays open for as long as any of its engines is up.
            Notice::Down(problem) => {
                (instance.ready, instance.prefixes, instance.kv_usage) = Default::default();
                instance.problem = Some(problem.clone());
                if managed.is_open {
                    let announcement = managed.announcement();
                    managed.is_open = announcement.is_some();
                    (self.sink)(
                        announcement.unwrap_or(Message::Unloaded { model: managed.replica.model.clone(), problem }),
                    );
                }
            }
            Notice::Failed(problem) if managed.is_open => {
                instance.problem = Some(problem);
                managed.announcement().into_iter().for_each(&mut self.sink);
            }
            Notice::Failed(problem) => {
                let managed = self.replicas.remove(place);
                (self.sink)(Message::LoadFailed { model: managed.replica.model.clone(), problem });
                self.stop(managed);
            }
        }
    }

    fn instance(&self, (serial, index): (u64, usize)) -> Option<&InstanceState> {
        self.replicas.iter().find(|managed| managed.serial == serial).map(|managed| &managed.instances[index])
    }
}

impl Managed {
    /// It is as fast as its slowest engine. `None` if none is up.
    fn announcement(&self) -> Option<Message> {
        let ready = self.instances.iter().filter_map(|instance| instance.ready.as_ref());
        let (speed, report) = ready.max_by_key(|(speed, _)| speed.per_output_token)?;
        let down = self.instances.iter().filter_map(|instance| instance.problem.clone()).collect();
        let engine = Some(EngineReport { down, ..report.clone() });
        Some(Message::Loaded { model: self.replica.model.clone(), speed: *speed, engine, times: Default::default() })
    }

    /// Chooses the emptiest engine that is up, unless another has much of the prompt.
    fn place(&mut self, sequence: &Sequence) -> Option<usize> {
        let prefixes = if self.instances.len() > 1 { sequence.prefixes() } else { Default::default() };
        let ready = self.instances.iter_mut().enumerate().filter(|(_, instance)| instance.ready.is_some());
        let (index, instance) = ready.min_by_key(|(_, instance)| {
            instance.sequences as isize * SEQUENCE_TOKENS - instance.prefixes.cached_tokens(&prefixes) as isize
        })?;
        instance.sequences += 1;
        instance.prefixes.remember(&prefixes, instance.ready.as_ref()?.1.capacity.kv_tokens);
        Some(index)
    }

    /// That its sequences hold on each device, on average, of the pages that the gateway counts on.
    fn kv_pages(&self) -> usize {
        let usage: f64 = self.instances.iter().map(|instance| instance.kv_usage).sum();
        (usage / self.instances.len() as f64 * self.replica.kv_pages as f64).ceil() as usize
    }
}
