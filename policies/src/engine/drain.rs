//! The progress of a drain, from the NeedToStop taint to the operator's stop command.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Plan, StoredTaints};
use crate::eviction::EvictionContext;
use crate::settings::Mode;
use crate::taints::Taint;
use crate::taints::need_to_stop::{self, Settings, Step};
use crate::units::Moment;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Drain {
    /// How long the taint had been set at `seen_at`. The wall clock is read only that once, so that
    /// a jump cannot cut the drain short.
    age: Duration,
    seen_at: Moment,
    /// The furthest that the stop command has gone: reported, or really run.
    stop_command: Mode,
}

impl Drain {
    /// Returns the drain in progress, or `None` unless NeedToStop is set.
    pub fn of(stored: &StoredTaints) -> Option<Self> {
        stored.taints.iter().any(|(taint, _)| *taint == Taint::NeedToStop).then_some(Self {
            age: stored.drain_age,
            seen_at: stored.read_at,
            stop_command: if stored.has_run_stop_command { Mode::Enforce } else { Mode::Off },
        })
    }

    pub fn step(&mut self, settings: &Settings, context: &EvictionContext<'_>, plan: &mut Plan) {
        let age = self.age.saturating_add(context.snapshot.at.since(self.seen_at));
        match need_to_stop::step(settings, age, context) {
            Step::Evict(evictions) => plan.evictions.extend(evictions),
            Step::Drained
                if settings.mode > self.stop_command && !settings.stop_command.is_empty() =>
            {
                (self.stop_command, plan.stop_command) = (settings.mode, Some(settings.mode));
            }
            Step::Drained | Step::Wait => {}
        }
    }
}
