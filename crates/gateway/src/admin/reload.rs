//! Reading the registry again whenever that is asked for, and saying how it went.

use aloft_ledger::Event;
use aloft_registry::{Registry, TableChanges};
use aloft_types::{ApiError, ErrorKind, Hardware, Provider};
use aloft_wire::admin::RegistryStatus;
use jiff::Timestamp;

use super::state::{Admin, ReloadOutcome};
use crate::catalog::ResolvedRegistry;

impl Admin {
    /// Returns the number of this request.
    pub fn ask_for_reload(&self, actor: &str) -> u64 {
        actor.clone_into(&mut self.reloads.actor.lock());
        self.reloads.asked.send_modify(|asked| *asked += 1);
        *self.reloads.asked.borrow()
    }

    /// Carries out reloads, for ever. One that is overtaken by a newer request is given up.
    pub async fn follow(&self, read: impl AsyncFn() -> Result<ResolvedRegistry, String>) {
        let Ok(first) = self.catalog.now().map(|catalog| Registry::clone(&catalog.registry)) else { return };
        let mut asked = self.reloads.asked.subscribe();
        loop {
            let answered = self.reloads.outcome.borrow().answers;
            let Ok(answers) = asked.wait_for(|&asked| asked > answered).await.map(|asked| *asked) else { return };
            let reload = async {
                let resolved = read().await?;
                let needs_restart = fixed_at_start(&first, &resolved.registry);
                let events = self.changes_in(&resolved.registry);
                self.swap(resolved).await?;
                events.into_iter().for_each(|event| self.metering.recorder.record_event(event));
                Ok(needs_restart)
            };
            tokio::select! {
                result = reload => self.conclude(answers, result),
                _ = asked.changed() => {}
            }
        }
    }

    /// Asks for a reload, and waits for what comes of it.
    pub async fn reload(&self, actor: &str) -> Result<RegistryStatus, ApiError> {
        let (number, mut outcomes) = (self.ask_for_reload(actor), self.reloads.outcome.subscribe());
        let problem = outcomes
            .wait_for(|outcome| outcome.answers >= number)
            .await
            .ok()
            .and_then(|outcome| outcome.problem.clone());
        problem
            .map_or_else(|| Ok(self.registry_status()), |problem| Err(ApiError::new(ErrorKind::BadRegistry, problem)))
    }

    /// An event for each table in which `edited` differs from the registry in force.
    fn changes_in(&self, edited: &Registry) -> Vec<Event> {
        let Ok(catalog) = self.catalog.now() else { return Vec::new() };
        let actor = self.reloads.actor.lock().clone();
        let event = |TableChanges { table, changes }| {
            let workload = table.get(1).filter(|_| table[0] == "workloads").map(String::as_str);
            Event::new(&actor, "registry.reload", &table.join("."), changes.join("; ")).of_workload(workload)
        };
        edited.entries.changes_from(&catalog.registry.entries).into_iter().map(event).collect()
    }

    fn conclude(&self, answers: u64, result: Result<Vec<&'static str>, String>) {
        match &result {
            Ok(needs_restart) if needs_restart.is_empty() => tracing::info!("reloaded"),
            Ok(needs_restart) => {
                tracing::warn!(settings = needs_restart.join(", "), "reloaded, but these take a restart")
            }
            // The rest of the message quotes the file, which may hold a secret.
            Err(problem) => self.notifier.send(&format!(
                "The edited registry was refused, and the last good one keeps serving: {}",
                problem.lines().next().unwrap_or_default()
            )),
        }
        self.reloads.outcome.send_modify(|outcome| {
            *outcome = match result {
                Ok(needs_restart) => ReloadOutcome {
                    answers,
                    problem: None,
                    applied: outcome.applied + 1,
                    applied_at: Some(Timestamp::now()),
                    needs_restart,
                },
                Err(problem) => ReloadOutcome { answers, problem: Some(problem), ..outcome.clone() },
            }
        });
    }
}

/// The settings that differ, and that are read only at the start.
fn fixed_at_start(running: &Registry, edited: &Registry) -> Vec<&'static str> {
    let engine = |registry: &Registry| {
        let embedded = registry.pools.iter().find(|pool| pool.provider == Provider::Embedded);
        embedded.map(|pool| Hardware { memory_bytes: None, runs_engines: false, ..pool.hardware })
    };
    let ledger = |registry: &Registry| (registry.retention, registry.journal, registry.shared_storage);
    let sections = [
        ("[server]", running.server != edited.server),
        ("[cache]", running.cache != edited.cache),
        ("[ledger]", ledger(running) != ledger(edited)),
        ("[notifications]", running.webhook != edited.webhook),
        ("[tracing]", running.tracing != edited.tracing),
        ("`join_url`", running.fleet.join_urls != edited.fleet.join_urls),
        ("the embedded pool's `device`, `threads`, `kernels` and `cuda_graphs`", engine(running) != engine(edited)),
    ];
    sections.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect()
}
