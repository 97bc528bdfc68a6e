//! Deciding which offline workloads to measure in a shortage: all of a few, or a shortlist of many.

use std::cmp::Reverse;

use levee_policies::memory::ranking::{Reach, Sum};
use levee_policies::units::{Bytes, CgroupId, Moment};

use super::pass::MemoryGuard;
use super::pool::PoolState;
use crate::cgroup::Cgroup;
use crate::model::roster::Member;
use crate::record::flight::PoolKind;
use crate::sys;

/// How many of the workloads that have allocated since the last snapshot are measured. Any other
/// that reaches a line is held there, and is measured for that reason.
const MOST_ALLOCATORS: usize = 32;

/// How many of a pool's workloads a rule needs to see.
#[derive(Clone, Copy)]
pub enum Breadth<'a> {
    All,
    /// Enough to free `need`, and those in `wanted`.
    Shortlist {
        need: Bytes,
        wanted: &'a [CgroupId],
    },
}

/// What is known of the workloads that are not on a shortlist.
#[derive(Clone, Copy, Default)]
pub struct Unlisted {
    pub sum: Sum,
    pub reach: Reach,
}

impl MemoryGuard {
    /// Returns the workloads to measure, and what is known of the others if any are left out.
    pub(super) fn list_offline(
        &self,
        pool_state: &PoolState,
        breadth: Breadth<'_>,
        now: Moment,
    ) -> (Vec<Member>, Option<Unlisted>) {
        match self.shortlist(pool_state, breadth, now) {
            Some((members, unlisted)) => (members, Some(unlisted)),
            None => (self.roster.offline_and_new(Cgroup::is_populated), None),
        }
    }

    /// Returns `None` if the ranking cannot be used. It goes by bytes of RAM, and only the probe can
    /// say what has changed since it was made.
    fn shortlist(
        &self,
        pool_state: &PoolState,
        breadth: Breadth<'_>,
        now: Moment,
    ) -> Option<(Vec<Member>, Unlisted)> {
        let Breadth::Shortlist { need, wanted } = breadth else { return None };
        let (cache, is_ram) =
            (&self.usage_cache, !matches!(pool_state.kind(), PoolKind::Numa | PoolKind::Commit));
        let ranking = cache.ranking(pool_state.path()).filter(|_| is_ram)?;
        let kernel = self.kernel.as_ref().filter(|_| !self.uncounted_charges.lasts(now))?;

        let is_open =
            |id| !cache.was_empty(id) && !self.evictor.ledger.excludes(id, self.settings.mode);
        let shortlist = ranking.shortlist(need, is_open);
        let mut allocators: Vec<_> = sys::entries(&kernel.allocators)
            .into_iter()
            .map(|(id, it)| {
                (Reverse(Bytes(it.charged) - cache.charged(CgroupId(id))), CgroupId(id))
            })
            .filter(|(_, id)| {
                self.roster.member(*id).is_none_or(|it| it.is_within(pool_state.path()))
            })
            .collect();
        allocators.sort_unstable();
        let allocators = allocators.into_iter().take(MOST_ALLOCATORS).map(|(_, id)| id);
        let changed = Vec::from_iter(allocators.chain(self.held().map(|(id, _)| id)));
        let has_newborns = changed.iter().chain(wanted).any(|id| self.roster.member(*id).is_none());

        let mut listed = [&shortlist.workloads, &changed, wanted].concat();
        listed.sort_unstable();
        listed.dedup();
        let members = listed.iter().filter_map(|id| self.roster.member(*id));
        let mut members =
            Vec::from_iter(members.filter(|member| member.workload.offline.is_some()).cloned());
        if has_newborns {
            members.extend(self.roster.new_offline(Cgroup::is_populated));
        }
        Some((members, Unlisted { sum: ranking.rest(&listed), reach: shortlist.reach }))
    }
}
