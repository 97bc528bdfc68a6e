//! Measuring the offline workloads for a choice of victims.

use std::time::Duration;

use levee_policies::memory::relief::{Holdings, Swap};
use levee_policies::memory::{Evidence, growth};
use levee_policies::snapshot::{Candidate, Usage};
use levee_policies::units::{Bytes, CgroupId, Moment};

use super::pass::{MemoryGuard, Round};
use super::pool::{Measurement, PoolState};
use super::shortlist::{Breadth, Unlisted};
use crate::model::roster::Member;
use crate::observe::swap;
use crate::record::flight::PoolKind;

/// A workload that has allocated memory within this time may still be growing.
const ACTIVE: Duration = Duration::from_secs(1);
/// If a victim turns out to be this much smaller than its cached size, the victims are chosen again.
const SHRINKAGE: Bytes = Bytes::mib(1);

/// The offline workloads that draw on a pool, and the host's swap when they were measured.
pub struct OfflineWork {
    pub measured: Vec<Measured>,
    /// Set if only a shortlist has been measured.
    pub unlisted: Option<Unlisted>,
    pub swap: Swap,
}

/// One offline workload that has processes.
pub struct Measured {
    pub member: Member,
    /// The workload's memory usage, as its cgroup counts it.
    pub usage: Option<Usage>,
    pub swapped: Bytes,
    /// Whether the figures come from the usage cache, and so date from an earlier pass or the last tick.
    is_from_cache: bool,
    pub is_held: bool,
    is_active: bool,
}

impl Measured {
    /// Whether the workload has exited or shrunk since its cached figures were measured.
    pub fn has_shrunk(&self) -> bool {
        let size = |usage: Option<Usage>| usage.map(|it| it.total());
        self.is_from_cache
            && (!self.member.is_populated()
                || size(self.member.cgroup.usage()).map(|now| now + SHRINKAGE) < size(self.usage))
    }

    pub fn reading(&self) -> growth::Reading {
        let usage = self.usage.unwrap_or_default();
        let size =
            growth::Size { footprint: usage.total() + self.swapped, shared: usage.shared_bytes };
        growth::Reading { id: self.member.workload.id, size, is_active: self.is_active }
    }
}

/// A pool that is short of memory, with what the current pass knows about it.
pub struct Shortage<'a> {
    pub pool_state: &'a PoolState,
    pub measurement: &'a Measurement,
    pub round: &'a Round,
    /// The workloads that go on taking memory although they are stopped.
    pub overrunning: &'a [CgroupId],
}

impl MemoryGuard {
    /// Measures the offline workloads that draw on the pool and are not victims already.
    pub(super) fn measure_offline(
        &mut self,
        pool_state: &PoolState,
        breadth: Breadth<'_>,
        now: Moment,
    ) -> OfflineWork {
        let (mut measured, swap) = (Vec::new(), swap::read());
        let (members, unlisted) = self.list_offline(pool_state, breadth, now);
        for member in members {
            // With thousands of workloads, this loop takes far longer than a growing one may be
            // left running.
            self.freeze_what_is_asked();
            if member.is_within(pool_state.path())
                && !self.evictor.ledger.excludes(member.workload.id, self.settings.mode)
            {
                measured.extend(self.measure_one(member, swap, now));
            }
        }
        OfflineWork { measured, unlisted, swap }
    }

    fn measure_one(&mut self, member: Member, swap: Swap, now: Moment) -> Option<Measured> {
        let id = member.workload.id;
        let probe = self.kernel.as_ref().filter(|_| !self.uncounted_charges.lasts(now));
        let counters = probe.map(|it| it.counters.get(&id.0, 0).unwrap_or_default());
        // A parked job shrinks with no charge as it is paged out.
        let recalled = (counters.filter(|_| !self.freezer.is_kept_frozen(id)))
            .and_then(|it| self.usage_cache.cached_size(id, Bytes(it.charged)));
        let (usage, swapped) = match recalled {
            Some(size) => size.map(|(usage, swapped)| (Some(usage), swapped))?,
            None => {
                let swapped = || (swap.used > Bytes::ZERO).then(|| member.cgroup.swap()).flatten();
                let size = member
                    .is_populated()
                    .then(|| (member.cgroup.usage(), swapped().unwrap_or_default()));
                let readable = match size {
                    Some((usage, swapped)) => usage.map(|usage| Some((usage, swapped))),
                    None => Some(None),
                };
                if let Some((counters, size)) = counters.zip(readable) {
                    self.usage_cache.note(id, Bytes(counters.charged), size);
                }
                size?
            }
        };
        let is_held = self.held().any(|(held, _)| held == id);
        let has_charged = counters.is_none_or(|it| now.since(Moment(it.charged_at)) < ACTIVE);
        let is_active = (is_held || has_charged) && !self.freezer.is_kept_frozen(id);
        Some(Measured {
            member,
            usage,
            swapped,
            is_from_cache: recalled.is_some(),
            is_held,
            is_active,
        })
    }

    /// Whether a workload that would go on growing is held at this line.
    pub(super) fn is_holding_a_grower_at(&self, line: u32) -> bool {
        let mut held: Vec<_> =
            self.held().filter(|(_, at)| *at == line).map(|(id, _)| id).collect();
        held.retain(|id| !self.evictor.ledger.is_doomed(*id) && !self.freezer.is_kept_frozen(*id));
        held.sort_unstable();
        held.dedup();
        let is_growing = |member: Member| {
            let (usage, swapped) =
                (member.cgroup.usage(), member.cgroup.swap().unwrap_or_default());
            let one = Measured {
                member,
                usage,
                swapped,
                is_from_cache: false,
                is_held: true,
                is_active: true,
            };
            self.usage_cache.history.is_growing(&one.reading(), self.machine.least_growth())
        };
        held.into_iter().filter_map(|id| self.roster.find_offline(id)).any(is_growing)
    }

    pub(super) fn describe(
        &self,
        offline: &OfflineWork,
        shortage: &Shortage<'_>,
    ) -> (Vec<Candidate>, Evidence) {
        let (measured, swap) = (&offline.measured, offline.swap);
        let Shortage { pool_state, round, overrunning, .. } = shortage;
        let (history, least) = (&self.usage_cache.history, self.machine.least_growth());
        let readings: Vec<_> = measured.iter().map(Measured::reading).collect();
        // A new mapping adds to the committed total without any growth in memory use.
        let pinned = round
            .reading
            .filter(|_| pool_state.kind() != PoolKind::Commit)
            .map(|it| it.node.pinned);
        let unlisted = offline.unlisted.unwrap_or_default().sum.growth;
        let culprits = pinned.map(|it| history.culprits_among(&readings, unlisted, it, least));
        let culprits = culprits.unwrap_or_default();
        let often_evicted = self.evictor.ledger.history.often_evicted(round.now);

        let (mut candidates, mut evidence) = (Vec::new(), Evidence::default());
        for (one, reading) in measured.iter().zip(&readings) {
            let (id, job) = (reading.id, one.member.workload.job());
            let is_growing = history.is_growing(reading, least);
            evidence.growers.extend(is_growing.then_some(id));
            evidence.repeat_offenders.extend((self.back_off.rule.evictions(job) > 0).then_some(id));
            evidence.work.extend(self.usage_cache.work.get(&id).map(|work| (id, *work)));
            if culprits.contains(&id) {
                evidence.culprits_growth.insert(id, history.recent_growth(reading));
            }
            candidates.push(Candidate {
                workload: one.member.workload.clone(),
                usage: self.usage_in_pool(one, swap, shortage),
                growing: history.is_filling_shared(reading),
                held: one.is_held,
                // Under a cgroup's limit, the probe cannot tell a long write from an allocation.
                overrunning: overrunning.contains(&id)
                    && (is_growing || pool_state.kind() == PoolKind::Node),
                evicted_often: often_evicted.contains(job),
                refused: self.evictor.ledger.is_refused(id),
                culprit: culprits.contains(&id),
            });
        }
        evidence.unaccounted = self.unaccounted(swap, shortage);
        if pool_state.memory.wants_suspect(evidence.unaccounted) {
            let time =
                |it: &Measured| Some((it.member.workload.id, it.member.cgroup.kernel_seconds()?));
            evidence.suspect = history.suspect(&Vec::from_iter(measured.iter().filter_map(time)));
        }
        (candidates, evidence)
    }

    /// Returns the memory that killing the workload would give back to this pool.
    fn usage_in_pool(&self, one: &Measured, swap: Swap, shortage: &Shortage<'_>) -> Option<Usage> {
        let (cgroup, kind) = (&one.member.cgroup, shortage.pool_state.kind());
        let protected = shortage.measurement.protected;
        let holdings = Holdings {
            shared: self.shared_memories.get(&one.member.workload.id).copied(),
            // No cgroup is charged for zram, so it takes nothing from a cgroup's limit.
            zram: if self.is_hosts_ram(kind) { swap.ram_behind(one.swapped) } else { Bytes::ZERO },
            protected_cache: if protected > Bytes::ZERO {
                cgroup.protected_cache().min(protected)
            } else {
                Bytes::ZERO
            },
        };
        let usage = self.evictor.trust.correct(one.usage?, holdings, shortage.round.now);
        Some(match kind {
            PoolKind::Numa => usage.times(cgroup.share_on(shortage.pool_state.numa_nodes())?),
            PoolKind::Commit => {
                let shared = holdings.shared.unwrap_or_default().committed;
                Usage { private_bytes: cgroup.committed()? + shared, ..usage }
            }
            PoolKind::Node | PoolKind::Limit | PoolKind::Threshold => usage,
        })
    }

    pub(super) fn is_hosts_ram(&self, kind: PoolKind) -> bool {
        matches!(kind, PoolKind::Node | PoolKind::Numa) && self.roster.scope.is_none()
    }

    /// Returns the memory in use that no process, cgroup kernel charge or zram accounts for. It is known
    /// only for the host's RAM, since everything that counts against a cgroup's limit is charged.
    fn unaccounted(
        &self,
        swap: Swap,
        Shortage { pool_state, round, .. }: &Shortage<'_>,
    ) -> Option<Bytes> {
        let root = self.roster.root.as_ref().filter(|_| self.is_hosts_ram(pool_state.kind()))?;
        Some(round.reading?.host.unaccounted(root.kernel_memory()? + swap.zram))
    }
}
