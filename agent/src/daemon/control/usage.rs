//! Adding each tick's measurements to the history that `levee report` sums up.

use std::time::Duration;

use jiff::Timestamp;
use levee_policies::interval::Interval;
use levee_policies::snapshot::{Pool, Signals};
use levee_policies::units::{Bytes, CgroupId};
use rustc_hash::FxHashMap;

use crate::model::roster::Roster;
use crate::model::usage::{Delays, Period, Use};
use crate::record::usage_log::UsageLog;

const PERIOD_SECONDS: f64 = 60.0;
/// The current period is stored this often, and at once when a job finishes or Levee acts.
const STORE_EVERY_SECONDS: f64 = 5.0;
/// Each stored period has this many of the most delayed services.
const MAX_SERVICES: usize = 8;

pub struct UsageMeter {
    pub period: Period,
    pub log: UsageLog,
    /// The period as it was last stored.
    stored: Period,
    /// The CPU time of each group of offline work at the last tick, or `None` before the first.
    batch_cpu: Option<FxHashMap<CgroupId, f64>>,
}

impl UsageMeter {
    pub fn new(log: UsageLog) -> Self {
        Self { period: new_period(), log, stored: Period::default(), batch_cpu: None }
    }

    pub fn note_tick(
        &mut self,
        interval: &Interval<'_>,
        roster: &Roster,
        node: Option<&Pool>,
        enforces: bool,
    ) {
        let batch_cpu = self.batch_cpu_seconds(interval, roster);
        // The first snapshot has nothing before it.
        let Some((batch_cpu, _)) = batch_cpu.zip(interval.before.memory_total_bytes) else {
            return;
        };
        let (period, seconds) = (&mut self.period, interval.seconds);
        period.seconds += seconds;
        period.observing_seconds += if enforces { 0.0 } else { seconds };
        if let Some((cpu, busy)) = interval.after.cpu.zip(interval.busy_cores()) {
            period.cpu +=
                Use { batch: batch_cpu, node: busy * seconds, capacity: cpu.cores * seconds };
        }
        if let Some(node) = node {
            let over_time = |size: Bytes| size.0 as f64 / Bytes::mib(1024).0 as f64 * seconds;
            let jobs =
                interval.after.running_offline().filter_map(|sample| Some(sample.memory?.total()));
            period.memory += Use {
                batch: over_time(jobs.sum()),
                node: over_time(node.total_bytes - node.available_bytes),
                capacity: over_time(node.total_bytes),
            };
        }
        for service in interval.services().filter(|pair| pair.after.populated) {
            let rise = |total: fn(&Signals) -> Option<f64>| {
                service.rate(|sample| total(&sample.signals)).map(|rate| rate * seconds)
            };
            *period.services.entry(service.after.workload.name.clone()).or_default() += Delays {
                waited_seconds: rise(|signals| signals.waited_seconds),
                waited_behind_batch_seconds: rise(|signals| signals.waited_behind_offline_seconds),
                stalled_seconds: rise(|signals| signals.stalled_seconds),
            };
        }
        if self.period.seconds >= PERIOD_SECONDS {
            self.store();
            self.period = new_period();
        } else if self.has_news() {
            self.store();
        }
    }

    fn has_news(&self) -> bool {
        let counts =
            |it: &Period| (it.start, it.jobs_finished, it.done, it.observed, it.kernel_oom_kills);
        counts(&self.period) != counts(&self.stored)
            || self.period.seconds - self.stored.seconds >= STORE_EVERY_SECONDS
    }

    /// Returns the CPU time that offline work has used since the last tick. An offline root's own
    /// total is used where there is one, since that keeps the time of jobs that have gone.
    fn batch_cpu_seconds(&mut self, interval: &Interval<'_>, roster: &Roster) -> Option<f64> {
        let totals = roster.wholly_offline().into_iter().filter_map(|group| {
            let sample =
                roster.place_of(group.id()).and_then(|it| interval.after.workloads.get(it));
            let used_seconds = match sample.filter(|sample| sample.workload.id == group.id()) {
                Some(sample) => sample.cpu?.used_seconds,
                None => group.used_seconds()?,
            };
            Some((group.id(), used_seconds))
        });
        let totals: FxHashMap<_, _> = totals.collect();
        let earlier = self.batch_cpu.replace(totals.clone())?;
        // A group that is new here may be an old cgroup, as after a reload, so it counts from now on.
        Some(
            totals.iter().filter_map(|(id, total)| Some((total - earlier.get(id)?).max(0.0))).sum(),
        )
    }

    pub fn store(&mut self) {
        self.period.end = Timestamp::now().as_millisecond();
        let services = self.period.services_by_delay().into_iter().take(MAX_SERVICES).collect();
        self.stored = Period { services, ..self.period.clone() };
        self.log.update(self.stored.clone());
    }

    pub fn finish(mut self, patience: Duration) {
        self.store();
        self.log.finish(patience);
    }
}

fn new_period() -> Period {
    Period { start: Timestamp::now().as_millisecond(), ..Period::default() }
}
