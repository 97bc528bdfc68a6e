//! One eviction in the ledger: its state, and how much of the victim's memory is counted on.

use std::time::Duration;

use crate::decision::Eviction;
use crate::settings::Mode;
use crate::units::{Bytes, Moment};

/// The kernel uncharges pages just before it frees them, so a fall in a victim's usage is
/// believed only once it is this old.
const SETTLE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EvictionState {
    /// A rule that only observes has chosen the workload, or its eviction has been withdrawn.
    WouldEvict,
    /// The victim's platform has been asked, and has `patience` to reply.
    AwaitingPlatform { patience: Duration },
    /// The victim has been asked to leave, and is killed at the end of its grace period.
    Terminating,
    /// The victim has been sent `SIGKILL`, and its memory is on its way back.
    Killed,
    /// The victim has outlived `SIGKILL` for so long that its memory is no longer counted on.
    Stuck,
}

impl EvictionState {
    /// The state in which an eviction begins once no platform has to be asked.
    pub(crate) fn at_start_of(eviction: &Eviction) -> Self {
        match eviction.mode {
            Mode::Enforce if eviction.grace.is_zero() => Self::Killed,
            Mode::Enforce => Self::Terminating,
            Mode::Off | Mode::Observe => Self::WouldEvict,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Entry<Victim> {
    pub eviction: Eviction,
    pub victim: Victim,
    pub state: EvictionState,
    /// When the eviction entered `state`.
    pub since: Moment,
    pub looked_at: Moment,
    /// When the memory probe raised the alarm that led to the eviction, if one did.
    pub alarm: Option<Moment>,
    /// Whether the operator has removed the eviction's grounds, so that the victim gets no more signals.
    pub is_withdrawn: bool,
    /// Whether the last kill may have missed a process that was being forked.
    pub is_kill_incomplete: bool,
    /// Whether the victim exited while its platform was being asked.
    pub has_ended: bool,
    /// The memory that the victim is expected to give back when it exits.
    pub counted: Bytes,
    /// The line of a pool that is not measured in bytes of RAM, and what the victim gives back to that pool.
    pub pool_relief: Option<(u32, Bytes)>,
    /// A reading of the victim's usage that is not yet old enough to be believed.
    settling: Option<(Bytes, Moment)>,
    lowest_usage: Option<Bytes>,
}

impl<Victim> Entry<Victim> {
    pub fn new(eviction: Eviction, victim: Victim, state: EvictionState, now: Moment) -> Self {
        Self {
            counted: eviction.victim.relief().unwrap_or_default(),
            eviction,
            victim,
            state,
            since: now,
            looked_at: now,
            alarm: None,
            is_withdrawn: false,
            is_kill_incomplete: false,
            has_ended: false,
            pool_relief: None,
            settling: None,
            lowest_usage: None,
        }
    }

    pub fn enter(&mut self, state: EvictionState, now: Moment) {
        (self.state, self.since) = (state, now);
    }

    pub fn is_awaiting_platform(&self) -> bool {
        matches!(self.state, EvictionState::AwaitingPlatform { .. })
    }

    /// Whether the victim is waiting for its platform in a memory emergency, and so will be killed
    /// in a moment.
    pub fn is_about_to_be_killed(&self) -> bool {
        self.is_awaiting_platform() && self.eviction.is_urgent() && !self.has_ended
    }

    pub fn is_killed(&self) -> bool {
        matches!(self.state, EvictionState::Killed | EvictionState::Stuck)
    }

    /// Whether the memory rule may count the victim's memory as available.
    pub fn is_returning_memory(&self) -> bool {
        self.state == EvictionState::Killed || self.is_about_to_be_killed()
    }

    /// Whether most of the victim's memory was shared, and so may stay in use after it exits.
    pub fn may_leave_memory(&self) -> bool {
        self.eviction.victim.usage.is_some_and(|usage| usage.shared_bytes > usage.private_bytes)
    }

    /// Takes a reading of a killed victim's usage. Returns whether that has risen by more than
    /// `revival`, which means that the job has been started again in the same cgroup.
    pub fn note_usage_after_kill(&mut self, usage: Bytes, revival: Bytes, now: Moment) -> bool {
        let lowest = *self.lowest_usage.insert(self.lowest_usage.unwrap_or(usage).min(usage));
        let (earlier, read_at) = *self.settling.get_or_insert((usage, now));
        if now.since(read_at) >= SETTLE {
            self.counted = self.counted.min(earlier);
            self.settling = Some((usage, now));
        }
        usage > lowest + revival
    }
}
