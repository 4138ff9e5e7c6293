//! The machines behind upstreams' URLs: their bills, their busy time, and draining them.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use aloft_fleet::Finding;
use aloft_ledger::{Machine, Meter, PER_TOKEN, Recorder};
use aloft_policy::{BusyTime, Stay};
use aloft_registry::{HourlyServer, Price, Upstream};
use aloft_types::{DeviceTime, Named, NanoUsd};
use aloft_wire::admin::MachineState;
use jiff::Timestamp;
use parking_lot::Mutex;

/// As for a worker, a machine is marked idle once it has had no request for this long.
const IDLE_AFTER: Duration = Duration::from_secs(5);

/// What outlives each catalog's upstreams.
pub struct Hosts {
    recorder: Recorder,
    salt_key: [u8; 32],
    /// By URL. A host is billed until no model names it and its last request has ended.
    hourly: Mutex<BTreeMap<String, Weak<Host>>>,
}

pub struct Host {
    recorder: Recorder,
    state: Mutex<State>,
}

struct State {
    bill: Machine,
    /// `Some` while its time is being billed.
    meter: Option<Meter>,
    busy: BusyTime,
    is_closed: bool,
}

/// A request's time on a host. Unless it is ended with its work, the request pays for none of that time.
pub struct Visit<'a> {
    host: &'a Host,
    stay: Option<Stay>,
    /// A request keeps the price that it began at.
    pub bill: Machine,
}

impl Hosts {
    /// `secret` is the deployment's.
    pub fn new(recorder: Recorder, secret: &str) -> Self {
        let salt_key = blake3::derive_key("aloft 2026 upstream cache salts", secret.as_bytes());
        Self { recorder, salt_key, hourly: Mutex::default() }
    }

    /// Every model that pays for a URL by the hour shares one host. It is not billed until [`Self::bill`].
    pub(super) fn host(&self, settings: &Upstream, url: &str) -> Arc<Host> {
        let new_host = || {
            let now = Timestamp::now();
            let bill =
                Machine { id: new_id(), pool: settings.pool(), tier: PER_TOKEN.into(), rate: None, started_at: now };
            let state = State { bill, meter: None, busy: BusyTime::new(now), is_closed: false };
            Arc::new(Host { recorder: self.recorder.clone(), state: Mutex::new(state) })
        };
        if !matches!(settings.price, Some(Price::Hourly(_))) {
            return new_host();
        }
        let mut hourly = self.hourly.lock();
        hourly.retain(|_, host| host.strong_count() > 0);
        let host = hourly.get(url).and_then(Weak::upgrade).unwrap_or_else(new_host);
        hourly.insert(url.into(), Arc::downgrade(&host));
        host
    }

    /// From now on the hourly servers are billed as these upstreams say.
    pub fn bill(&self, upstreams: &[Upstream]) {
        for HourlyServer { url, pool, rate, tier } in HourlyServer::all_of(upstreams) {
            let Some(host) = self.hourly.lock().get(&url).and_then(Weak::upgrade) else { continue };
            let mut state = host.state.lock();
            let bill = &mut state.bill;
            if (&bill.pool, &*bill.tier, bill.rate) != (&pool, tier.name(), Some(rate)) {
                (bill.pool, bill.tier, bill.rate) = (pool, tier.name().into(), Some(rate));
                if !state.is_drained() {
                    state.open_bill(&self.recorder);
                }
            }
        }
    }

    /// Those that are being billed.
    pub fn findings(&self, now: Timestamp) -> Vec<Finding> {
        let finding = |(url, host): (&String, &Weak<Host>)| {
            let host = host.upgrade()?;
            let state = host.state.lock();
            state.meter.as_ref().map(|_| Finding {
                machine: state.bill.clone(),
                instance: Some(url.clone()),
                state: if state.is_closed { MachineState::Draining } else { MachineState::Ready },
                idle_for: state.busy.idle_for(now).filter(|time| *time >= IDLE_AFTER),
                orphaned: false,
            })
        };
        self.hourly.lock().iter().filter_map(finding).collect()
    }

    pub fn hourly_cost(&self) -> NanoUsd {
        let findings = self.findings(Timestamp::now());
        NanoUsd(findings.iter().filter_map(|finding| finding.machine.rate).map(|rate| rate.0.0).sum())
    }

    /// It is the same after a restart and on a standby, so the servers' prefix caches stay of use.
    pub(super) fn cache_salt(&self, workload: &str, clients_salt: Option<&str>) -> String {
        let mut hasher = blake3::Hasher::new_keyed(&self.salt_key);
        // A workload's name has no zero byte.
        hasher.update(workload.as_bytes()).update(&[0]).update(clients_salt.unwrap_or_default().as_bytes());
        hasher.finalize().to_hex().to_string()
    }
}

impl Host {
    pub fn bill(&self) -> Machine {
        self.state.lock().bill.clone()
    }

    /// Whether it takes new requests.
    pub fn is_open(&self) -> bool {
        !self.state.lock().is_closed
    }

    pub fn state_name(&self) -> &'static str {
        let state = self.state.lock();
        match (state.is_closed, state.is_drained()) {
            (false, _) => MachineState::Ready.name(),
            (true, false) => MachineState::Draining.name(),
            (true, true) => "drained",
        }
    }

    /// It takes no more requests, and its bill ends with the last of those that it has.
    pub fn drain(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        state.close_bill_if_drained();
    }

    pub fn resume(&self) {
        let mut state = self.state.lock();
        state.is_closed = false;
        if state.bill.rate.is_some() && state.meter.is_none() {
            state.open_bill(&self.recorder);
        }
    }

    /// `None` if it has been closed.
    pub fn visit(&self, estimated_prompt_tokens: usize) -> Option<Visit<'_>> {
        let mut state = self.state.lock();
        if state.is_closed {
            return None;
        }
        let stay = state.busy.enter(Timestamp::now(), estimated_prompt_tokens);
        Some(Visit { host: self, stay: Some(stay), bill: state.bill.clone() })
    }
}

impl State {
    fn is_drained(&self) -> bool {
        self.is_closed && self.busy.idle_for(Timestamp::now()).is_some()
    }

    /// The ledger has one price and one lifetime for each id, so a new bill has a new id.
    fn open_bill(&mut self, recorder: &Recorder) {
        self.meter = None;
        (self.bill.id, self.bill.started_at) = (new_id(), Timestamp::now());
        self.meter = Some(recorder.meter(self.bill.clone()));
    }

    fn close_bill_if_drained(&mut self) {
        if self.is_drained() {
            self.meter = None;
        }
    }
}

impl Visit<'_> {
    /// The request's share of the host's time.
    pub fn end(&mut self, prefill_tokens: usize, output_tokens: usize) -> DeviceTime {
        let Some(stay) = self.stay.take() else { return DeviceTime::default() };
        let mut state = self.host.state.lock();
        let share = state.busy.leave(Timestamp::now(), stay, prefill_tokens, output_tokens);
        state.close_bill_if_drained();
        share
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.end(0, 0);
    }
}

fn new_id() -> String {
    format!("upstream-{:08x}", fastrand::u32(..))
}
