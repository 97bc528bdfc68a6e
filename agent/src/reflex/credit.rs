//! Granting credit on one of the probe's lines.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use levee_common::{Line, WAKE_GAP};
use levee_policies::units::{Bytes, Headroom, Moment, Percent};

/// How long the share of charges that cannot be held is averaged over, at the least.
const SHARE_WINDOW: Duration = Duration::from_millis(100);

/// Work that only churns wakes the reflex no sooner than this after a grant.
const QUIET: Duration = Duration::from_millis(125);

/// A line's totals. Taken before measuring, so that charges made meanwhile count against the grant.
#[derive(Clone, Copy, Default)]
pub struct Spent {
    pub all: u64,
    pub holdable: u64,
    at: Moment,
}

impl Spent {
    pub fn of(line: &Line, now: Moment) -> Self {
        Self { holdable: line.spent_holdable.load(Relaxed), all: line.spent.load(Relaxed), at: now }
    }
}

/// Remembers two earlier readings, the older of which spans at least the window.
#[derive(Default)]
pub struct SpendingHistory([Spent; 2]);

impl SpendingHistory {
    /// With no charges at all, whatever growth there is cannot be held.
    pub fn unholdable(&mut self, spent: Spent) -> Percent {
        if spent.at.since(self.0[1].at) >= SHARE_WINDOW {
            self.0 = [self.0[1], spent];
        }
        let (all, holdable) = (spent.all - self.0[0].all, spent.holdable - self.0[0].holdable);
        Percent((100.0 - Percent::ratio(holdable as f64, all as f64).0).max(0.0))
    }
}

/// `pinned` is the node's pinned memory when `credit` was measured.
pub fn grant(line: &Line, spent: Spent, credit: Headroom, pinned: Bytes) {
    let amount = credit.surplus().0;
    line.pinned_ceiling.store(pinned.0.saturating_add_signed(credit.0), Relaxed);
    line.hold_at.store(spent.all + amount, Relaxed);
    let half = (amount / 2).max(WAKE_GAP);
    line.wake_at.store(spent.all + half, Relaxed);
    line.quiet_until.store(spent.at.0 + QUIET.as_nanos() as u64, Relaxed);
    line.quiet_below.store(pinned.0 + half, Relaxed);
    line.exhausted.store((amount == 0).into(), Relaxed);
    line.active.store(1, Release);
}

pub fn withdraw(line: &Line) {
    line.active.store(0, Release);
}
