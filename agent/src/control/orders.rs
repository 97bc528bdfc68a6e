//! Turning what the CPU, disk and cache rules want into the throttler's orders.

use std::collections::BTreeMap;
use std::sync::Arc;

use levee_policies::settings::Mode;
use levee_policies::throttle::{Limit, Throttle};
use levee_policies::units::CgroupId;

use crate::cgroup::Cgroup;
use crate::config::Config;
use crate::judge::Judge;
use crate::roster::Roster;
use crate::throttler::Orders;

/// A killed workload needs CPU and IO to give its memory back, so the `dying` are not held back.
pub fn orders(rules: &Judge, config: &Config, roster: &Roster, dying: &[CgroupId]) -> Orders {
    let dying: Vec<_> = dying.iter().filter_map(|id| roster.member(*id)).collect();
    let is_free =
        |it: &Cgroup| dying.iter().all(|dying| !dying.cgroup.path().starts_with(it.path()));
    // Processes directly in a root are online, so there only its children are made idle.
    let is_mixed = |it: &Cgroup| {
        roster.roots.iter().any(|root| root.has_strays && root.cgroup.id() == it.id())
    };
    let beside_strays =
        roster.offline().filter(|it| roster.root_of(it).is_some_and(|root| root.has_strays));
    let terms: BTreeMap<_, _> = (roster.offline())
        .filter_map(|it| Some((it.workload.id, (&it.cgroup, it.terms.as_ref()?))))
        .collect();
    let idle = (roster.offline_tops().filter(|top| !is_mixed(top)))
        .chain(beside_strays.map(|member| &member.cgroup))
        .filter(|_| config.cpu.mode == Mode::Enforce && config.cpu.idle)
        .map(|cgroup| {
            (cgroup.clone(), terms.get(&cgroup.id()).map_or(Limit::Idle, |it| it.1.idle.clone()))
        });
    let throttles = [
        rules.cpu.enforced(config.cpu.mode),
        rules.disk.enforced(config.disk.mode),
        rules.cache.enforced(config.cache.mode),
    ];
    let throttles = throttles.into_iter().flatten().filter_map(|Throttle { workload, limit }| {
        // The rules name only offline work, but a reload may have changed what that is.
        let member = roster.member(workload.id).filter(|it| it.workload.offline.is_some())?;
        Some((member.cgroup.clone(), limit.clone()))
    });
    let mut limits: Vec<_> = idle.chain(throttles).collect();
    for (cgroup, terms) in terms.values() {
        terms.limits.iter().for_each(|limit| impose(&mut limits, cgroup, limit));
    }
    limits.retain(|(cgroup, _)| is_free(cgroup));
    Orders { controllers: controllers(config, roster), limits }
}

/// Of two quotas for one cgroup, the lower holds.
fn impose(limits: &mut Vec<(Arc<Cgroup>, Limit)>, cgroup: &Arc<Cgroup>, limit: &Limit) {
    let same =
        limits.iter_mut().find(|(it, old)| it.id() == cgroup.id() && old.kind() == limit.kind());
    match (same, limit) {
        (Some((_, Limit::Cpu { quota_millicores: old })), Limit::Cpu { quota_millicores: new }) => {
            *old = (*old).min(*new);
        }
        _ => limits.push((cgroup.clone(), limit.clone())),
    }
}

/// Offline work needs `cpu` to be limited. All work needs `io` for its IO to be told apart.
fn controllers(config: &Config, roster: &Roster) -> Vec<(Arc<Cgroup>, &'static str)> {
    if !config.enable_controllers || roster.offline_tops().next().is_none() {
        return Vec::new();
    }
    let mut wanted = Vec::new();
    for parent in roster.parents() {
        let holds_offline = || roster.offline_tops().any(|it| it.path().starts_with(parent.path()));
        if config.cpu.mode == Mode::Enforce && holds_offline() {
            wanted.push((parent.clone(), "cpu"));
        }
        if config.disk.mode == Mode::Enforce {
            wanted.push((parent.clone(), "io"));
        }
    }
    wanted.sort_by_key(|(cgroup, _)| cgroup.path().iter().count());
    wanted
}
