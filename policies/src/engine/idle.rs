//! Whether anything is going on that a slower rule could act on.
//!
//! Measuring the whole node is most of what the agent costs, and the probes' totals are cheap. Each
//! rule needs something that shows in them: an online stall, an online wait behind offline work,
//! offline IO, traffic or charges. Totals are added up over the workloads, so a rate that is under
//! a rule's threshold here is under it for each of them.

use std::time::Duration;

use crate::contention::WakeLevels;
use crate::units::{BitRate, Bytes, Moment, Percent};

/// How long the node counts as active after any activity. It lets the rules see the activity end,
/// and learn the latency of a new stream.
const LINGER: Duration = Duration::from_secs(3);
/// How long the node counts as active after a stall or offline IO. The stall and disk rules add
/// bursts up, and cannot count the second that ends an idle spell.
const BETWEEN_BURSTS: Duration = Duration::from_secs(30);
/// Offline traffic below this in each second is under the lowest allowance.
const LEAST_TRAFFIC: Bytes = Bytes(BitRate::LEAST.0 / 8);

/// The probes' running totals, summed over the workloads, which show whether the node is active.
#[derive(Clone, Copy, Debug, Default)]
pub struct ActivityTotals {
    pub online_stalled_seconds: f64,
    pub online_waited_behind_offline_seconds: f64,
    /// The number of online streams: one for each workload, disk and direction that has had any IO.
    pub online_streams: usize,
    pub offline_operations: u64,
    pub offline_charged: Bytes,
    /// The bytes that offline work has sent and received over the link.
    pub offline_traffic: Bytes,
}

#[derive(Debug, Default)]
pub struct State {
    last: Option<(ActivityTotals, Moment)>,
    active_at: Moment,
    burst_at: Option<Moment>,
}

impl State {
    /// Records activity that the totals do not show.
    pub fn mark_active(&mut self, now: Moment) {
        self.active_at = now;
    }

    pub fn is_idle(&self, now: Moment) -> bool {
        self.last.is_some()
            && now.since(self.active_at) >= LINGER
            && self.burst_at.is_none_or(|at| now.since(at) >= BETWEEN_BURSTS)
    }
}

/// Takes a reading of the totals, and returns whether the node has been active since the last one.
pub fn step(state: &mut State, levels: WakeLevels, totals: ActivityTotals, now: Moment) -> bool {
    let is_active = state.last.replace((totals, now)).is_none_or(|(before, then)| {
        let seconds = now.since(then).as_secs_f64();
        let share = |total: fn(ActivityTotals) -> f64| {
            Percent::ratio(total(totals) - total(before), seconds)
        };
        let is_burst = share(|it| it.online_stalled_seconds) > levels.stall
            || totals.offline_operations > before.offline_operations;
        if is_burst {
            state.burst_at = Some(now);
        }
        is_burst
            || share(|it| it.online_waited_behind_offline_seconds) > levels.wait
            || totals.offline_traffic - before.offline_traffic > LEAST_TRAFFIC.times(seconds)
            || totals.online_streams != before.online_streams
            || totals.offline_charged - before.offline_charged >= levels.intake.times(seconds)
    });
    if is_active {
        state.mark_active(now);
    }
    is_active
}
