//! The life of one rented machine. Every step is stored before it is taken and is safe to take twice,
//! so a gateway that is killed anywhere in here leaves the next one able to carry on.

use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::{Meter, Rental};
use aloft_types::{Pool, Span};
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use crate::lister::Listing;
use crate::pool_driver::{PoolDriver, ProviderEvent};
use crate::provider::{Condition, Instance, LaunchError, Order};

/// Between attempts to end a machine: the first, and the longest.
const END_PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(30)];
/// A person is told of a machine that is still there after this many, and of the first that is refused.
const NOTABLE_END_ATTEMPTS: u32 = 10;
/// A cloud that has not taken a machine this long after its notice is waited for no longer.
const NOTICE_LIMIT: Duration = Duration::from_secs(150);
/// For the end of a machine's bill to be stored.
const LAST_BILL_LIMIT: Duration = Duration::from_secs(5);

pub struct RentalTask {
    driver: Arc<PoolDriver>,
    rental: watch::Sender<Rental>,
    /// Until this time, the machine may exist without being listed.
    unlisted_until: Instant,
    /// Started once the machine is known to exist, and back-dated to its launch.
    meter: Option<Meter>,
}

impl RentalTask {
    pub fn new(driver: Arc<PoolDriver>, rental: watch::Sender<Rental>) -> Self {
        let lag = driver.provider().capabilities().list_lag;
        let mut task = Self { driver, rental, unlisted_until: Instant::now(), meter: None };
        task.unlisted_until += if task.now().instance.is_none() { lag } else { lag.saturating_sub(task.age()) };
        task
    }

    pub async fn run(mut self, is_inherited: bool) {
        let id = self.now().machine.id;
        match self.launch(is_inherited).await {
            Ok(()) => {
                self.watch().await;
                self.end().await;
            }
            Err(LaunchError::Unknown(problem)) => {
                self.driver.tell(ProviderEvent::LaunchFailed { machine: id.clone(), problem });
                self.end().await;
            }
            Err(LaunchError::Refused(problem)) => {
                self.driver.tell(ProviderEvent::LaunchFailed { machine: id.clone(), problem })
            }
        }
        if let Some(meter) = self.meter.take() {
            meter.end_no_earlier_than(
                self.now().machine.started_at + self.driver.provider().capabilities().least_billed,
            );
            // Once the rental is closed, no later gateway would finish its bill.
            let _ = timeout(LAST_BILL_LIMIT, self.driver.recorder.flush()).await;
        }
        // If this fails, the next gateway finds that the machine is gone.
        let _ = self.driver.ledger.close_rental(&id).await;
        self.driver.rentals.lock().remove(&id);
        self.driver.unplaced.lock().remove(&id);
        self.driver.noticed.lock().remove(&id);
        self.driver.tell(ProviderEvent::Gone(id));
    }

    async fn launch(&mut self, is_inherited: bool) -> Result<(), LaunchError> {
        if self.now().instance.is_some() || self.now().ending {
            return Ok(());
        }
        let (mut rental, site) = (self.rental.subscribe(), &self.driver.site);
        tokio::select! { () = site.leadership.wait_until_valid() => {}, _ = rental.wait_for(|rental| rental.ending) => return Ok(()) }
        // What cannot be listed could be forgotten. The list also shows a launch whose answer was lost.
        let mut listing = self.driver.lister.fresh().await;
        if is_inherited && !self.driver.provider().capabilities().is_idempotent {
            while self.find_in(&listing).await == Ok(None) && listing.began_at < self.unlisted_until {
                listing = self.driver.lister.after(listing.began_at).await;
            }
        }
        let instance = match self.find_in(&listing).await.map_err(LaunchError::Refused)? {
            Some(found) => found.instance,
            None if self.now().ending => return Ok(()),
            None => {
                let saved = self.driver.ledger.save_rental(&self.now()).await;
                saved.map_err(|error| LaunchError::Refused(format!("the ledger cannot be written: {error}")))?;
                let outcome = self.driver.provider().launch(&self.order()).await;
                self.unlisted_until = Instant::now() + self.driver.provider().capabilities().list_lag;
                let launched = outcome?;
                self.bill(&launched).await;
                launched.instance
            }
        };
        self.rental.send_modify(|rental| rental.instance = Some(instance.clone()));
        self.save().await;
        self.driver.tell(ProviderEvent::Launched { machine: self.now().machine.id, instance });
        Ok(())
    }

    /// Returns when the machine is to end.
    async fn watch(&mut self) {
        let (mut rental, mut listed_at, machine) = (self.rental.subscribe(), Instant::now(), self.now().machine.id);
        if self.meter.is_none() {
            self.driver.lister.hurry();
        }
        loop {
            let listing = tokio::select! {
                listing = self.driver.lister.after(listed_at) => listing,
                _ = rental.wait_for(|rental| rental.ending) => return,
            };
            listed_at = listing.began_at;
            let patience = self.driver.provider().capabilities().patience;
            let problem = match self.find_in(&listing).await.map(|found| found.map(|found| found.condition)) {
                Ok(None) if listed_at >= self.unlisted_until => {
                    self.driver.tell(ProviderEvent::Missing(machine.clone()));
                    continue;
                }
                Ok(Some(Condition::Unplaced(why))) if self.age() >= patience => {
                    format!("there was no capacity for it within {}: {why}", Span(patience))
                }
                Ok(Some(Condition::Stuck(why))) if self.age() >= patience => {
                    format!("it could not start within {}: {why}", Span(patience))
                }
                Ok(Some(Condition::Stopped(why))) => format!("it has stopped: {why}"),
                _ => continue,
            };
            self.driver.tell(ProviderEvent::Failed { machine: machine.clone(), problem });
        }
    }

    /// Returns only once a list shows that the machine is gone.
    async fn end(&mut self) {
        self.rental.send_modify(|rental| rental.ending = true);
        self.driver.right_to_end().await;
        self.save().await;
        self.await_free_preemption().await;
        let (mut instance, mut pause, mut was_refused) = (self.now().instance, END_PAUSES[0], false);
        for attempt in 1.. {
            self.driver.right_to_end().await;
            let outcome = match &instance {
                Some(instance) => self.driver.provider().terminate(instance).await,
                None => Ok(false),
            };
            if outcome == Ok(true) {
                self.unlisted_until = Instant::now();
                self.meter = self.meter.take().or_else(|| Some(self.driver.recorder.meter(self.now().bill)));
            }
            let refusal = outcome.err();
            let listing = self.driver.lister.fresh().await;
            let problem = match self.find_in(&listing).await {
                Ok(None) if listing.began_at >= self.unlisted_until => return,
                Ok(None) => {
                    sleep_until(
                        self.unlisted_until.min(Instant::now() + self.driver.provider().capabilities().list_interval),
                    )
                    .await;
                    continue;
                }
                Ok(Some(found)) if instance.replace(found.instance.clone()).is_none() => continue,
                Ok(Some(_)) => refusal.clone().unwrap_or("its provider still lists it".into()),
                Err(problem) => problem,
            };
            if attempt == NOTABLE_END_ATTEMPTS || (refusal.is_some() && !std::mem::replace(&mut was_refused, true)) {
                let problem = format!("it will not end, and is still being tried: {problem}");
                self.driver.tell(ProviderEvent::Trouble { subject: self.now().machine.id, problem });
            }
            sleep(pause).await;
            pause = (pause * 2).min(END_PAUSES[1]);
        }
    }

    async fn await_free_preemption(&mut self) {
        let Some(noticed_at) = self.driver.noticed.lock().get(&self.now().machine.id).copied() else { return };
        let deadline = noticed_at + NOTICE_LIMIT;
        let final_age = self.age() + deadline.saturating_duration_since(Instant::now());
        if final_age < self.driver.provider().capabilities().free_if_preempted_within {
            let until_gone = async {
                let mut listing = self.driver.lister.fresh().await;
                while self.find_in(&listing).await != Ok(None) {
                    listing = self.driver.lister.after(listing.began_at).await;
                }
            };
            let _ = timeout_at(deadline, until_gone).await;
        }
    }

    /// The machine's instance, if it is listed. That is proof that it exists, and can be listed.
    async fn find_in(&mut self, listing: &Listing) -> Result<Option<Instance>, String> {
        let Rental { machine, instance, .. } = self.now();
        let mut listed = listing.instances.as_ref()?.iter();
        let found =
            listed.find(|listed| instance.as_ref().map_or(listed.machine == machine.id, |own| *own == listed.instance));
        if let Some(found) = found {
            self.unlisted_until = listing.began_at;
            self.bill(found).await;
        }
        Ok(found.cloned())
    }

    /// Starts the bill of a machine that has hardware, and a new one whenever its price changes.
    async fn bill(&mut self, Instance { condition, rate, .. }: &Instance) {
        let Rental { machine, bill, instance, .. } = self.now();
        if matches!(condition, Condition::Unplaced(_)) {
            self.driver.unplaced.lock().insert(machine.id);
            return;
        }
        self.driver.unplaced.lock().remove(&machine.id);
        let new_price = rate.filter(|&rate| Some(rate) != bill.rate && self.driver.site.leadership.is_valid());
        // The first price that is heard of holds from the launch.
        let is_first = self.meter.is_none() && instance.is_none() && bill == machine;
        if self.meter.is_none() && !(is_first && new_price.is_some()) {
            self.meter = Some(self.driver.recorder.meter(bill));
        }
        if new_price.is_some() {
            let bill = machine.repriced(new_price, if is_first { machine.started_at } else { Timestamp::now() });
            self.meter = Some(self.driver.recorder.meter(bill.clone()));
            self.rental.send_modify(|rental| rental.bill = bill.clone());
            self.driver.tell(ProviderEvent::Priced { machine: machine.id, bill });
            self.save().await;
        }
    }

    fn order(&self) -> Order {
        let (Pool { name, provider, orphan_timeout, max_lifetime, .. }, site) =
            (&self.driver.pool(), &self.driver.site);
        let urls = if provider.is_local() { &site.local_urls } else { &site.join_urls };
        let mut arguments = ["worker", "--join", &urls.join(","), "--pool", name].map(String::from).to_vec();
        for (flag, time) in [("--orphan-timeout", orphan_timeout), ("--max-lifetime", max_lifetime)] {
            arguments.extend(time.iter().flat_map(|time| [flag.into(), format!("{}ms", time.as_millis())]));
        }
        let machine = self.now().machine.id;
        Order {
            join_token: site.join_token(&machine),
            machine,
            worker_arguments: arguments,
            max_lifetime_seconds: max_lifetime.map(|lifetime| lifetime.as_secs_f64().ceil() as u64),
        }
    }

    /// Once the intent is stored, the provider's list can make up for any later write that fails.
    async fn save(&self) {
        if let Err(error) = self.driver.ledger.save_rental(&self.now()).await {
            tracing::error!(%error, machine = self.now().machine.id, "cannot store a rental");
        }
    }

    fn now(&self) -> Rental {
        self.rental.borrow().clone()
    }

    fn age(&self) -> Duration {
        Timestamp::now().duration_since(self.now().machine.started_at).try_into().unwrap_or_default()
    }
}
