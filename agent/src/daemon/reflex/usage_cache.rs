//! What the control loop last measured of each offline workload.
//!
//! Reading every workload takes most of the time between an alarm and a kill. A workload that has
//! allocated nothing since it was measured can only have shrunk, so the old figure is good enough
//! to rank it. A victim is always read again.

use std::time::Duration;

use levee_policies::jobs::{Jobs, Turnover, Work};
use levee_policies::memory::growth::History;
use levee_policies::snapshot::{Sample, Snapshot, Usage};
use levee_policies::units::{Bytes, CgroupId, Moment};
use rustc_hash::FxHashMap;

/// How long the cache is bypassed after an uncounted charge. By then the control loop has replaced it.
const BYPASS_CACHE_FOR: Duration = Duration::from_secs(5);

/// Tracks whether the probe has recently seen charges that no workload's counters show. Any
/// workload may then have grown, so no cached size is used.
#[derive(Default)]
pub struct UncountedCharges {
    uncounted: u64,
    rose_at: Option<Moment>,
}

impl UncountedCharges {
    pub fn note(&mut self, uncounted: u64, now: Moment) {
        if std::mem::replace(&mut self.uncounted, uncounted) != uncounted {
            self.rose_at = Some(now);
        }
    }

    pub fn lasts(&self, now: Moment) -> bool {
        self.rose_at.is_some_and(|at| now.since(at) < BYPASS_CACHE_FOR)
    }
}

#[derive(Default)]
pub struct UsageCache {
    latest: FxHashMap<CgroupId, (Bytes, Option<Size>)>,
    pub history: History,
    pub(super) work: FxHashMap<CgroupId, Work>,
    pub(super) turnover: Turnover,
}

/// A workload's memory, and what it has in swap.
pub type Size = (Usage, Bytes);

impl UsageCache {
    pub fn new(snapshot: &Snapshot, history: History) -> Self {
        let entry = |it: &Sample| {
            it.workload.offline.as_ref()?;
            let size = if it.populated {
                Some((it.memory?, it.swap_bytes.unwrap_or_default()))
            } else {
                None
            };
            Some((it.workload.id, (it.signals.charged_bytes?, size)))
        };
        Self {
            latest: snapshot.workloads.iter().filter_map(entry).collect(),
            history,
            ..Self::default()
        }
    }

    /// Adds what the running jobs have done, and how fast others have been finishing.
    pub(crate) fn with_jobs(self, jobs: &Jobs, now: Moment) -> Self {
        Self { work: jobs.all_work(now), turnover: jobs.turnover.clone(), ..self }
    }

    /// Clears the cached sizes, so that every workload is read again.
    pub fn forget_latest(&mut self) {
        self.latest.clear();
    }

    /// Returns the workload's cached size, if it has allocated nothing since. `charged` is its
    /// running total of charges now. `Some(None)` means that it had no processes.
    pub fn cached_size(&self, id: CgroupId, charged: Bytes) -> Option<Option<Size>> {
        self.latest.get(&id).filter(|(then, _)| *then == charged).map(|(_, size)| *size)
    }
}
