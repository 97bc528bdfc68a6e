//! Taking a snapshot: each signal from its probe if that runs, and otherwise from cgroup files.

use levee_common::Counters;
use levee_policies::snapshot::{Cpu, Sample, Signals, Snapshot};
use levee_policies::units::Bytes;

use super::machine;
use super::scope::Scope;
use crate::cgroup::keyed;
use crate::probes::{Probe, Probes, Totals};
use crate::roster::{Member, Roster};
use crate::sys;

pub fn take(roster: &Roster, probes: &mut Probes, vmstat: &str) -> Snapshot {
    let read = probes.loaded.as_mut().map(|loaded| loaded.counters.read(roster));
    let mut totals = read.unwrap_or_default();
    let scanned = |by| keyed(vmstat, by);
    let in_scope = roster.scope.as_ref().map_or(0, Scope::reclaims);
    let quotas: Vec<_> = roster
        .parents()
        .map(|parent| (parent.path(), parent.throttled_periods()))
        .filter(|(_, periods)| *periods > 0)
        .collect();
    let above = |member: &Member| {
        let ancestors = quotas.iter().filter(|(path, _)| member.cgroup.path().starts_with(path));
        ancestors.map(|(_, periods)| periods).sum()
    };
    Snapshot {
        at: sys::now(),
        node_reclaim: scanned("pgscan_kswapd")
            .zip(scanned("pgscan_direct"))
            .map(|(a, b)| a + b + in_scope),
        cpu: machine::cpu(roster),
        devices: machine::devices(),
        workloads: roster
            .members
            .iter()
            .map(|it| sample(it, probes, &mut totals, above(it)))
            .collect(),
    }
}

fn sample(member: &Member, probes: &Probes, totals: &mut Totals, throttled_above: u64) -> Sample {
    let Member { workload, cgroup, .. } = member;
    let counters: Counters = totals.counters.remove(&workload.id).unwrap_or_default();
    let offline = workload.offline.is_some();
    let seconds = |probe, nanoseconds: u64| probes.runs(probe).then_some(nanoseconds as f64 / 1e9);
    let signals = Signals {
        charged_bytes: probes.runs(Probe::Memory).then_some(Bytes(counters.charged)),
        stalled_seconds: seconds(Probe::Stall, counters.stalled)
            .or_else(|| cgroup.pressure("memory.pressure")),
        waited_seconds: seconds(Probe::Load, counters.waited)
            .or_else(|| cgroup.pressure("cpu.pressure")),
        waited_behind_offline_seconds: seconds(Probe::Load, counters.waited_behind_offline)
            .filter(|_| !offline),
        wait_caused_seconds: seconds(Probe::Load, counters.wait_caused).filter(|_| offline),
        oom_kills: (probes.runs(Probe::Oom).then_some(counters.oom_kills))
            .or_else(|| cgroup.counter("memory.events", "oom_kill")),
        disks: (probes
            .runs(Probe::Disk)
            .then(|| totals.disks.remove(&workload.id).unwrap_or_default()))
        .or_else(|| cgroup.disks()),
    };
    let (memory, cache) = cgroup.memory();
    Sample {
        workload: workload.clone(),
        populated: member.is_populated(),
        memory,
        cache,
        cpu: cgroup.cpu(throttled_above).map(|cpu| Cpu {
            dedicated_millicores: member.dedicated.unwrap_or(cpu.dedicated_millicores),
            ..cpu
        }),
        swap_bytes: cgroup.swap(),
        limit_hits: cgroup.limit_hits(),
        signals,
    }
}
