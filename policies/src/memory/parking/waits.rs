//! The jobs that are parked, and how long each has waited in all.

use std::fmt::{self, Display};
use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Job;
use crate::settings;
use crate::snapshot::Workload;
use crate::units::{Bytes, CgroupId, Moment};

/// Why a job is parked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    /// The job was growing close to the reserve.
    NoRoom,
    /// Several jobs were growing, and there may not be room for them all.
    TakingTurns,
    /// Online work needs the job's memory.
    PagedOut,
}

impl Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Why a job is no longer parked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    HasRoom,
    TimeIsUp,
    /// No running job has enough memory for its end to help.
    NothingToWaitFor,
    /// The job went on taking memory although it was frozen.
    DidNotStop,
    /// The job's supervisor wants to stop it, or to run a command in it.
    CalledFor,
    CannotBePagedOut,
    /// The rule is off, or the job may no longer be frozen.
    NotPermitted,
    /// The job has exited, or is being evicted.
    Gone,
}

#[derive(Clone, Debug)]
pub struct Parked {
    pub workload: Workload,
    pub reason: Reason,
    pub since: Moment,
    /// The memory that the job is expected to take once it runs again.
    pub needs: Bytes,
    /// The part of `needs` that is for further growth, and not for what has been paged out.
    pub(super) growth: Bytes,
    /// The job's size once it was frozen. It may grow a little after the decision to park it.
    pub(super) frozen_size: Option<Bytes>,
    /// How much of the job the kernel has moved to swap.
    pub(super) paged_out: Bytes,
}

#[derive(Clone, Debug)]
pub enum Change {
    Parked(Parked),
    Resumed { workload: Workload, waited: Duration, ending: Ending },
}

#[derive(Default)]
pub struct Waits {
    /// The parked jobs, in the order in which they were parked.
    pub parked: Vec<Parked>,
    /// How long each job has waited before, and when it was last resumed.
    earlier: FxHashMap<CgroupId, (Duration, Moment)>,
    pub changes: Vec<Change>,
}

impl Waits {
    pub fn get(&self, id: CgroupId) -> Option<&Parked> {
        self.parked.iter().find(|parked| parked.workload.id == id)
    }

    /// Forgets the waits of jobs that have since run for as long as they may wait.
    pub fn expire(&mut self, settings: &settings::Parking, now: Moment) {
        let is_parked = |id: &CgroupId| self.parked.iter().any(|job| job.workload.id == *id);
        self.earlier.retain(|id, (_, at)| now.since(*at) < settings.max_wait.0 || is_parked(id));
    }

    /// Whether the job may be parked for this reason, or stay so. Waits in quick succession add up.
    pub fn has_time(
        &self,
        job: &Job,
        reason: Reason,
        settings: &settings::Parking,
        now: Moment,
    ) -> bool {
        let limit =
            if reason == Reason::PagedOut { settings.max_paged_out } else { settings.max_wait };
        let earlier = self.earlier.get(&job.id()).map(|(waited, _)| *waited).unwrap_or_default();
        let present = self.get(job.id()).map(|parked| now.since(parked.since)).unwrap_or_default();
        earlier.saturating_add(present) < limit.0.min(job.longest_wait)
    }

    /// Parks a job, or changes the reason for which it is parked.
    pub fn park(&mut self, job: &Job, reason: Reason, now: Moment) {
        let earlier = self.parked.extract_if(.., |parked| parked.workload.id == job.id()).next();
        let since = earlier.as_ref().map_or(now, |parked| parked.since);
        let (growth, frozen_size) = match reason {
            Reason::PagedOut => (earlier.map_or(Bytes::ZERO, |it| it.growth), Some(job.size)),
            Reason::NoRoom | Reason::TakingTurns => (job.recent_growth, None),
        };
        let parked = Parked {
            workload: job.workload.clone(),
            reason,
            since,
            needs: growth,
            growth,
            frozen_size,
            paged_out: Bytes::ZERO,
        };
        self.changes.push(Change::Parked(parked.clone()));
        self.parked.push(parked);
    }

    pub fn resume(&mut self, id: CgroupId, ending: Ending, now: Moment) {
        let Some(Parked { workload, since, .. }) =
            self.parked.extract_if(.., |parked| parked.workload.id == id).next()
        else {
            return;
        };
        let (waited, (total, resumed_at)) = (now.since(since), self.earlier.entry(id).or_default());
        let may_wait_again = !matches!(ending, Ending::DidNotStop | Ending::CalledFor);
        *total = if may_wait_again { total.saturating_add(waited) } else { Duration::MAX };
        *resumed_at = now;
        if ending == Ending::Gone {
            self.earlier.remove(&id);
        }
        self.changes.push(Change::Resumed { workload, waited, ending });
    }
}
