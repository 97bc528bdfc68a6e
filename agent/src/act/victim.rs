//! One victim: killing it, and measuring what it leaves behind.

use std::io;

use levee_policies::decision::Eviction;
use levee_policies::eviction::ledger::Sighting;
use levee_policies::memory::relief;
use levee_policies::snapshot::Usage;
use levee_policies::units::{Bytes, Moment};

use super::gate::Gate;
use crate::model::roster::Member;

/// The least leftover shared memory that counts. A smaller amount is likely a lock file, and is no
/// reason to keep a job frozen.
const LEAST_LEFTOVERS: Bytes = Bytes::mib(1);

/// The node's memory at the last reading.
#[derive(Clone, Copy, Default)]
pub struct NodeState {
    /// The host's shared memory.
    pub shared: Bytes,
    pub available: Bytes,
    pub reserve: Bytes,
}

pub struct Victim {
    pub member: Member,
    /// The victim's memory usage when the rule chose it.
    pub usage: Usage,
    /// Whether `usage` is as it will be at the kill, because nothing is waited for.
    is_freshly_measured: bool,
    /// The victim's shared memory when it was killed. `host_shared` is the host's at that time.
    shared: Bytes,
    host_shared: Bytes,
    emptied_at: Option<Moment>,
    /// The victim's memory that has not been freed since its last process exited.
    pub left: Bytes,
}

impl Victim {
    pub fn new(member: &Member, eviction: &Eviction) -> Self {
        Self {
            member: member.clone(),
            usage: eviction.victim.usage.unwrap_or_default(),
            is_freshly_measured: eviction.is_urgent()
                && member.terms.is_none()
                && !eviction.is_for_own_growth(),
            shared: Bytes::ZERO,
            host_shared: Bytes::ZERO,
            emptied_at: None,
            left: Bytes::ZERO,
        }
    }

    /// Kills the victim. Returns false if the kill may have missed a newly forked process.
    /// `host_shared` is the host's shared memory now.
    pub fn kill(&mut self, gate: &Gate, host_shared: Bytes) -> io::Result<bool> {
        let outcome = gate.ensure_open().and_then(|()| self.member.kill());
        // Measure after the kill, so as not to delay it. Memory that is freed in between is not left over.
        if self.usage.shared_bytes > Bytes::ZERO || !self.is_freshly_measured {
            self.shared = self.member.cgroup.charged_usage().unwrap_or(self.usage).shared_bytes;
        }
        self.host_shared = host_shared;
        outcome
    }

    /// Repeats a kill that may have missed a process. Processes that appear after the cgroup was
    /// empty belong to a new run of the job, and are left alone.
    pub fn kill_again(&self, gate: &Gate) {
        if self.emptied_at.is_none() && gate.is_open() {
            // The first failure has been reported, and a lasting one shows up as a stuck victim.
            let _ = self.member.kill();
        }
    }

    /// Checks whether a victim that has not been killed still has processes, and how much memory it uses.
    pub fn look(&self) -> Sighting {
        match self.member.is_populated() {
            true => Sighting::Populated(self.member.cgroup.usage().map(|usage| usage.total())),
            false => Sighting::Empty,
        }
    }

    /// Checks whether a killed victim has gone. It counts as present for a moment after its last
    /// process has exited, if less of its memory has been freed than expected.
    pub fn look_at_killed(&mut self, node: NodeState, noise: Bytes, now: Moment) -> Sighting {
        let charged = || self.member.cgroup.charged_usage().map(|usage| usage.total());
        if self.member.is_populated() {
            // Processes that appear after the cgroup was empty belong to a new run of the job.
            if self.emptied_at.is_some() {
                return Sighting::Empty;
            }
            return Sighting::Populated(charged());
        }
        self.left =
            charged().unwrap_or(relief::left_behind(self.shared, self.host_shared, node.shared));
        let patience = relief::lingering(self.member.terms.is_some(), node.available, node.reserve);
        let is_lingering = self.left >= relief::expected_to_stay(self.usage) + noise
            && now.since(*self.emptied_at.get_or_insert(now)) < patience;
        if is_lingering { Sighting::Lingering(self.left) } else { Sighting::Empty }
    }

    pub fn left_shared(&self) -> Bytes {
        Some(self.left.min(self.shared)).filter(|left| *left >= LEAST_LEFTOVERS).unwrap_or_default()
    }
}
