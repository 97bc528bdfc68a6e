//! What the control loop last measured of each offline workload.
//!
//! Reading every workload takes most of the time between an alarm and a kill. A workload that has
//! allocated nothing since it was measured can only have shrunk, so the old figure is good enough
//! to rank it. A victim is always read again.

use std::path::{Path, PathBuf};
use std::time::Duration;

use levee_policies::jobs::{Jobs, Turnover, Work};
use levee_policies::memory::growth::History;
use levee_policies::memory::ranking::{self, Entrant, Ranking};
use levee_policies::settings::{Protect, VictimOrder};
use levee_policies::snapshot::{Sample, Snapshot, Usage};
use levee_policies::units::{Bytes, CgroupId, Moment};
use rustc_hash::FxHashMap;

use crate::model::roster::Roster;
use crate::model::status::Report;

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
    /// The victims that have gone, although the snapshot shows them with processes.
    departed: Vec<CgroupId>,
    pub history: History,
    /// One for each path that a pool has, if there are many workloads.
    crowds: Vec<Crowd>,
    pub(super) work: FxHashMap<CgroupId, Work>,
    pub(super) turnover: Turnover,
}

/// The workloads below one path.
struct Crowd {
    path: PathBuf,
    ranking: Ranking,
    online_memory: Bytes,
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

    /// Ranks the workloads of each pool that has many. Call it after [`Self::with_jobs`].
    pub(crate) fn ranked<'a>(
        mut self,
        snapshot: &'a Snapshot,
        roster: &Roster,
        report: &Report,
        (order, protect): (VictimOrder, &Protect),
    ) -> Self {
        let often_evicted = report.history.often_evicted(snapshot.at);
        let entrant = |sample: &'a Sample| {
            let workload = &sample.workload;
            let work = self.work.get(&workload.id).filter(|_| order == VictimOrder::LeastWork);
            Entrant {
                sample,
                work_seconds: work.map_or(0.0, |work| work.seconds()),
                evicted_often: often_evicted.contains(workload.job()),
                refused: report.refused.contains(&workload.id),
            }
        };
        let mut paths = Vec::from_iter(roster.limits.iter().map(|limit| limit.cgroup.path()));
        paths.push(Path::new(""));
        paths.sort_unstable();
        paths.dedup();
        let rank = |path: &Path| {
            let is_in_pool = |sample: &&Sample| {
                roster.member(sample.workload.id).is_some_and(|it| it.is_within(path))
            };
            let entrants = snapshot.running_offline().filter(is_in_pool).map(entrant);
            let online = snapshot.workloads.iter().filter(|it| it.workload.offline.is_none());
            let sizes = online.filter(is_in_pool).filter_map(|it| Some(it.memory?.total()));
            Crowd {
                path: path.to_owned(),
                ranking: Ranking::of(entrants, &self.history, protect),
                online_memory: sizes.sum(),
            }
        };
        if self.latest.len() > ranking::FEW {
            self.crowds = paths.into_iter().map(rank).collect();
        }
        self
    }

    pub(super) fn ranking(&self, pool: &Path) -> Option<&Ranking> {
        self.crowd(pool).map(|crowd| &crowd.ranking)
    }

    /// What the pool's online workloads held, if its offline ones have been ranked.
    pub(super) fn online_memory(&self, pool: &Path) -> Option<Bytes> {
        self.crowd(pool).map(|crowd| crowd.online_memory)
    }

    fn crowd(&self, pool: &Path) -> Option<&Crowd> {
        self.crowds.iter().find(|crowd| crowd.path == pool)
    }

    /// The workload's running total of charges when it was last measured.
    pub(super) fn charged(&self, id: CgroupId) -> Bytes {
        self.latest.get(&id).map_or(Bytes::ZERO, |(charged, _)| *charged)
    }

    /// Whether the workload had no processes when it was last looked at.
    pub(super) fn was_empty(&self, id: CgroupId) -> bool {
        self.latest.get(&id).is_some_and(|(_, size)| size.is_none())
    }

    /// Stores a fresh reading. `charged` must have been read before `size`.
    pub(super) fn note(&mut self, id: CgroupId, charged: Bytes, size: Option<Size>) {
        self.latest.insert(id, (charged, size));
    }

    /// Notes that a victim has no processes left. If its job has been started again, its charges have
    /// risen, and it is read afresh.
    pub fn note_departure(&mut self, id: CgroupId) {
        self.note(id, self.charged(id), None);
        self.departed.push(id);
    }

    /// Replaces this cache with a newer one. A victim that has gone stays noted as gone, even if the newer
    /// cache's snapshot was taken while it still had processes.
    pub fn replace_with(&mut self, newer: Self) {
        let older = std::mem::replace(self, newer);
        for id in older.departed.iter().copied().filter(|id| older.was_empty(*id)) {
            if matches!(self.cached_size(id, older.charged(id)), Some(Some(_))) {
                self.note_departure(id);
            }
        }
    }

    pub(super) fn forget(&mut self, id: CgroupId) {
        self.latest.remove(&id);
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
