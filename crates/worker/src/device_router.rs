//! Which of a machine's devices has each sequence, and how their messages add up to the machine's.
//!
//! A second on one of four devices is reported as a quarter of a second, which splits the machine's price among them.

use std::collections::HashMap;

use aloft_types::RecentPrefixes;
use aloft_types::model::{PAGE_TOKENS, Speed};
use aloft_types::protocol::{Command, Message, Replica, Report, Sequence, SequenceId, Update};
use aloft_types::{Activity, WorkerStats};

/// A device with one more sequence than another must have this much more of a prompt cached to be given it.
const SEQUENCE_TOKENS: usize = 256;

pub struct DeviceRouter {
    devices: Vec<Device>,
    places: HashMap<SequenceId, usize>,
    replicas: Vec<Replica>,
    /// The speeds of the devices that have loaded each model.
    loaded: HashMap<String, HashMap<usize, Speed>>,
    connection: u64,
}

#[derive(Default)]
struct Device {
    sequences: usize,
    /// By model.
    prefixes: HashMap<String, RecentPrefixes>,
    kv_pages: Vec<(String, usize)>,
}

impl DeviceRouter {
    pub fn new(devices: usize) -> Self {
        let (places, replicas, loaded) = Default::default();
        Self { devices: (0..devices).map(|_| Device::default()).collect(), places, replicas, loaded, connection: 0 }
    }

    /// Forgets every sequence, and returns the number of the new connection.
    pub fn reconnect(&mut self) -> u64 {
        self.places.clear();
        self.devices.iter_mut().for_each(|device| device.sequences = 0);
        self.connection += 1;
        self.connection
    }

    /// Each device's part of a command.
    pub fn assign(&mut self, command: Command) -> Vec<(usize, Command)> {
        match command {
            _ if self.devices.len() == 1 => vec![(0, command)],
            Command::Start(sequences) => {
                let mut parts = vec![Vec::new(); self.devices.len()];
                // The answers to one prompt stay together, to share its pages.
                for choices in sequences.chunk_by(|a, b| a.prompt == b.prompt) {
                    parts[self.place(choices)].extend_from_slice(choices);
                }
                let parts = parts.into_iter().enumerate().filter(|(_, part)| !part.is_empty());
                parts.map(|(device, part)| (device, Command::Start(part))).collect()
            }
            Command::Cancel(id) => self.places.get(&id).map(|&device| (device, command)).into_iter().collect(),
            Command::SetVocabulary { .. } | Command::SetReplicas(_) | Command::Shutdown => {
                if let Command::SetReplicas(replicas) = &command {
                    self.set_replicas(replicas);
                }
                (0..self.devices.len()).map(|device| (device, command.clone())).collect()
            }
        }
    }

    /// What the gateway is to hear of one device's message.
    pub fn merge(&mut self, connection: u64, device: usize, message: Message) -> Option<Message> {
        match message {
            _ if self.devices.len() == 1 => Some(message),
            _ if connection != self.connection => None,
            Message::Report(report) => Some(Message::Report(self.book(report))),
            Message::Stats(stats) => Some(Message::Stats(self.average(device, stats))),
            Message::Loaded { model, speed, engine, times } => {
                let speeds = self.loaded.entry(model.clone()).or_default();
                speeds.insert(device, speed);
                let speed = *speeds.values().max_by_key(|speed| speed.per_output_token)?;
                (speeds.len() == self.devices.len()).then_some(Message::Loaded { model, speed, engine, times })
            }
            Message::Unloaded { model, problem } => {
                if let Some(speeds) = self.loaded.get_mut(&model) {
                    speeds.remove(&device);
                }
                Some(Message::Unloaded { model, problem })
            }
            _ => Some(message),
        }
    }

    fn set_replicas(&mut self, replicas: &[Replica]) {
        // Every device answers anew for every model.
        self.loaded.clear();
        self.replicas = replicas.to_vec();
        for device in &mut self.devices {
            device.prefixes.retain(|model, _| replicas.iter().any(|replica| replica.model == *model));
        }
    }

    fn place(&mut self, choices: &[Sequence]) -> usize {
        let Sequence { model, prompt, .. } = &choices[0];
        let prefixes = choices[0].prefixes();
        let cost = |(_, device): &(usize, &Device)| {
            let cached = device.prefixes.get(model).map_or(0, |recent| recent.cached_tokens(&prefixes));
            device.sequences * SEQUENCE_TOKENS + prompt.len() - cached
        };
        let index = self.devices.iter().enumerate().min_by_key(cost).map_or(0, |(index, _)| index);
        let device = &mut self.devices[index];
        if let Some(replica) = self.replicas.iter().find(|replica| replica.model == *model) {
            device.prefixes.entry(model.clone()).or_default().remember(&prefixes, replica.kv_pages * PAGE_TOKENS);
        }
        device.sequences += choices.len();
        self.places.extend(choices.iter().map(|sequence| (sequence.id, index)));
        index
    }

    fn book(&mut self, mut report: Report) -> Report {
        let count = self.devices.len() as u32;
        for (id, update) in &mut report {
            match update {
                Update::Used(time) => (time.input, time.output) = (time.input / count, time.output / count),
                Update::Ended(_) => self.places.remove(id).into_iter().for_each(|at| self.devices[at].sequences -= 1),
                _ => {}
            }
        }
        report
    }

    fn average(&mut self, device: usize, WorkerStats { activity, kv_pages }: WorkerStats) -> WorkerStats {
        let count = self.devices.len();
        self.devices[device].kv_pages = kv_pages;
        let mean = |(model, _): &(String, usize)| {
            let all = self.devices.iter().flat_map(|device| &device.kv_pages).filter(|(other, _)| other == model);
            (model.clone(), all.map(|(_, pages)| pages).sum::<usize>().div_ceil(count))
        };
        let [prefill, decode] = [activity.prefill, activity.decode].map(|time| time / count as u32);
        let limited = activity.limited.map(|time| time / count as u32);
        WorkerStats {
            activity: Activity { prefill, decode, limited, ..activity },
            kv_pages: self.devices[device].kv_pages.iter().map(mean).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use aloft_testkit::sequence;
    use aloft_types::protocol::{Ending, Files};
    use aloft_types::{BatchLimits, DeviceTime, KvPrecision, Precision, Source, TokenId};

    use super::*;

    fn router(devices: usize) -> DeviceRouter {
        let replica = Replica {
            draft: None,
            adapter_bytes: 0,
            model: sequence(0, &[0], 1).model,
            files: Files { source: Source::hub("a/b"), digests: Vec::new() },
            precision: Precision::Q8,
            kv_precision: KvPrecision::Auto,
            batch: BatchLimits::default(),
            context: 4_096,
            kv_pages: 1_000,
            engine: None,
        };
        let mut router = DeviceRouter::new(devices);
        assert_eq!(router.assign(Command::SetReplicas(vec![replica])).len(), devices);
        router
    }

    fn start(router: &mut DeviceRouter, id: u64, prompt: &[TokenId]) -> usize {
        router.assign(Command::Start(vec![sequence(id, prompt, 1)]))[0].0
    }

    #[test]
    fn a_sequence_goes_to_the_emptiest_device_unless_another_has_its_prompt() {
        let mut router = router(3);
        assert_eq!([1, 2, 3].map(|id| start(&mut router, id, &[id as TokenId; 600])), [0, 1, 2]);
        assert_eq!([4, 5, 6, 7].map(|id| start(&mut router, id, &[2; 700])), [1, 1, 1, 0]);
        assert_eq!(router.assign(Command::Cancel(SequenceId(3)))[0].0, 2);

        router.merge(0, 2, Message::Report(vec![(SequenceId(3), Update::Ended(Ending::Cancelled))]));
        assert!(router.assign(Command::Cancel(SequenceId(3))).is_empty());
        let choices = router.assign(Command::Start((8..12).map(|id| sequence(id, &[9; 20], 1)).collect()));
        assert!(matches!(&choices[..], [(2, Command::Start(all))] if all.len() == 4));
    }

    #[test]
    fn a_model_is_loaded_once_every_device_has_it_and_is_as_fast_as_the_slowest() {
        let speed = |time| Speed { per_input_token: Duration::ZERO, per_output_token: Duration::from_millis(time) };
        let (mut router, loaded) = (router(2), |time| Message::Loaded {
            model: "m".into(),
            speed: speed(time),
            engine: None,
            times: Default::default(),
        });
        assert!(router.merge(0, 1, loaded(9)).is_none() && router.merge(0, 1, loaded(9)).is_none());
        assert!(matches!(router.merge(0, 0, loaded(5)), Some(Message::Loaded { speed: told, .. }) if told == speed(9)));
    }

    #[test]
    fn each_device_has_its_part_of_the_machines_time_and_a_past_connection_has_none() {
        let used = |seconds| {
            vec![(
                SequenceId(1),
                Update::Used(DeviceTime { output: Duration::from_secs(seconds), ..Default::default() }),
            )]
        };
        let mut router = router(4);
        assert!(matches!(router.merge(0, 3, Message::Report(used(8))), Some(Message::Report(told)) if told == used(2)));
        router.reconnect();
        assert!(router.merge(0, 3, Message::Report(used(8))).is_none());
    }
}
