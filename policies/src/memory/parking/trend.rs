//! Telling which jobs are growing right now, and how far a level has lately fallen.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::Job;
use crate::units::{Bytes, CgroupId, Headroom, Moment};

/// A peak is remembered for between one and two times this long.
const PEAK_LASTS: Duration = Duration::from_secs(10);
/// Sizes from longer ago say nothing about who is growing now.
const SIZES_LAST: Duration = Duration::from_secs(2);
const LEAST_RISE: Bytes = Bytes::mib(1);
/// A job that has not grown for this long has stopped growing.
const PAUSE: Duration = Duration::from_millis(500);

/// The highest that a level has been within the last ten or twenty seconds.
#[derive(Default)]
pub struct RecentPeak {
    earlier: Option<Headroom>,
    latest: Option<(Moment, Headroom)>,
}

impl RecentPeak {
    /// Adds a reading, and returns how far it lies below the peak.
    pub fn fall_to(&mut self, level: Headroom, now: Moment) -> Bytes {
        if let Some((since, peak)) =
            self.latest.take_if(|(since, _)| now.since(*since) >= PEAK_LASTS)
        {
            self.earlier = Some(peak).filter(|_| now.since(since) < 2 * PEAK_LASTS);
        }
        let (_, latest) = self.latest.get_or_insert((now, level));
        *latest = level.max(*latest);
        let peak = self.earlier.map_or(*latest, |earlier| earlier.max(*latest));
        Headroom(peak.0.saturating_sub(level.0)).surplus()
    }
}

/// Each job's size at the last look, and when it last grew.
#[derive(Default)]
pub struct Growers {
    looked_at: Option<Moment>,
    jobs: FxHashMap<CgroupId, (Bytes, Option<Moment>)>,
}

impl Growers {
    /// Compares the jobs with the last look. Only one that has lately grown by `least` counts as growing.
    pub fn note(&mut self, jobs: &[Job], least: Bytes, now: Moment) {
        let can_compare = self.looked_at.replace(now).is_some_and(|at| now.since(at) < SIZES_LAST);
        let compare = |job: &Job| {
            let footprint = job.size + job.swapped;
            // A job that the last look did not have may be new, or may only have been left off its list.
            let unknown = (if job.is_active { Bytes::ZERO } else { footprint }, None);
            let (size, grew_at) = self.jobs.get(&job.id()).copied().unwrap_or(unknown);
            let has_risen = footprint >= size + LEAST_RISE;
            let grows = job.recent_growth >= least && (job.is_held || (can_compare && has_risen));
            let size = if has_risen { footprint } else { size.min(footprint) };
            (job.id(), (size, if grows { Some(now) } else { grew_at }))
        };
        self.jobs = jobs.iter().map(compare).collect();
    }

    /// A job that has just been resumed is expected to grow.
    pub fn expect_growth(&mut self, id: CgroupId, now: Moment) {
        self.jobs.entry(id).and_modify(|(_, grew_at)| *grew_at = Some(now));
    }

    pub fn is_growing(&self, job: &Job, now: Moment) -> bool {
        self.grew_at(job).is_some_and(|at| now.since(at) < PAUSE)
    }

    pub fn grew_at(&self, job: &Job) -> Option<Moment> {
        self.jobs.get(&job.id())?.1
    }
}
