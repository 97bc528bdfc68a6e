//! Which limits should be in force: idle priority, the rules' throttles, and what jobs have requested.

use std::path::{Path, PathBuf};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Engine, RuleSettings};
use crate::settings::Mode;
use crate::snapshot::{Limit, NetworkAllowance, Snapshot};
use crate::units::CgroupId;

/// The node's offline work as it is now, which may be newer than the last tick.
#[derive(Default)]
pub struct OfflineTier<'a> {
    pub workloads: Vec<OfflineCgroup<'a>>,
    /// The outermost cgroups that hold offline work alone.
    pub groups: Vec<CgroupId>,
}

pub struct OfflineCgroup<'a> {
    pub id: CgroupId,
    /// The limit nearest to idle priority that the workload's platform tolerates.
    pub idle: Limit,
    /// The limits that the workload has asked for, and that its platform does not set.
    pub requested: &'a [Limit],
}

impl Engine {
    /// Whether a workload that starts now is limited from its start.
    pub fn limits_newborns(&self, settings: &RuleSettings) -> bool {
        self.rules.enforced(&settings.contention).any(|outcome| !outcome.for_newborns.is_empty())
    }

    /// The network allowances that should be in force. They belong to no cgroup.
    pub fn network_allowances(&self, settings: &RuleSettings) -> Vec<NetworkAllowance> {
        let shared = self.rules.enforced(&settings.contention).flat_map(|outcome| &outcome.shared);
        shared
            .filter_map(|limit| if let Limit::Network(it) = limit { Some(*it) } else { None })
            .collect()
    }

    /// All the limits that should be in force on cgroups, unless [`is_exempt`] says otherwise. `judged` is
    /// the snapshot of the last tick.
    pub fn limits(
        &self,
        settings: &RuleSettings,
        tier: &OfflineTier<'_>,
        judged: &Snapshot,
    ) -> Vec<(CgroupId, Limit)> {
        let offline: FxHashMap<_, _> = tier.workloads.iter().map(|it| (it.id, it)).collect();
        let cpu = &settings.contention.cpu;
        let mut limits = Vec::new();
        if cpu.mode == Mode::Enforce && cpu.idle {
            let idle = |id| offline.get(id).map_or(Limit::Idle, |workload| workload.idle.clone());
            limits.extend(tier.groups.iter().map(|id| (*id, idle(id))));
        }

        let seen: FxHashSet<_> = judged.running_offline().map(|it| it.workload.id).collect();
        for outcome in self.rules.enforced(&settings.contention) {
            let throttles = outcome.throttles.iter().map(|it| (it.workload.id, it.limit.clone()));
            // The rules name only offline work, but a reload may have changed what that is.
            limits.extend(throttles.filter(|(id, _)| offline.contains_key(id)));
            for limit in
                outcome.shared.iter().filter(|limit| matches!(limit, Limit::CpuPool { .. }))
            {
                limits.extend(tier.groups.iter().map(|id| (*id, limit.clone())));
            }
            for newborn in tier.workloads.iter().filter(|workload| !seen.contains(&workload.id)) {
                limits.extend(outcome.for_newborns.iter().map(|limit| (newborn.id, limit.clone())));
            }
        }
        for workload in &tier.workloads {
            workload.requested.iter().for_each(|limit| add(&mut limits, workload.id, limit));
        }
        limits
    }
}

/// Whether the limits on `cgroup` must be left off for now. A killed victim needs CPU and IO to give its
/// memory back, so nothing is limited at or above the cgroups of those that are `dying`.
pub fn is_exempt(cgroup: &Path, dying: &[PathBuf]) -> bool {
    dying.iter().any(|victim| victim.starts_with(cgroup))
}

/// Adds a limit. Of two CPU quotas for one cgroup, the lower holds.
fn add(limits: &mut Vec<(CgroupId, Limit)>, cgroup: CgroupId, limit: &Limit) {
    let same = limits.iter_mut().find(|(id, old)| *id == cgroup && old.kind() == limit.kind());
    match (same, limit) {
        (Some((_, Limit::Cpu { quota_millicores: old })), Limit::Cpu { quota_millicores: new }) => {
            *old = (*old).min(*new);
        }
        _ => limits.push((cgroup, limit.clone())),
    }
}
