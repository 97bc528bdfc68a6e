//! Running the taints' rules, and keeping the checkpoint in step with them.

use std::collections::BTreeMap;

use levee_policies::capacity::Capacity;
use levee_policies::interval::Interval;
use levee_policies::scratch::Volume;
use levee_policies::settings::Mode;
use levee_policies::taints::{
    Cause, Change, Latch, Reading, Settings, Taint, high_disk, high_load, low_resource, oom,
};
use levee_policies::throttle::Outcome;

use super::store::Store;
use crate::audit::{Action, Record};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::reflex::Report;
use crate::sys;

/// What the other rules have found in this tick.
pub struct Findings<'a> {
    pub interval: &'a Interval<'a>,
    pub volumes: &'a [Option<Volume>],
    pub capacity: Option<&'a Capacity>,
    pub cpu: &'a Outcome,
    pub disk: &'a Outcome,
}

#[derive(Default)]
pub struct Taints {
    /// Each with the mode that it was made for.
    latches: BTreeMap<Taint, (Mode, Latch)>,
    pub load: high_load::State,
    disk: high_disk::State,
    resource: low_resource::State,
}

impl Taints {
    pub fn restore(settings: &Settings, checkpoint: &Checkpoint) -> Self {
        let was_loaded =
            checkpoint.taint(Taint::HighLoad).is_some_and(|it| it.cause == Cause::Load);
        let load = was_loaded.then(|| high_load::State::tainted(&settings.high_load));
        Self { load: load.unwrap_or_default(), ..Self::default() }
    }

    /// After an operator's change. A rule sets its taint again if the cause lasts.
    pub fn reread_checkpoint(&mut self) {
        self.latches.retain(|_, (mode, _)| *mode != Mode::Enforce);
    }

    /// `cause` is whatever has just happened.
    pub fn step_oom(
        &mut self,
        settings: &Settings,
        cause: Option<Cause>,
        report: &Report,
        store: &mut Store,
    ) {
        let lasting = report.pools.iter().any(|it| it.unrelieved).then_some(Cause::NoRelief);
        let pools = report.pools.iter().filter(|status| !status.is_threshold);
        let pools: Vec<_> = pools.map(|status| status.pool.clone()).collect();
        let pools = report.unreadable_pools.is_empty().then_some(&pools[..]);
        self.apply(settings, Taint::Oom, oom::read(&settings.oom, cause.or(lasting), pools), store);
    }

    pub fn step(&mut self, config: &Config, findings: &Findings<'_>, store: &mut Store) {
        let Findings { interval, volumes, capacity, cpu, disk } = *findings;
        let settings = &config.taints;
        let join =
            |taint, rule: &Outcome, reading| match store.checkpoint.taint(taint).map(|it| it.cause)
            {
                _ if rule.unrelieved => Reading::Above(Cause::Interference),
                // After a restart the rule has yet to give up again, but the harm has not ended.
                Some(Cause::Interference) if rule.harm => Reading::Between,
                _ => reading,
            };
        let load = join(Taint::HighLoad, cpu, self.load.read(&settings.high_load, interval));
        let disk =
            join(Taint::HighDisk, disk, self.disk.read(&settings.high_disk, volumes, interval));
        let resource = match capacity {
            // What a rule only observes must not lead to a real taint.
            _ if config.capacity.mode < settings.low_resource.mode => Reading::Calm,
            Some(it) => {
                self.resource.read(&settings.low_resource, it.planned, it.physical, interval.now())
            }
            None => Reading::Between,
        };
        self.apply(settings, Taint::HighLoad, load, store);
        self.apply(settings, Taint::HighDisk, disk, store);
        self.apply(settings, Taint::LowResource, resource, store);
    }

    fn apply(&mut self, settings: &Settings, taint: Taint, reading: Reading, store: &mut Store) {
        let (mode, clear_after) = settings.of(taint);
        let active = store.checkpoint.taint(taint).map(|active| active.cause);
        if active == Some(Cause::Operator) {
            return;
        }
        let is_set = active.is_some() && mode == Mode::Enforce;
        let (made_for, latch) =
            self.latches.entry(taint).or_insert((mode, Latch::restored(is_set)));
        if std::mem::replace(made_for, mode) != mode {
            *latch = Latch::restored(is_set);
        }
        let calm = "its cause has stayed below the level that clears it";
        let record = match (latch.step(reading, clear_after, sys::now()), mode) {
            _ if active.is_some() && !is_set => {
                store.checkpoint.clear(taint, "its rule no longer enforces")
            }
            (None, _) | (_, Mode::Off) => None,
            (Some(Change::Set(cause)), Mode::Enforce) => Some(store.checkpoint.set(taint, cause)),
            (Some(Change::Cleared), Mode::Enforce) => store.checkpoint.clear(taint, calm),
            (Some(Change::Set(cause)), Mode::Observe) => {
                Some(Record::of_taint(taint, Action::Taint, &cause.to_string(), true))
            }
            (Some(Change::Cleared), Mode::Observe) => {
                Some(Record::of_taint(taint, Action::Untaint, calm, true))
            }
        };
        if let Some(record) = record {
            store.save();
            store.audit(record);
        }
    }
}
