//! Following each run of an offline job: how much work it has done, and when it finishes.
//!
//! A run lasts for as long as its cgroup has processes. It has finished if it ends without being
//! evicted, whatever its exit status.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::snapshot::{Sample, Snapshot};
use crate::units::{Bytes, CgroupId, Moment};

/// A job that waits for a disk or a network uses little CPU and still has to start again, so this
/// share of its age counts as work too.
const WORTH_OF_AGE: f64 = 0.1;
/// The time over which [`Turnover`] is measured.
const TURNOVER_WINDOW: Duration = Duration::from_secs(20);

/// What a job has done so far, which an eviction would throw away.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub cpu_seconds: f64,
    pub age_seconds: f64,
}

impl Work {
    /// The work as one figure, by which jobs are compared.
    pub fn seconds(self) -> f64 {
        self.cpu_seconds + self.age_seconds * WORTH_OF_AGE
    }
}

/// When jobs have lately finished, and how much memory they gave back.
#[derive(Clone, Debug, Default)]
pub struct Turnover(VecDeque<(Moment, Bytes)>);

impl Turnover {
    pub fn note_finish(&mut self, size: Bytes, now: Moment) {
        self.0.retain(|(at, _)| now.since(*at) < TURNOVER_WINDOW);
        match self.0.back_mut() {
            Some((at, total)) if *at == now => *total = *total + size,
            _ => self.0.push_back((now, size)),
        }
    }

    /// Takes back one run's `size` from the finishes that were noted last.
    fn retract(&mut self, size: Bytes) {
        if let Some((at, total)) = self.0.pop_back().filter(|(_, total)| *total > size) {
            self.0.push_back((at, total - size));
        }
    }

    fn recent(&self, now: Moment) -> impl Iterator<Item = &(Moment, Bytes)> {
        self.0.iter().filter(move |(at, _)| now.since(*at) < TURNOVER_WINDOW)
    }

    /// The memory that finishing jobs have lately given back in each second.
    pub fn rate(&self, now: Moment) -> Bytes {
        let total: Bytes = self.recent(now).map(|(_, size)| *size).sum();
        total.times(1.0 / TURNOVER_WINDOW.as_secs_f64())
    }

    /// The longest time for which no job has lately finished.
    pub fn longest_gap(&self, now: Moment) -> Duration {
        let ages = self.recent(now).map(|(at, _)| now.since(*at)).chain([Duration::ZERO]);
        let gaps = ages.scan(TURNOVER_WINDOW, |older, age| {
            Some(std::mem::replace(older, age).saturating_sub(age))
        });
        gaps.max().unwrap_or(TURNOVER_WINDOW)
    }
}

struct Run {
    first_seen_at: Moment,
    started_at: Moment,
    /// The cgroup's CPU time when the run began, and at the last snapshot.
    cpu_before: f64,
    cpu_now: f64,
    size: Bytes,
    is_evicted: bool,
}

impl Run {
    fn new(cpu_before: f64, now: Moment) -> Self {
        let (first_seen_at, started_at, cpu_now) = (now, now, cpu_before);
        Self {
            first_seen_at,
            started_at,
            cpu_before,
            cpu_now,
            size: Bytes::ZERO,
            is_evicted: false,
        }
    }

    fn work(&self, now: Moment) -> Work {
        let cpu_seconds = (self.cpu_now - self.cpu_before).max(0.0);
        Work { cpu_seconds, age_seconds: now.since(self.started_at).as_secs_f64() }
    }
}

#[derive(Default)]
pub struct Jobs {
    runs: FxHashMap<CgroupId, Run>,
    /// The CPU time of each offline cgroup at the last snapshot, or `None` before the first.
    cpu_totals: Option<FxHashMap<CgroupId, f64>>,
    /// The runs that the last snapshot found finished, with their sizes if they had been seen running.
    just_finished: FxHashMap<CgroupId, Option<Bytes>>,
    pub turnover: Turnover,
}

impl Jobs {
    /// Call with each snapshot, and the victims that have yet to exit. Returns how many runs have
    /// finished since the last one.
    pub fn step(&mut self, snapshot: &Snapshot, victims: &[CgroupId]) -> u64 {
        let (now, mut earlier) = (snapshot.at, std::mem::take(&mut self.runs));
        let cpu = |sample: &Sample| sample.cpu.map_or(0.0, |cpu| cpu.used_seconds);
        let offline =
            || snapshot.workloads.iter().filter(|sample| sample.workload.offline.is_some());
        let totals = offline().map(|sample| (sample.workload.id, cpu(sample))).collect();
        let old_totals = self.cpu_totals.replace(totals);
        self.just_finished.clear();
        for sample in offline() {
            let id = sample.workload.id;
            let cpu_before = old_totals.as_ref().map(|old| old.get(&id).copied().unwrap_or(0.0));
            if !sample.populated {
                // A short job may have come and gone between two snapshots.
                let has_run = cpu_before.is_some_and(|before| cpu(sample) > before);
                if has_run && !earlier.contains_key(&id) {
                    self.just_finished.insert(id, None);
                }
                continue;
            }
            // A supervisor may start an evicted job again in the same cgroup.
            let run = earlier.remove(&id).filter(|run| !run.is_evicted || victims.contains(&id));
            let run = run.unwrap_or_else(|| Run::new(cpu_before.unwrap_or(0.0), now));
            let size = sample.memory.map_or(run.size, |usage| usage.total());
            self.runs.insert(id, Run { cpu_now: cpu(sample), size, ..run });
        }
        for (id, run) in earlier.into_iter().filter(|(_, run)| !run.is_evicted) {
            self.turnover.note_finish(run.size, now);
            self.just_finished.insert(id, Some(run.size));
        }
        self.just_finished.len() as u64
    }

    /// Corrects a run's age, as for one that began before the agent did.
    pub fn note_start(&mut self, id: CgroupId, started_at: Moment) {
        self.runs.entry(id).and_modify(|run| run.started_at = run.first_seen_at.min(started_at));
    }

    /// Starts a run afresh, for a workload that has so far only waited for admission.
    pub fn note_admission(&mut self, id: CgroupId, now: Moment) {
        self.runs.entry(id).and_modify(|run| *run = Run::new(run.cpu_now, now));
    }

    /// Notes that a run has really been evicted, so that its end does not count as finishing. Returns
    /// true if the last snapshot had already counted the run as finished, which is then taken back.
    pub fn note_eviction(&mut self, id: CgroupId, now: Moment) -> bool {
        self.runs.entry(id).or_insert(Run::new(0.0, now)).is_evicted = true;
        let finish = self.just_finished.remove(&id);
        if let Some(size) = finish.flatten() {
            self.turnover.retract(size);
        }
        finish.is_some()
    }

    /// Returns a run's work. `cpu_total` is a fresh reading of its cgroup's CPU time, if there is one.
    pub fn work_of(&self, id: CgroupId, cpu_total: Option<f64>, now: Moment) -> Work {
        let before = self.cpu_totals.as_ref().and_then(|totals| totals.get(&id).copied());
        let unseen = Run::new(before.unwrap_or(0.0), now);
        let run = self.runs.get(&id).unwrap_or(&unseen);
        Run { cpu_now: cpu_total.unwrap_or(run.cpu_now), ..*run }.work(now)
    }

    pub fn all_work(&self, now: Moment) -> FxHashMap<CgroupId, Work> {
        self.runs.iter().map(|(id, run)| (*id, run.work(now))).collect()
    }

    /// How long ago a run was first seen, or `None` if the workload is not running.
    pub fn seen_for(&self, id: CgroupId, now: Moment) -> Option<Duration> {
        self.runs.get(&id).map(|run| now.since(run.first_seen_at))
    }
}
