//! Jobs that come back after causing a memory shortage.
//!
//! A supervisor restarts an evicted job at once, and a leak then causes the same shortage again.
//! So the job's next run is kept frozen for a time that doubles with each eviction. If the job has
//! left shared memory behind, a run that adds to it stays frozen until that memory has been freed,
//! or the eviction forgotten.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::units::{Bytes, Moment, Name};

const FIRST_WAIT: Duration = Duration::from_secs(2);
/// The longest back-off. It is as long as Kubernetes lets a failing container wait.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// A job that has not been evicted for this long starts afresh.
const FORGET_AFTER: Duration = Duration::from_secs(3600);
const MAX_JOBS: usize = 256;
/// Shared memory that a run may add to what earlier runs have left.
const TOLERATED: Bytes = Bytes::mib(1);

/// Why a run must stay frozen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// The run must stay frozen for this much longer.
    Timed(Duration),
    /// The run must stay frozen until this much shared memory, left by its job's earlier runs, has
    /// been freed.
    Leftovers(Bytes),
}

#[derive(Debug)]
struct Record {
    evictions: u32,
    evicted_at: Moment,
    leftovers: Bytes,
    /// The most shared memory that the node has had since the job last left some behind.
    shared_peak: Bytes,
}

#[derive(Debug, Default)]
pub struct Backoff(BTreeMap<Name, Record>);

impl Backoff {
    /// Records that a job was evicted for its own growth.
    pub fn note_eviction(&mut self, job: &Name, now: Moment) {
        let oldest = self.0.iter().min_by_key(|(_, record)| record.evicted_at);
        let needs_room = self.0.len() >= MAX_JOBS && !self.0.contains_key(job);
        if let Some(oldest) = oldest.filter(|_| needs_room).map(|(it, _)| it.clone()) {
            self.0.remove(&oldest);
        }
        let (evictions, leftovers, shared_peak) = (self.0.get(job))
            .map(|earlier| (earlier.evictions, earlier.leftovers, earlier.shared_peak))
            .unwrap_or_default();
        let record = Record { evictions: evictions + 1, evicted_at: now, leftovers, shared_peak };
        self.0.insert(job.clone(), record);
    }

    /// Records that a job evicted for its own growth has exited and `left` shared memory behind.
    /// `shared` is the node's total.
    pub fn note_leftovers(&mut self, job: &Name, left: Bytes, shared: Bytes) {
        if let Some(record) = self.0.get_mut(job) {
            (record.leftovers, record.shared_peak) =
                ((record.leftovers + left).min(shared), shared);
        }
    }

    /// Forgets old evictions and freed leftovers. Call it with each reading of the node's shared
    /// memory. Nothing says whose files were removed, so leftovers count as freed once that reading
    /// has fallen by half of their size.
    pub fn step(&mut self, shared: Bytes, now: Moment) {
        self.0.retain(|_, record| {
            record.shared_peak = record.shared_peak.max(shared);
            if record.shared_peak - shared >= record.leftovers.times(0.5) {
                record.leftovers = Bytes::ZERO;
            }
            now.since(record.evicted_at) < FORGET_AFTER
        });
    }

    /// How often the job has lately been evicted for its own growth.
    pub fn evictions(&self, job: &Name) -> u32 {
        self.0.get(job).map_or(0, |record| record.evictions)
    }

    /// Whether a run of this job might have to wait now.
    pub fn watches(&self, job: &Name, now: Moment) -> bool {
        self.0.get(job).is_some_and(|record| record.is_watched(now))
    }

    pub fn watches_any(&self, now: Moment) -> bool {
        self.0.values().any(|record| record.is_watched(now))
    }

    /// Returns why a run of the job must stay frozen, if it must. `added` is the shared memory that
    /// this run has taken.
    pub fn wait(&self, job: &Name, added: Bytes, now: Moment) -> Option<Wait> {
        let record = self.0.get(job)?;
        if record.leftovers > Bytes::ZERO && added >= TOLERATED {
            return Some(Wait::Leftovers(record.leftovers));
        }
        Some(record.time_left(now)).filter(|left| !left.is_zero()).map(Wait::Timed)
    }
}

impl Record {
    fn time_left(&self, now: Moment) -> Duration {
        let wait = FIRST_WAIT.saturating_mul(2_u32.saturating_pow(self.evictions - 1));
        wait.min(LONGEST_WAIT).saturating_sub(now.since(self.evicted_at))
    }

    fn is_watched(&self, now: Moment) -> bool {
        self.leftovers > Bytes::ZERO || !self.time_left(now).is_zero()
    }
}
