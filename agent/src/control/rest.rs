//! Resting: while no slower rule has anything to act on, most ticks are left out.

use std::time::Duration;

use levee_policies::calm::{self, Levels};
use levee_policies::taints::Taint;
use levee_policies::units::Moment;

use super::Control;
use crate::probes::{Probe, Totals};
use crate::sys;

/// Capacity, the load and the metrics need a measurement now and then.
const LONGEST: Duration = Duration::from_secs(10);
/// A drain has a deadline, and the OOM taint goes by readings, where the others go by means.
const WATCHED: [Taint; 2] = [Taint::NeedToStop, Taint::Oom];

#[derive(Default)]
pub struct Rest {
    calm: calm::State,
    /// Ticks that have been left out since the last.
    pub skipped: u32,
}

impl Control {
    /// Whether a tick may be left out, unless the probes' totals say otherwise.
    pub(super) fn may_rest(&self, now: Moment) -> bool {
        let (capacity, taints) = (&self.config.capacity, &self.config.taints);
        let spans =
            [capacity.period, taints.high_load.average_over, taints.high_disk.saturated_for];
        let longest = spans.into_iter().map(|it| it.0).fold(LONGEST, Duration::min);
        self.rest.calm.is_calm(now)
            && now.since(self.snapshot.at) < longest
            && Probe::ALL.into_iter().all(|probe| self.probes.runs(probe))
            && self.discovery.is_settled()
            && self.config.scratch.dirs.is_empty()
            && WATCHED.into_iter().all(|taint| self.store.checkpoint.taint(taint).is_none())
            && self.report.victims.is_empty()
            && self.rules.is_idle()
            && !self.flight.is_recording()
    }

    /// Ends a rest, for something that the probes' totals do not show.
    pub(super) fn stir(&mut self) {
        self.rest.calm.stir(sys::now());
    }

    pub(super) fn is_stirred(&mut self, totals: &Totals, now: Moment) -> bool {
        let levels = Levels {
            stall: self.config.memory.stall.above,
            wait: self.config.cpu.above,
            intake: self.config.cache.above,
        };
        let pulse = totals.pulse(&self.discovery.roster);
        calm::step(&mut self.rest.calm, levels, pulse, now) || totals.is_incomplete
    }
}
