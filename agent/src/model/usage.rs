//! What batch work and the services did in a period of time, from which `levee report` is made.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use levee_policies::units::Name;
use serde::{Deserialize, Serialize};

/// Totals over a period. It is part of the stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Period {
    /// When the period began and ended, in milliseconds of Unix time.
    pub start: i64,
    pub end: i64,
    /// The time that an agent has measured, and the part of it in which the agent only observed.
    pub seconds: f64,
    pub observing_seconds: f64,
    /// CPU, in seconds of one core.
    pub cpu: Use,
    /// Memory that cannot be reclaimed, in GiB times seconds.
    pub memory: Use,
    pub jobs_finished: u64,
    pub done: Actions,
    /// What a dry run, or a rule that observes, would have done.
    pub observed: Actions,
    pub kernel_oom_kills: u64,
    pub services: BTreeMap<Name, Delays>,
}

/// How much of a resource offline work used, how much all work used, and how much there was.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Use {
    pub batch: f64,
    pub node: f64,
    pub capacity: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Actions {
    pub parked: u64,
    pub parked_seconds: f64,
    pub evicted: u64,
    /// The CPU time that the evicted jobs had used.
    pub lost_cpu_seconds: f64,
}

/// How long a service's threads were delayed. A figure that could not be measured is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Delays {
    pub waited_seconds: Option<f64>,
    pub waited_behind_batch_seconds: Option<f64>,
    pub stalled_seconds: Option<f64>,
}

impl Period {
    pub fn actions(&mut self, is_for_real: bool) -> &mut Actions {
        if is_for_real { &mut self.done } else { &mut self.observed }
    }

    /// Returns the services, the most delayed first.
    pub fn services_by_delay(&self) -> Vec<(Name, Delays)> {
        let total = |delays: &Delays| {
            delays.waited_seconds.unwrap_or(0.0) + delays.stalled_seconds.unwrap_or(0.0)
        };
        let mut services = Vec::from_iter(self.services.clone());
        services.sort_by(|(_, a), (_, b)| total(b).total_cmp(&total(a)));
        services
    }

    pub fn sum<'a>(periods: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        let mut periods = periods.into_iter();
        let mut sum = periods.next()?.clone();
        for period in periods {
            (sum.start, sum.end) = (sum.start.min(period.start), sum.end.max(period.end));
            sum.seconds += period.seconds;
            sum.observing_seconds += period.observing_seconds;
            sum.cpu += period.cpu;
            sum.memory += period.memory;
            sum.jobs_finished = sum.jobs_finished.saturating_add(period.jobs_finished);
            sum.done += period.done;
            sum.observed += period.observed;
            sum.kernel_oom_kills = sum.kernel_oom_kills.saturating_add(period.kernel_oom_kills);
            for (name, delays) in &period.services {
                *sum.services.entry(name.clone()).or_default() += *delays;
            }
        }
        Some(sum)
    }
}

impl AddAssign for Use {
    fn add_assign(&mut self, other: Self) {
        self.batch += other.batch;
        self.node += other.node;
        self.capacity += other.capacity;
    }
}

impl AddAssign for Actions {
    fn add_assign(&mut self, other: Self) {
        self.parked = self.parked.saturating_add(other.parked);
        self.parked_seconds += other.parked_seconds;
        self.evicted = self.evicted.saturating_add(other.evicted);
        self.lost_cpu_seconds += other.lost_cpu_seconds;
    }
}

impl AddAssign for Delays {
    fn add_assign(&mut self, other: Self) {
        let add = |sum: &mut Option<f64>, more: Option<f64>| {
            *sum = sum.iter().copied().chain(more).reduce(|a, b| a + b);
        };
        add(&mut self.waited_seconds, other.waited_seconds);
        add(&mut self.waited_behind_batch_seconds, other.waited_behind_batch_seconds);
        add(&mut self.stalled_seconds, other.stalled_seconds);
    }
}
