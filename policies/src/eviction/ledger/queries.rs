//! What the rules ask of the ledger: who is a victim, and how much memory is on its way back.
//!
//! A victim takes time to exit. Until it has, or until a deadline, what it still holds counts as
//! returned; otherwise one shortage would claim victim after victim. A victim that has only been
//! asked to leave counts for nothing, and the memory rule may still kill it.

use serde::{Deserialize, Serialize};

use super::{Entry, EvictionLedger, EvictionState};
use crate::eviction::Budget;
use crate::settings::Mode;
use crate::units::{Bytes, CgroupId};

/// Memory that the rules should count as available although it is not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pending {
    /// The memory of victims that have been killed, or are about to be.
    pub returning: Bytes,
    /// The memory of workloads that would have been evicted if their rule were enforced.
    pub imagined: Bytes,
    /// How many victims `returning` is from.
    pub dying: usize,
}

impl Pending {
    fn add<Victim>(mut self, entry: &Entry<Victim>, amount: Bytes) -> Self {
        if entry.is_returning_memory() {
            self.returning = self.returning + amount;
            self.dying += 1;
        } else if entry.state == EvictionState::WouldEvict {
            self.imagined = self.imagined + amount;
        }
        self
    }
}

impl<Victim> EvictionLedger<Victim> {
    pub fn state(&self, id: CgroupId) -> Option<EvictionState> {
        self.entries.get(&id).map(|entry| entry.state)
    }

    pub fn victim_mut(&mut self, id: CgroupId) -> Option<&mut Victim> {
        self.entries.get_mut(&id).map(|entry| &mut entry.victim)
    }

    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// The workloads whose platform has lately refused to evict them.
    pub fn refused(&self) -> Vec<CgroupId> {
        self.refusals.keys().copied().collect()
    }

    pub fn is_refused(&self, id: CgroupId) -> bool {
        self.refusals.contains_key(&id)
    }

    /// Whether a memory rule in `mode` has no reason to consider the workload again. A rule that
    /// enforces may still choose one that is leaving, or would be if its rule were enforced.
    pub fn excludes(&self, id: CgroupId, mode: Mode) -> bool {
        self.is_doomed(id) || (self.entries.contains_key(&id) && mode != Mode::Enforce)
    }

    /// Whether the workload has been killed or is about to be, and so stays held.
    pub fn is_doomed(&self, id: CgroupId) -> bool {
        self.entries
            .get(&id)
            .is_some_and(|entry| entry.is_killed() || entry.is_about_to_be_killed())
    }

    pub fn was_killed(&self, id: CgroupId) -> bool {
        self.entries.get(&id).is_some_and(Entry::is_killed)
    }

    /// Whether a victim that `is_in_pool` accepts waits for its platform in a memory emergency.
    pub fn is_awaiting_platform(&self, is_in_pool: impl Fn(&Victim) -> bool) -> bool {
        self.entries
            .values()
            .any(|entry| entry.is_about_to_be_killed() && is_in_pool(&entry.victim))
    }

    /// Returns the victims that have not yet exited, leaving out those that would only have been evicted.
    pub fn victims(&self) -> Vec<CgroupId> {
        self.in_state(|state| state != EvictionState::WouldEvict).collect()
    }

    /// The victims that have been killed, and are not stuck.
    pub fn dying(&self) -> Vec<CgroupId> {
        self.in_state(|state| state == EvictionState::Killed).collect()
    }

    /// The number of victims that are stuck.
    pub fn stuck(&self) -> usize {
        self.in_state(|state| state == EvictionState::Stuck).count()
    }

    fn in_state(
        &self,
        is_wanted: impl Fn(EvictionState) -> bool,
    ) -> impl Iterator<Item = CgroupId> {
        self.entries.iter().filter(move |(_, entry)| is_wanted(entry.state)).map(|(id, _)| *id)
    }

    /// What the victims that `is_counted` accepts will give back, in bytes of RAM.
    pub fn pending(&self, is_counted: impl Fn(CgroupId) -> bool) -> Pending {
        let counted = self.entries.iter().filter(|(id, _)| is_counted(**id));
        counted.fold(Pending::default(), |sum, (_, entry)| sum.add(entry, entry.counted))
    }

    /// What the victims that `is_in_pool` accepts will give back to the pool of `line`.
    pub fn pending_in_pool(&self, line: u32, is_in_pool: impl Fn(&Victim) -> bool) -> Pending {
        let in_pool = self.entries.values().filter(|entry| is_in_pool(&entry.victim));
        in_pool.fold(Pending::default(), |sum, entry| {
            let relief = entry.pool_relief.filter(|(its_line, _)| *its_line == line);
            sum.add(entry, relief.map_or(entry.counted, |(_, relief)| relief.max(entry.counted)))
        })
    }
}
