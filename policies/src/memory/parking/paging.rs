//! Paging a frozen job out to swap when online work needs its memory, and resuming it later.
//!
//! Only as much is paged out as keeps a little headroom. The job is resumed once all of that fits again.

use std::cmp::Reverse;
use std::time::Duration;

use super::trend::RecentPeak;
use super::{Ending, Job, Look, Parked, Parking, Reason};
use crate::settings::Mode;
use crate::units::{Bytes, CgroupId, Headroom, Moment};

/// Paging is not tried, or waited for, while headroom falls by more than this many leads a second.
/// That is 64 MiB on a small node.
const FASTEST_FALL_IN_LEADS: f64 = 8.0;
/// Paging that has moved nothing for this long is not waited for.
const STALLED_AFTER: Duration = Duration::from_secs(2);
/// Once this many leads of a job have been paged out, this share of them must have become available.
const JUDGED_AFTER_LEADS: f64 = 8.0;
const LEAST_GAIN: f64 = 0.2;
/// After a job could not be paged out at all, no other is frozen to try it for this long.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(60);
/// How long a resumed job is given to take its memory back, before that counts as free again.
const PAGING_IN_TAKES: Duration = Duration::from_secs(5);

/// Some of a workload's memory that is to be paged out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PageOut {
    pub workload: CgroupId,
    pub amount: Bytes,
}

/// What a [`PageOut`] has done.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PagedOut {
    pub workload: CgroupId,
    /// All that was moved, which includes dropped page cache, and pages that are still being written.
    pub moved: Bytes,
    /// The part that is now in swap alone.
    pub swapped: Bytes,
}

#[derive(Default)]
pub struct Paging {
    /// The headroom that there would be without offline work.
    without_offline: RecentPeak,
    /// Online work's memory in the snapshots, negated so that its growth is a fall.
    negated_online: RecentPeak,
    is_online_growing: bool,
    /// Whether there is no room because a job took the last of it before it was parked.
    is_filled_by_job: bool,
    /// When paging began or last moved memory. `None` while none is under way.
    progress_at: Option<Moment>,
    failed_at: Option<Moment>,
    /// The parked jobs that have nothing more to page out.
    emptied: Vec<CgroupId>,
    /// The memory that resumed jobs are about to page in, and when the last of them was resumed.
    coming_back: (Bytes, Moment),
}

impl Paging {
    /// Whether paging is under way, and may keep up with a headroom that is `falling` this fast.
    pub fn keeps_up(&self, falling: Bytes, lead: Bytes, now: Moment) -> bool {
        is_slow(falling, lead) && self.progress_at.is_some_and(|at| now.since(at) < STALLED_AFTER)
    }
}

fn is_slow(falling: Bytes, lead: Bytes) -> bool {
    falling <= lead.times(FASTEST_FALL_IN_LEADS)
}

impl Parking {
    /// Takes in what online work and the last page-out have done, and resumes a job that fits again.
    pub(super) fn follow_paging(&mut self, look: &Look<'_>) {
        let Look { input, now, .. } = *look;
        let offline: Bytes = look.jobs.iter().map(|job| job.size).sum();
        let online_growth = match input.online_memory {
            Some(online) => self.paging.negated_online.fall_to(Headroom::ZERO - online, now),
            None => self.paging.without_offline.fall_to(input.pool.headroom() + offline, now),
        };
        self.paging.is_online_growing = online_growth >= input.lead;
        if let Some(step) = input.paged_out {
            self.check_effect(step, input.lead, now);
        }
        self.paging.emptied.retain(|id| self.waits.get(*id).is_some());

        let is_calm = !self.paging.is_online_growing && self.paging.progress_at.is_none();
        let spare = if is_calm { Bytes::ZERO } else { input.margin().times(4.0) };
        // A job that was growing goes last, since it will need the others to be running and to finish.
        let paged_out = self.waits.parked.iter().filter(|job| job.reason == Reason::PagedOut);
        let first = paged_out.min_by_key(|parked| parked.growth > Bytes::ZERO);
        // One that has just been resumed has yet to take its memory back.
        let fits = |parked: &&Parked| look.room() > parked.needs + spare + self.coming_back(now);
        if let Some(Parked { workload, needs, .. }) = first.filter(fits).cloned() {
            self.waits.resume(workload.id, Ending::HasRoom, now);
            self.paging.coming_back = (needs + self.coming_back(now), now);
        }
    }

    /// Gives up on a job of which nothing can be moved, or whose pages take as much RAM in zram.
    fn check_effect(&mut self, step: PagedOut, lead: Bytes, now: Moment) {
        let PagedOut { workload, moved, swapped } = step;
        let Some(parked) = self.waits.parked.iter_mut().find(|job| job.workload.id == workload)
        else {
            return;
        };
        parked.paged_out = parked.paged_out + swapped;
        let freed = parked.needs - parked.growth;
        let is_fruitless = match moved {
            Bytes::ZERO => freed < lead,
            _ => {
                parked.paged_out >= lead.times(JUDGED_AFTER_LEADS)
                    && freed < parked.paged_out.times(LEAST_GAIN)
            }
        };
        if is_fruitless {
            self.waits.resume(workload, Ending::CannotBePagedOut, now);
            self.paging.failed_at = Some(now);
        } else if moved == Bytes::ZERO {
            self.paging.emptied.push(workload);
        } else {
            self.paging.progress_at = Some(now);
        }
    }

    fn coming_back(&self, now: Moment) -> Bytes {
        let (amount, since) = self.paging.coming_back;
        if now.since(since) < PAGING_IN_TAKES { amount } else { Bytes::ZERO }
    }

    /// Returns the next step of paging, and parks the job for it.
    pub(super) fn page_out(&mut self, look: &Look<'_>, falling: Bytes) -> Option<PageOut> {
        let Look { input, now, .. } = *look;
        // Swap is for online work's sake, and not for a runaway that has been parked at the line.
        let mut growers = self.waits.parked.iter().filter(|job| job.reason != Reason::PagedOut);
        self.paging.is_filled_by_job = look.room() == Bytes::ZERO
            && growers.any(|job| self.paging.is_filled_by_job || job.since == now);
        let (headroom, paging) = (input.pool.headroom(), &self.paging);
        let missing = (headroom - input.margin().times(2.0)).deficit();
        let is_needed = (look.room() == Bytes::ZERO
            && (paging.is_online_growing || !paging.is_filled_by_job))
            || (look.room() < input.margin()
                && paging.is_online_growing
                && !input.is_draining(now))
            || (paging.progress_at.is_some() && missing > Bytes::ZERO);
        let is_possible = input.mode() == Mode::Enforce
            && look.free_swap > missing
            && is_slow(falling, input.lead)
            && paging.failed_at.is_none_or(|at| now.since(at) >= REST_AFTER_FAILURE);
        let job = self
            .job_to_page_out(look)
            .filter(|_| is_needed && is_possible && !self.has_free_grower);
        let Some(job) = job else {
            self.paging.progress_at = None;
            return None;
        };
        self.paging.progress_at.get_or_insert(now);
        if self.waits.get(job.id()).is_none_or(|parked| parked.reason != Reason::PagedOut) {
            self.waits.park(job, Reason::PagedOut, now);
        }
        let amount = missing.clamp(input.lead, input.lead.times(2.0));
        Some(PageOut { workload: job.id(), amount })
    }

    /// Picks the job that disturbs least: by priority, then one that is frozen already, then the largest.
    fn job_to_page_out<'a>(&self, look: &Look<'a>) -> Option<&'a Job> {
        let settings = &look.input.settings.parking;
        let is_open = |job: &&Job| {
            look.may_park(job)
                && job.size >= look.input.lead
                && !self.paging.emptied.contains(&job.id())
                && self.waits.has_time(job, Reason::PagedOut, settings, look.now)
        };
        let rank =
            |job: &&Job| (job.priority(), self.waits.get(job.id()).is_none(), Reverse(job.size));
        look.jobs.iter().filter(is_open).min_by_key(rank)
    }
}
