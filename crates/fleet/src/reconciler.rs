//! Makes the machines that exist the ones that were decided on.
//!
//! Each rental is a task of its own (see `rental.rs`), and each pool has one that lists. A listed machine
//! that no rental answers for is an orphan, and becomes a rental that is ending.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::{Ledger, Machine, Recorder, Rental};
use aloft_types::{Named, Pool};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::lister::{Lister, Listing};
use crate::pool_driver::{PoolDriver, ProviderEvent};
use crate::provider::{DeploymentInfo, Instance, ProviderFactory, TOKEN_PREFIX};
use crate::rental::RentalTask;

/// At shutdown, for the machines that do not outlive the gateway.
const CLOSE_LIMIT: Duration = Duration::from_secs(5);

pub struct Reconciler {
    /// By pool.
    drivers: Mutex<HashMap<String, Arc<PoolDriver>>>,
    /// Rented in pools that the registry no longer has.
    strays: Mutex<Vec<Rental>>,
    site: DeploymentInfo,
    open_provider: ProviderFactory,
    ledger: Ledger,
    recorder: Recorder,
    events: UnboundedSender<ProviderEvent>,
    closing: watch::Sender<bool>,
}

impl Reconciler {
    /// By the time that it returns, `events` has every machine that was inherited.
    pub async fn start(
        pools: &[Pool],
        site: DeploymentInfo,
        open_provider: ProviderFactory,
        ledger: &Ledger,
        recorder: &Recorder,
        events: UnboundedSender<ProviderEvent>,
    ) -> Result<Self, aloft_ledger::Error> {
        let (ledger, recorder) = (ledger.clone(), recorder.clone());
        let reconciler = Self {
            drivers: Mutex::default(),
            strays: Mutex::default(),
            site,
            open_provider,
            ledger: ledger.clone(),
            recorder,
            events: events.clone(),
            closing: watch::Sender::new(false),
        };
        let drivers: Vec<_> = pools.iter().filter_map(|pool| reconciler.add(pool)).collect();
        for rental in ledger.rentals().await? {
            if let Some(driver) = reconciler.driver(&rental.machine.pool) {
                let Pool { orphan_timeout, max_lifetime, .. } = driver.pool();
                if let Some(outliving) = orphan_timeout.filter(|_| rental.instance.is_some() && !rental.ending) {
                    let expiry = max_lifetime.map_or(Timestamp::MAX, |lifetime| rental.machine.started_at + lifetime);
                    ledger.presume_running(&rental.bill.id, outliving, expiry.min(Timestamp::now())).await?;
                }
                driver.tell(ProviderEvent::Inherited(rental.clone()));
                driver.keep(rental, true);
            } else {
                let Machine { id, pool, .. } = &rental.machine;
                let problem = format!(
                    "its pool `{pool}` is no longer one that aloft rents in, so aloft cannot end it. Its worker is refused and \
                     will end itself; check that the provider no longer has {}, then clear it with `aloft drain {id}`",
                    rental.instance.as_deref().unwrap_or(id)
                );
                let _ = events.send(ProviderEvent::Trouble { subject: id.clone(), problem });
                reconciler.strays.lock().push(rental);
            }
        }
        drivers.into_iter().for_each(|driver| _ = tokio::spawn(driver.watch()));
        Ok(reconciler)
    }

    /// Takes on a new pool, or a known one's new settings.
    pub fn configure(&self, pool: &Pool) {
        match self.driver(&pool.name).zip((self.open_provider)(pool, &self.site)) {
            Some((driver, provider)) => *driver.terms.lock() = (pool.clone(), provider),
            None => _ = self.add(pool).map(|driver| tokio::spawn(driver.watch())),
        }
    }

    pub fn launch(&self, machine: Machine) {
        if let Some(driver) = self.driver(&machine.pool) {
            driver.keep(Rental::new(machine), false);
        }
    }

    /// False if the machine is not a rented one.
    pub fn end(&self, machine: &str) -> bool {
        let end = |rental: &watch::Sender<Rental>| rental.send_modify(|rental| rental.ending = true);
        self.drivers.lock().values().any(|driver| driver.rentals.lock().get(machine).map(end).is_some())
    }

    /// Such a machine costs nothing yet.
    pub fn is_unplaced(&self, machine: &str) -> bool {
        self.drivers.lock().values().any(|driver| driver.unplaced.lock().contains(machine))
    }

    /// Its cloud has said that it is taking the machine back.
    pub fn note_notice(&self, machine: &str) {
        for driver in self.drivers.lock().values().filter(|driver| driver.rentals.lock().contains_key(machine)) {
            driver.noticed.lock().entry(machine.into()).or_insert_with(tokio::time::Instant::now);
        }
    }

    pub fn strays(&self) -> Vec<Rental> {
        self.strays.lock().clone()
    }

    /// An operator has seen to it. False if it is no stray.
    pub fn forget_stray(&self, machine: &str) -> bool {
        let Some(stray) = self.strays.lock().extract_if(.., |stray| stray.machine.id == machine).next() else {
            return false;
        };
        let ledger = self.ledger.clone();
        // If this fails, the next gateway reports the machine again.
        tokio::spawn(async move { ledger.close_rental(&stray.machine.id).await });
        true
    }

    /// Lists a pool soon, because one of its machines may have gone.
    pub fn look(&self, pool: &str) {
        self.driver(pool).inspect(|driver| driver.lister.hurry());
    }

    /// Why a pool's machines could not be listed, the last time.
    pub fn problem(&self, pool: &str) -> Option<String> {
        self.driver(pool)?.lister.problem()
    }

    /// The machine that a launch's token was made for, while it is wanted.
    pub fn machine_of(&self, token: &str) -> Option<Machine> {
        let (id, _) = token.strip_prefix(TOKEN_PREFIX)?.rsplit_once('-')?;
        // blake3 compares hashes in constant time.
        (blake3::hash(token.as_bytes()) == blake3::hash(self.site.join_token(id).as_bytes())).then_some(())?;
        let rental =
            self.drivers.lock().values().find_map(|driver| Some(driver.rentals.lock().get(id)?.borrow().clone()))?;
        (!rental.ending).then_some(rental.machine)
    }

    /// Ends the machines that do not outlive the gateway, and returns the ids of those that are left. A gateway that
    /// has lost the leadership leaves them all, since its successor may be using them.
    pub async fn close(&self, has_lost_leadership: bool) -> Vec<String> {
        let ids = |wanted: fn(&PoolDriver) -> bool| -> Vec<String> {
            let drivers = self.drivers.lock();
            let drivers = drivers.values().filter(|driver| wanted(driver));
            drivers.flat_map(|driver| driver.rentals.lock().keys().cloned().collect::<Vec<_>>()).collect()
        };
        let mortal = || ids(|driver| !driver.provider().capabilities().outlives_gateway);
        if has_lost_leadership {
            return ids(|_| true);
        }
        self.closing.send_replace(true);
        mortal().iter().for_each(|id| _ = self.end(id));
        let ended = async {
            while !mortal().is_empty() {
                sleep(Duration::from_millis(20)).await;
            }
        };
        let _ = timeout(CLOSE_LIMIT, ended).await;
        ids(|_| true)
    }

    fn driver(&self, pool: &str) -> Option<Arc<PoolDriver>> {
        self.drivers.lock().get(pool).cloned()
    }

    /// `None` for a pool that aloft does not rent in.
    fn add(&self, pool: &Pool) -> Option<Arc<PoolDriver>> {
        let driver = Arc::new(PoolDriver {
            terms: Mutex::new((pool.clone(), (self.open_provider)(pool, &self.site)?)),
            site: self.site.clone(),
            lister: Lister::new(),
            ledger: self.ledger.clone(),
            recorder: self.recorder.clone(),
            rentals: Mutex::default(),
            unplaced: Mutex::default(),
            noticed: Mutex::default(),
            events: self.events.clone(),
            closing: self.closing.subscribe(),
        });
        self.drivers.lock().insert(pool.name.clone(), Arc::clone(&driver));
        Some(driver)
    }
}

impl PoolDriver {
    fn keep(self: &Arc<Self>, rental: Rental, is_inherited: bool) {
        let (id, rental) = (rental.machine.id.clone(), watch::Sender::new(rental));
        self.rentals.lock().insert(id, rental.clone());
        tokio::spawn(RentalTask::new(Arc::clone(self), rental).run(is_inherited));
    }

    async fn watch(self: Arc<Self>) {
        let mut was_failing = false;
        let inspect = |listing: &Listing| {
            match &listing.instances {
                // These might be another gateway's.
                Ok(_) if !self.site.leadership.is_valid() => {}
                Ok(instances) => instances.iter().for_each(|instance| self.claim(instance)),
                Err(problem) if !was_failing => {
                    let problem = format!("its machines cannot be listed, so none is launched: {problem}");
                    self.tell(ProviderEvent::Trouble { subject: self.pool().name, problem });
                }
                Err(_) => {}
            }
            was_failing = listing.instances.is_err();
        };
        self.lister.run(|| self.provider(), inspect).await;
    }

    /// A second machine with one token is an orphan too: it comes of a launch that was not idempotent.
    fn claim(self: &Arc<Self>, Instance { instance, machine, rate: price, .. }: &Instance) {
        let answers_for_it = |rental: &watch::Sender<Rental>| {
            let rental = rental.borrow();
            rental.instance.as_ref().map_or(rental.machine.id == *machine, |known| known == instance)
        };
        if !self.rentals.lock().values().any(answers_for_it) {
            let Pool { name, tier, rate, .. } = &self.pool();
            let started_at = Timestamp::now();
            let id = format!("{name}-{}", &blake3::hash(format!("{instance} {started_at}").as_bytes()).to_hex()[..8]);
            let machine =
                Machine { id, pool: name.clone(), tier: tier.name().into(), rate: price.or(*rate), started_at };
            let rental = Rental { instance: Some(instance.clone()), ending: true, ..Rental::new(machine) };
            self.tell(ProviderEvent::Orphan(rental.clone()));
            self.keep(rental, false);
        }
    }
}
