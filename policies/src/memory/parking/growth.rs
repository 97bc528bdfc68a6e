//! Parking jobs that grow, and resuming them one at a time.
//!
//! If several jobs grow until memory runs out, each holds a part of what it needs and none can
//! finish. So once they have used half of the room, they take turns: one reaches its peak while the
//! others wait. A job waits only while others run whose end would give it room, so waits form no cycle.

use std::cmp::Reverse;

use super::{Ending, Job, Look, Parking, Reason};
use crate::units::{Bytes, CgroupId};

/// Waiting is worthwhile if the jobs that may finish hold this share of what the waiter has lately
/// taken. A runaway soon outgrows that, and is evicted without delay.
const WORTHWHILE: f64 = 0.5;

impl Parking {
    pub(super) fn park_growers(&mut self, look: &Look<'_>) {
        let Look { input, now, .. } = *look;
        let can_wait = |job: &Job| {
            look.may_park(job)
                && self.waits.has_time(job, Reason::NoRoom, &input.settings.parking, now)
        };
        let (mut growers, settled): (Vec<_>, Vec<_>) =
            self.running(look).partition(|job| self.growers.is_growing(job, now));
        // The first has its turn. The job that has grown most is likely to be nearest to its peak.
        growers.sort_by_key(|job| {
            (can_wait(job), Reverse(job.priority()), Reverse(job.recent_growth))
        });
        let unannounced = growers.iter().filter(|job| !job.is_within_grant);
        let is_crowded = look.room() < unannounced.map(|job| job.recent_growth).sum();

        let (mut may_return, mut to_park) = (look.memory_of(settled), Vec::new());
        for (place, job) in growers.into_iter().enumerate() {
            let margin = if job.is_within_grant { input.lead } else { input.margin() };
            let reason = if job.is_held || look.room() < margin {
                Some(Reason::NoRoom)
            } else {
                (place > 0 && is_crowded && !job.is_within_grant).then_some(Reason::TakingTurns)
            };
            let grows_now = self.growers.grew_at(job) == Some(now);
            let is_worthwhile = may_return >= job.recent_growth.times(WORTHWHILE);
            match reason.filter(|_| grows_now && is_worthwhile && can_wait(job)) {
                Some(reason) => to_park.push((job, reason)),
                None => may_return = may_return + look.memory_of([job]),
            }
        }
        for (job, reason) in to_park {
            self.waits.park(job, reason, now);
        }
    }

    /// Resumes the next waiter, if there is room or nothing to wait for.
    pub(super) fn resume_next_grower(&mut self, look: &Look<'_>) {
        if let Some((id, ending)) = self.next_grower(look) {
            self.waits.resume(id, ending, look.now);
            self.growers.expect_growth(id, look.now);
        }
    }

    fn next_grower(&self, look: &Look<'_>) -> Option<(CgroupId, Ending)> {
        let waiters =
            || self.waits.parked.iter().filter(|parked| parked.reason != Reason::PagedOut);
        let next = waiters().min_by_key(|parked| {
            Reverse(parked.workload.offline.as_ref().map(|policy| policy.priority))
        })?;
        let is_rival = |job: &&Job| self.growers.is_growing(job, look.now) && !job.is_within_grant;
        let rivals = || self.running(look).filter(is_rival);
        let demand: Bytes =
            rivals().map(|job| job.recent_growth).chain(waiters().map(|parked| parked.needs)).sum();
        let least_room = look.input.margin() + look.input.lead;
        let is_its_turn =
            rivals().next().is_none() || look.room() >= least_room + demand.times(2.0);
        if look.room() >= least_room && is_its_turn {
            return Some((next.workload.id, Ending::HasRoom));
        }
        let is_worthwhile = look.memory_of(self.running(look)) >= next.needs.times(WORTHWHILE);
        (!is_worthwhile).then_some((next.workload.id, Ending::NothingToWaitFor))
    }
}
