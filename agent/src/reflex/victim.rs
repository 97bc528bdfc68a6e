//! One victim: killing it, and measuring what it leaves behind.

use std::io;

use levee_policies::decision::{Eviction, Rule};
use levee_policies::ledger::Sighting;
use levee_policies::relief::{self, LINGERING};
use levee_policies::snapshot::Usage;
use levee_policies::units::{Bytes, Moment};

use crate::roster::Member;

/// Less than this is the odd lock file, and no reason to keep a job waiting.
const LEAST_LEFTOVERS: Bytes = Bytes::mib(1);

pub struct Victim {
    pub member: Member,
    pub rule: Rule,
    /// As the rule saw it.
    pub usage: Usage,
    /// The kill may have missed a fork, and is repeated until the cgroup is empty.
    pub kill_again: bool,
    /// See [`super::evictor::Evictor::note_relief`].
    pub pool_relief: Option<(u32, Bytes)>,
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
            rule: eviction.rule,
            usage: eviction.victim.usage.unwrap_or_default(),
            kill_again: false,
            pool_relief: None,
            shared: Bytes::ZERO,
            host_shared: Bytes::ZERO,
            emptied_at: None,
            left: Bytes::ZERO,
        }
    }

    /// `host_shared` is the host's shared memory now.
    pub fn kill(&mut self, host_shared: Bytes) -> Option<io::Error> {
        let outcome = self.member.kill();
        self.kill_again = !matches!(outcome, Ok(true));
        // After the kill, which must not wait. What has been freed meanwhile has come back.
        self.shared = self.member.cgroup.charged_usage().unwrap_or(self.usage).shared_bytes;
        self.host_shared = host_shared;
        outcome.err()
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
            if self.kill_again {
                // The first failure has been reported, and a lasting one shows as stuck.
                let _ = self.member.kill();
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
