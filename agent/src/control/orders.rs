//! Turning what the CPU, disk and cache rules want into the throttler's orders.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use levee_policies::settings::Mode;
use levee_policies::snapshot::Snapshot;
use levee_policies::throttle::{Limit, Throttle};
use levee_policies::units::CgroupId;

use crate::cgroup::Cgroup;
use crate::config::Config;
use crate::judge::Judge;
use crate::roster::Roster;
use crate::throttler::Orders;

/// A killed workload needs CPU and IO to give its memory back, so the `dying` are not held back.
/// `snapshot` is the last that the rules have seen.
pub fn orders(
    rules: &Judge,
    config: &Config,
    roster: &Roster,
    snapshot: &Snapshot,
    dying: &[CgroupId],
) -> Orders {
    let dying: Vec<_> = dying.iter().filter_map(|id| roster.member(*id)).collect();
    let is_free =
        |it: &Cgroup| dying.iter().all(|dying| !dying.cgroup.path().starts_with(it.path()));
    let terms: BTreeMap<_, _> = (roster.offline())
        .filter_map(|it| Some((it.workload.id, (&it.cgroup, it.terms.as_ref()?))))
        .collect();
    let idle = (wholly_offline(roster).into_iter())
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
    let for_newborns = rules.for_newborns(config);
    if !for_newborns.is_empty() {
        let judged: HashSet<_> = snapshot.running_offline().map(|it| it.workload.id).collect();
        for newborn in roster.offline().filter(|it| !judged.contains(&it.workload.id)) {
            limits.extend(
                for_newborns.iter().map(|limit| (newborn.cgroup.clone(), (*limit).clone())),
            );
        }
    }
    for (cgroup, terms) in terms.values() {
        terms.limits.iter().for_each(|limit| impose(&mut limits, cgroup, limit));
    }
    limits.retain(|(cgroup, _)| is_free(cgroup));
    Orders { controllers: controllers(config, roster), limits, ..Orders::default() }
}

/// The outermost cgroups that hold offline work alone. Processes directly in a root are online, so
/// the children of such a root stand in for it, and for each root above it.
fn wholly_offline(roster: &Roster) -> Vec<&Arc<Cgroup>> {
    let has_strays_within = |cgroup: &Cgroup| {
        roster
            .roots
            .iter()
            .any(|root| root.has_strays && root.cgroup.path().starts_with(cgroup.path()))
    };
    let (mut mixed, mut whole): (Vec<_>, Vec<_>) =
        roster.offline_tops().partition(|it| has_strays_within(it));
    while let Some(root) = mixed.pop() {
        let below =
            roster.roots.iter().map(|it| &it.cgroup).chain(roster.offline().map(|it| &it.cgroup));
        for child in below.filter(|it| it.path().parent() == Some(root.path())) {
            if has_strays_within(child) { mixed.push(child) } else { whole.push(child) }
        }
    }
    whole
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
        let holds_offline = || roster.has_offline_in(parent);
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
