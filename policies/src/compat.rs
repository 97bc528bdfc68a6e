//! The paths and the names that earlier releases offered. Nothing in Levee uses them.
#![allow(deprecated, reason = "this module defines the deprecated names")]

use std::time::Duration;

use self::top_level::ledger::{Admission, Fate, Ledger};
use crate::decision::Eviction;
use crate::engine::idle;
use crate::eviction::ledger::{Entry, EvictionState, Sighting, Step};
use crate::units::{CgroupId, Moment};

/// The modules that have moved, at the crate's root.
pub mod top_level {
    pub use crate::contention::{cache, cpu, disk};
    pub use crate::eviction::victims;
    pub use crate::memory::{drop_off, slope, stall, surge};
    pub use crate::taints::need_to_stop as drain;

    pub mod calm {
        pub use crate::engine::idle::{State, step};

        #[deprecated = "use `engine::idle::ActivityTotals`"]
        pub type Pulse = crate::engine::idle::ActivityTotals;
        #[deprecated = "use `contention::WakeLevels`"]
        pub type Levels = crate::contention::WakeLevels;
    }

    pub mod ledger {
        pub use crate::eviction::History;
        pub use crate::eviction::ledger::{Pending, Sighting};

        #[deprecated = "use `eviction::ledger::EvictionLedger`"]
        pub type Ledger = crate::eviction::ledger::EvictionLedger<()>;

        /// What has become of a victim.
        #[deprecated = "use `eviction::ledger::Step`"]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Fate {
            Gone { may_strand: bool },
            Stuck,
            Overdue,
        }

        /// The result of adding a victim to the ledger.
        #[deprecated = "use `eviction::ledger::Step`"]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Admission {
            New,
            Hastened,
        }
    }
}

pub mod in_snapshot {
    #[deprecated = "use `OfflinePolicy`"]
    pub type Traits = crate::snapshot::OfflinePolicy;
}

pub mod in_eviction {
    #[deprecated = "use `EvictionContext`"]
    pub type Docket<'a> = crate::eviction::EvictionContext<'a>;
}

impl idle::State {
    #[deprecated = "use `mark_active`"]
    pub fn stir(&mut self, now: Moment) {
        self.mark_active(now);
    }

    #[deprecated = "use `is_idle`"]
    pub fn is_calm(&self, now: Moment) -> bool {
        self.is_idle(now)
    }
}

/// These methods change an entry's state directly, with no check of permits or of the budget.
impl Ledger {
    #[deprecated = "use `request`"]
    pub fn admit(&mut self, eviction: &Eviction, now: Moment) -> Option<Admission> {
        let (id, state) = (eviction.victim.workload.id, EvictionState::at_start_of(eviction));
        let was_terminating = self.state(id) == Some(EvictionState::Terminating);
        if self.excludes(id, eviction.mode) || (was_terminating && !eviction.kills_at_once()) {
            return None;
        }
        self.entries.insert(id, Entry::new(eviction.clone(), (), state, now));
        if was_terminating {
            return Some(Admission::Hastened);
        }
        self.note_in_history(eviction, now);
        Some(Admission::New)
    }

    #[deprecated = "use `request`"]
    pub fn ask(&mut self, eviction: &Eviction, now: Moment) -> bool {
        let id = eviction.victim.workload.id;
        let is_due = self.entries.get(&id).is_none_or(|entry| {
            entry.state == EvictionState::WouldEvict
                || (entry.is_awaiting_platform()
                    && eviction.is_urgent()
                    && !entry.eviction.is_urgent())
        });
        if is_due {
            let state = EvictionState::AwaitingPlatform { patience: Duration::MAX };
            self.entries.insert(id, Entry::new(eviction.clone(), (), state, now));
        }
        is_due
    }

    #[deprecated = "use `on_platform_reply`"]
    pub fn end_asking(&mut self, id: CgroupId) {
        self.entries.retain(|other, entry| *other != id || !entry.is_awaiting_platform());
    }

    #[deprecated = "use `on_platform_reply`"]
    pub fn note_refusal(&mut self, id: CgroupId, now: Moment) {
        self.refusals.insert(id, now);
    }

    #[deprecated = "use `follow`"]
    pub fn step(
        &mut self,
        mut look: impl FnMut(CgroupId) -> Sighting,
        deadline: Duration,
        now: Moment,
    ) -> Vec<(CgroupId, Fate)> {
        let fate = |step| match step {
            Step::Gone { id, may_leave_memory, .. } => {
                Some((id, Fate::Gone { may_strand: may_leave_memory }))
            }
            Step::Stuck(id) => Some((id, Fate::Stuck)),
            Step::KillAtDeadline(id) => Some((id, Fate::Overdue)),
            _ => None,
        };
        let steps = self.follow(|id, (), _| look(id), deadline, now);
        let ended = self.entries.extract_if(.., |_, entry| entry.has_ended);
        let ended =
            ended.map(|(id, entry)| (id, Fate::Gone { may_strand: entry.may_leave_memory() }));
        steps.into_iter().filter_map(fate).chain(ended).collect()
    }
}

impl<Victim> crate::eviction::ledger::EvictionLedger<Victim> {
    #[deprecated = "use `withdraw_the_unjustified`"]
    pub fn reprieve(&mut self, picks: impl Fn(CgroupId) -> bool) {
        for (_, entry) in self.entries.iter_mut().filter(|(id, _)| picks(**id)) {
            if entry.state == EvictionState::Terminating {
                entry.state = EvictionState::WouldEvict;
            }
        }
    }
}
