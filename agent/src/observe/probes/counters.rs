//! Reading the probes' counters, and clearing out those of workloads that have gone.

use aya::maps::{Array, HashMap, MapData, PerCpuArray};
use levee_common::{Cost, Counters, DiskCounters, DiskKey, Loss, Signal, TIME_EVERY, UNPLACED};
use levee_policies::engine::idle::ActivityTotals;
use levee_policies::snapshot::{Disk, Transfers};
use levee_policies::units::{Bytes, CgroupId};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::roster::{Member, Roster};
use crate::model::status::{Probe, ProbeCost};
use crate::sys;

pub struct CounterMaps {
    counters: HashMap<MapData, u64, Counters>,
    disks: HashMap<MapData, DiskKey, DiskCounters>,
    losses: Array<MapData, u64>,
    costs: PerCpuArray<MapData, Cost>,
    /// The ids that were not on the roster at the last reading. Their cgroups have either been
    /// removed, or been created since the roster was built.
    unlisted: FxHashSet<u64>,
    refused: [Option<u64>; 2],
}

/// One reading of the probes' counters. A workload that is absent has done nothing yet, unless
/// `is_incomplete` is set.
#[derive(Default)]
pub struct Totals {
    pub counters: FxHashMap<CgroupId, Counters>,
    pub disks: FxHashMap<CgroupId, Vec<Disk>>,
    /// Whether counts were lost since the last reading, because a map was full or a task's cgroup
    /// was nested too deeply.
    pub is_incomplete: bool,
}

impl Totals {
    pub fn activity(&self, roster: &Roster) -> ActivityTotals {
        let mut totals = ActivityTotals::default();
        for Member { workload, .. } in &roster.members {
            let counters = self.counters.get(&workload.id).copied().unwrap_or_default();
            let disks = self.disks.get(&workload.id).into_iter().flatten();
            let streams = disks.flat_map(|disk| [disk.read.operations, disk.write.operations]);
            if workload.offline.is_some() {
                totals.offline_charged = totals.offline_charged + Bytes(counters.charged);
                totals.offline_operations += streams.sum::<u64>();
            } else {
                totals.online_stalled_seconds += counters.stalled as f64 / 1e9;
                totals.online_waited_behind_offline_seconds +=
                    counters.waited_behind_offline as f64 / 1e9;
                totals.online_streams += streams.filter(|operations| *operations > 0).count();
            }
        }
        totals
    }
}

impl CounterMaps {
    pub(super) fn new(
        counters: HashMap<MapData, u64, Counters>,
        disks: HashMap<MapData, DiskKey, DiskCounters>,
        losses: Array<MapData, u64>,
        costs: PerCpuArray<MapData, Cost>,
    ) -> Self {
        Self { counters, disks, losses, costs, unlisted: FxHashSet::default(), refused: [None; 2] }
    }

    /// Reads all counters, and removes those of workloads that have been off the roster for two readings.
    pub fn read(&mut self, roster: &Roster) -> Totals {
        let refused = [Loss::Counter, Loss::Depth].map(|loss| self.lost(loss));
        let is_incomplete = std::mem::replace(&mut self.refused, refused) != refused;
        let listed: FxHashSet<_> =
            roster.members.iter().map(|member| member.workload.id.0).collect();
        let old_strangers = std::mem::take(&mut self.unlisted);
        let mut is_stale = |id: u64| {
            let stranger = id != UNPLACED && !listed.contains(&id);
            if stranger {
                self.unlisted.insert(id);
            }
            stranger && old_strangers.contains(&id)
        };

        let mut totals = Totals { is_incomplete, ..Totals::default() };
        totals.counters.reserve(listed.len());
        for (id, counters) in sys::entries(&self.counters) {
            if is_stale(id) {
                let _ = self.counters.remove(&id);
            }
            totals.counters.insert(CgroupId(id), counters);
        }
        for (key, counters) in sys::entries(&self.disks) {
            if is_stale(key.workload) {
                let _ = self.disks.remove(&key);
            }
            totals.disks.entry(CgroupId(key.workload)).or_default().push(Disk {
                device: format!("{}:{}", key.major, key.minor),
                read: transfers(counters.read),
                write: transfers(counters.write),
            });
        }
        totals
    }

    pub fn cost(&self, probe: Probe) -> Option<ProbeCost> {
        let signal = match probe {
            Probe::Memory => Signal::Memory,
            Probe::Stall => Signal::Stall,
            Probe::Load => Signal::Load,
            Probe::Disk => Signal::Disk,
            Probe::Oom => Signal::Oom,
        };
        let cpus = self.costs.get(&(signal as u32), 0).ok()?;
        let timed: u64 = cpus.iter().map(|it| it.timed_for).sum();
        let seconds = (timed * TIME_EVERY) as f64 / 1e9;
        Some(ProbeCost { probe, runs: cpus.iter().map(|it| it.runs).sum(), seconds })
    }

    pub fn lost(&self, loss: Loss) -> Option<u64> {
        self.losses.get(&(loss as u32), 0).ok()
    }
}

fn transfers(raw: levee_common::Transfers) -> Transfers {
    // A disk whose `iostats` is off completes operations without timing them.
    let timed = raw.latency > 0 || raw.operations == 0;
    Transfers {
        bytes: Bytes(raw.bytes),
        operations: raw.operations,
        latency_seconds: timed.then_some(raw.latency as f64 / 1e9),
    }
}
