//! Granting credit on one of the probe's lines.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use levee_common::{Line, MAX_NUMA_NODES, WAKE_GAP};
use levee_policies::memory::Alerts;
use levee_policies::memory::margins::Machine;
use levee_policies::units::{Bytes, Headroom, Moment, Percent};

/// The shortest time over which the share of charges that cannot be held is averaged.
const SHARE_WINDOW: Duration = Duration::from_millis(100);

/// Work that allocates and frees without growing wakes the reflex no sooner than this after a grant.
const QUIET: Duration = Duration::from_millis(125);

/// With less credit than this, every charge is added to a line at once.
const BATCHING_ENDS_AT: u64 = 8 * WAKE_GAP;

/// The bytes that have been charged on a line so far. They are read before the pool is measured, so
/// that charges made during the measurement count against the grant.
#[derive(Clone, Copy, Default)]
pub struct Spent {
    pub all: u64,
    pub holdable: u64,
    at: Moment,
}

impl Spent {
    /// Reads a line's totals, and tells the probe that a measurement begins.
    pub fn before_measuring(line: &Line, now: Moment) -> Self {
        line.measured_at.store(now.0, Relaxed);
        Self { holdable: line.spent_holdable.load(Relaxed), all: line.spent.load(Relaxed), at: now }
    }
}

/// Two earlier readings of a line's totals. The older one is at least `SHARE_WINDOW` old.
#[derive(Default)]
pub struct SpendingHistory([Spent; 2]);

impl SpendingHistory {
    /// Returns the share of recent charges that came from work that cannot be held. With no charges
    /// at all it is 100%, since any growth is then out of the probe's reach.
    pub fn unholdable(&mut self, spent: Spent) -> Percent {
        if spent.at.since(self.0[1].at) >= SHARE_WINDOW {
            self.0 = [self.0[1], spent];
        }
        let (all, holdable) = (spent.all - self.0[0].all, spent.holdable - self.0[0].holdable);
        Percent((100.0 - Percent::ratio(holdable as f64, all as f64).0).max(0.0))
    }
}

/// What the probe may let through on one line.
pub struct Grant {
    pub credit: Headroom,
    /// The pool's pinned memory when `credit` was measured.
    pub pinned: Bytes,
    pub alerts: Alerts,
    /// How far past the line the pool may go before the probe kills a process as a last resort.
    pub overrun: Bytes,
    pub machine: Machine,
}

pub fn grant(line: &Line, spent: Spent, Grant { credit, pinned, alerts, overrun, machine }: Grant) {
    let (amount, lead, freeze_below) =
        (credit.surplus().0, alerts.lead, alerts.freeze_below(credit).0);
    line.freeze_below.store(freeze_below, Relaxed);
    let stop_below = machine.stopping_distance().0.min(freeze_below / 2);
    line.stop_below.store(stop_below, Relaxed);
    // A freeze is late once work has got to where the probe must stop it.
    let until_late = lead.0 - stop_below;
    line.charge_until_frozen.store(until_late, Relaxed);
    line.overrun.store(overrun.0, Relaxed);
    line.late_at.store(line.spent_unfrozen.load(Relaxed) + until_late, Relaxed);
    line.pinned_ceiling.store(pinned.0.saturating_add_signed(credit.0), Relaxed);
    // What the CPUs may keep back counts as spent already, so that it cannot add to an overshoot.
    let batch = machine.cpu_batch(Bytes(amount - freeze_below) - Bytes(BATCHING_ENDS_AT)).0;
    line.cpu_batch.store(batch, Relaxed);
    line.hold_at.store(spent.all + amount - batch * machine.cpus, Relaxed);
    let half = ((amount - freeze_below) / 2).max(WAKE_GAP);
    line.wake_at.store(spent.all + half, Relaxed);
    line.quiet_until.store(spent.at.0 + QUIET.as_nanos() as u64, Relaxed);
    line.quiet_below.store(pinned.0 + half, Relaxed);
    line.exhausted.store((amount == freeze_below).into(), Relaxed);
    line.active.store(1, Release);
}

/// Tells the probe which NUMA nodes' counters to check. If the nodes do not all fit, it checks none.
pub fn set_numa_nodes(line: &Line, nodes: &[u32]) {
    let pack =
        |packed: u64, node: &u32| Some(packed << 8 | u64::from(u8::try_from(node + 1).ok()?));
    let packed = nodes.iter().try_fold(0, pack).filter(|_| nodes.len() <= MAX_NUMA_NODES);
    line.numa_nodes.store(packed.unwrap_or(0), Relaxed);
}

pub fn withdraw(line: &Line) {
    line.active.store(0, Release);
}
