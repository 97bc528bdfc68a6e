//! One victim: killing it, and measuring what it leaves behind.

use std::io;

use levee_policies::decision::Eviction;
use levee_policies::eviction::ledger::Sighting;
use levee_policies::memory::relief::{self, LINGERING};
use levee_policies::snapshot::Usage;
use levee_policies::units::{Bytes, Moment};

use super::gate::Gate;
use crate::model::roster::Member;

/// Less than this is the odd lock file, and no reason to keep a job waiting.
const LEAST_LEFTOVERS: Bytes = Bytes::mib(1);

pub struct Victim {
    pub member: Member,
    /// Its memory as the rule saw it.
    pub usage: Usage,
    /// When it was killed: its own shared memory, and the host's.
    shared: Bytes,
    host_shared: Bytes,
    emptied_at: Option<Moment>,
    /// The memory that has not come back since its last process went.
    pub left: Bytes,
}

impl Victim {
    pub fn new(member: &Member, eviction: &Eviction) -> Self {
        Self {
            member: member.clone(),
            usage: eviction.victim.usage.unwrap_or_default(),
            shared: Bytes::ZERO,
            host_shared: Bytes::ZERO,
            emptied_at: None,
            left: Bytes::ZERO,
        }
    }

    /// Returns false if the kill may have missed a fork. `host_shared` is the host's shared memory now.
    pub fn kill(&mut self, gate: &Gate, host_shared: Bytes) -> io::Result<bool> {
        let outcome = gate.ensure_open().and_then(|()| self.member.kill());
        // After the kill, which must not wait. What has been freed meanwhile has come back.
        self.shared = self.member.cgroup.charged_usage().unwrap_or(self.usage).shared_bytes;
        self.host_shared = host_shared;
        outcome
    }

    /// Repeats a kill that was not complete. Processes that came after the cgroup was empty are a
    /// new run, and are left alone.
    pub fn kill_again(&self, gate: &Gate) {
        if self.emptied_at.is_none() && gate.is_open() {
            // The first failure has been reported, and a lasting one shows as stuck.
            let _ = self.member.kill();
        }
    }

    /// Looks at a victim that has not been killed.
    pub fn look(&self) -> Sighting {
        match self.member.is_populated() {
            true => Sighting::Populated(self.member.cgroup.usage().map(|usage| usage.total())),
            false => Sighting::Empty,
        }
    }

    /// It counts as still there for a moment after its last process, if more of its memory should
    /// come back than has.
    pub fn look_at_killed(&mut self, host_shared: Bytes, noise: Bytes, now: Moment) -> Sighting {
        let charged = || self.member.cgroup.charged_usage().map(|usage| usage.total());
        if self.member.is_populated() {
            // Processes that come after it was empty are a new run.
            if self.emptied_at.is_some() {
                return Sighting::Empty;
            }
            return Sighting::Populated(charged());
        }
        self.left =
            charged().unwrap_or(relief::left_behind(self.shared, self.host_shared, host_shared));
        let is_lingering = self.left >= relief::expected_to_stay(self.usage) + noise
            && now.since(*self.emptied_at.get_or_insert(now)) < LINGERING;
        if is_lingering { Sighting::Populated(Some(self.left)) } else { Sighting::Empty }
    }

    pub fn left_shared(&self) -> Bytes {
        Some(self.left.min(self.shared)).filter(|left| *left >= LEAST_LEFTOVERS).unwrap_or_default()
    }
}
