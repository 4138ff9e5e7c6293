//! Keeping a run's figures.

use aloft_types::{ErrorKind, Tier};

use super::World;
use crate::outcome::Outcome;
use crate::simulate::results::{ModelRun, Run, Sample};
use crate::traffic::RequestSpec;

const SAMPLES: f64 = 336.0;

impl World<'_> {
    pub(super) fn record(&mut self, model: usize, outcome: &Outcome) {
        self.recorder.add(outcome);
        if let Some(recorder) = &mut self.models[model].recorder {
            recorder.add(outcome);
        }
    }

    pub(super) fn record_failure(&mut self, model: usize, spec: &RequestSpec, kind: ErrorKind) {
        if spec.due >= self.start {
            self.record(model, &Outcome { error: Some(kind.code().into()), ..Outcome::default() });
        }
    }

    pub(super) fn sample(&mut self) {
        let seconds = self.events.now() - self.start;
        let duration = self.setting.duration;
        if seconds >= self.samples.len() as f64 * duration / SAMPLES && seconds <= duration {
            self.samples.push(Sample {
                seconds,
                requests: self.recorder.requests(),
                misses: self.recorder.misses(),
                reserved: self.cloud.count(Tier::Reserved),
                spot: self.cloud.count(Tier::Spot),
                on_demand: self.cloud.count(Tier::OnDemand),
            });
        }
    }

    pub(super) fn conclude(mut self) -> Run {
        let setting = self.setting;
        let mut unanswered: Vec<usize> = self.assigned.values().map(|&(_, model)| model).collect();
        unanswered.extend(self.unassigned.values().map(|(request, _)| request.model));
        for model in unanswered {
            self.record(model, &Outcome { error: Some("unanswered".into()), ..Outcome::default() });
        }
        let mut run = self.cloud.account();
        run.billed_usd += self.fallback.billed_usd;
        run.fallback = setting.fallback.map(|_| self.fallback);
        for (model, state) in setting.models.iter().zip(&self.models) {
            let Some(recorder) = &state.recorder else { continue };
            let traffic = (recorder.requests() > 0).then(|| recorder.summary(setting.duration, |_| None));
            let meets_slo = traffic.as_ref().map(|traffic| traffic.slo_attainment >= setting.objective.attainment);
            let own = ModelRun { peak_replicas: state.peak_replicas, loads: state.loads, meets_slo, traffic };
            run.models.insert(model.name.into(), own);
        }
        let summary = self.recorder.summary(setting.duration, |_| Some(run.billed_usd));
        let machines = self.samples.iter().map(|sample| sample.reserved + sample.spot + sample.on_demand);
        Run {
            slo_attainment: summary.slo_attainment,
            meets_slo: summary.slo_attainment >= setting.objective.attainment,
            peak_machines: machines.max().unwrap_or(0),
            traffic: Some(summary),
            timeline: self.samples,
            ..run
        }
    }
}
