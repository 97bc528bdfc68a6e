//! Reading the probes' counters, and clearing out those of workloads that have gone.

use std::sync::Arc;

use anyhow::Result;
use aya::maps::{Array, HashMap, Map, MapData, PerCpuArray};
use aya::{Ebpf, Pod};
use levee_common::{
    Allocator, Cost, Counters, DiskCounters, DiskKey, EGRESS, INGRESS, LinkQueues, Loss, Signal,
    TIME_EVERY, Traffic, UNPLACED,
};
use levee_policies::engine::idle::ActivityTotals;
use levee_policies::snapshot::{BothWays, Disk, Histogram, LinkTotals, Transfers, Waits};
use levee_policies::units::{Bytes, CgroupId, Moment};
use rustc_hash::{FxHashMap, FxHashSet};

use super::take;
use crate::model::roster::{Member, Roster};
use crate::model::status::{Probe, ProbeCost};
use crate::sys;

pub struct CounterMaps {
    counters: HashMap<MapData, u64, Counters>,
    allocators: HashMap<MapData, u64, Allocator>,
    running: PerCpuArray<MapData, u64>,
    disks: HashMap<MapData, DiskKey, DiskCounters>,
    waits: HashMap<MapData, u64, levee_common::Waits>,
    traffic: HashMap<MapData, u64, Traffic>,
    link_queues: Array<MapData, LinkQueues>,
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
    pub waits: FxHashMap<CgroupId, Arc<Waits>>,
    pub network_bytes: FxHashMap<CgroupId, BothWays<Bytes>>,
    /// The link's totals, without the interface's own count.
    pub link: BothWays<LinkTotals>,
    /// Whether counts were lost since the last reading, because a map was full or a task's cgroup
    /// was nested too deeply.
    pub is_incomplete: bool,
}

impl Totals {
    pub fn activity(&self, roster: &Roster) -> ActivityTotals {
        let offline_traffic = self.link.egress.offline_bytes + self.link.ingress.offline_bytes;
        let mut totals = ActivityTotals { offline_traffic, ..ActivityTotals::default() };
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
    pub(super) fn new(counters: Map, allocators: Map, ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self {
            counters: counters.try_into()?,
            allocators: allocators.try_into()?,
            running: take(ebpf, "RUNNING")?.try_into()?,
            disks: take(ebpf, "DISKS")?.try_into()?,
            waits: take(ebpf, "WAITS")?.try_into()?,
            traffic: take(ebpf, "TRAFFIC")?.try_into()?,
            link_queues: take(ebpf, "LINK_QUEUES")?.try_into()?,
            losses: take(ebpf, "LOSSES")?.try_into()?,
            costs: take(ebpf, "COSTS")?.try_into()?,
            unlisted: FxHashSet::default(),
            refused: [None; 2],
        })
    }

    /// Reads all counters, and removes those of workloads that have been off the roster for two readings.
    pub fn read(&mut self, roster: &Roster) -> Totals {
        let refused = [Loss::Counter, Loss::Depth].map(|loss| self.lost(loss));
        let is_incomplete = std::mem::replace(&mut self.refused, refused) != refused;
        let link =
            BothWays { egress: self.link_totals(EGRESS), ingress: self.link_totals(INGRESS) };
        let old_strangers = std::mem::take(&mut self.unlisted);
        let mut is_stale = |id: u64| {
            let stranger = id != UNPLACED && roster.member(CgroupId(id)).is_none();
            if stranger {
                self.unlisted.insert(id);
            }
            stranger && old_strangers.contains(&id)
        };

        let mut totals = Totals { is_incomplete, link, ..Totals::default() };
        totals.counters = by_workload(&mut self.counters, &mut is_stale, |counters| counters);
        totals.waits = by_workload(&mut self.waits, &mut is_stale, waits);
        totals.network_bytes =
            by_workload(&mut self.traffic, &mut is_stale, |Traffic { bytes }| BothWays {
                egress: Bytes(bytes[EGRESS as usize]),
                ingress: Bytes(bytes[INGRESS as usize]),
            });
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

    /// The workloads that are on a CPU at this moment.
    pub(crate) fn running(&self) -> FxHashSet<CgroupId> {
        let cpus = self.running.get(&0, 0);
        cpus.iter().flat_map(|cpus| cpus.iter().copied().map(CgroupId)).collect()
    }

    /// Each workload's running total of charges.
    pub(crate) fn charged(&self) -> FxHashMap<CgroupId, Bytes> {
        let entries = sys::entries(&self.counters).into_iter();
        entries.map(|(id, counters)| (CgroupId(id), Bytes(counters.charged))).collect()
    }

    /// Takes the workloads off the list of allocators that were last listed before `time`.
    pub(crate) fn forget_allocators(&mut self, time: Moment) {
        for (id, _) in sys::entries(&self.allocators).iter().filter(|(_, it)| it.at < time.0) {
            let _ = self.allocators.remove(id);
        }
    }

    fn link_totals(&self, direction: u32) -> LinkTotals {
        let LinkQueues { offline_bytes, dropped_packets, .. } =
            self.link_queues.get(&direction, 0).unwrap_or_default();
        LinkTotals { interface_bytes: None, offline_bytes: Bytes(offline_bytes), dropped_packets }
    }

    pub fn cost(&self, probe: Probe) -> Option<ProbeCost> {
        let signal = match probe {
            Probe::Memory => Signal::Memory,
            Probe::Stall => Signal::Stall,
            Probe::Load => Signal::Load,
            Probe::Disk => Signal::Disk,
            Probe::Oom => Signal::Oom,
            Probe::Network => Signal::Network,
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

/// Reads a map whose keys are workloads, and removes the entries that are stale.
fn by_workload<Raw: Pod + Default, T>(
    map: &mut HashMap<MapData, u64, Raw>,
    is_stale: &mut impl FnMut(u64) -> bool,
    convert: impl Fn(Raw) -> T,
) -> FxHashMap<CgroupId, T> {
    let entries = sys::entries(map).into_iter().map(|(id, raw)| {
        if is_stale(id) {
            let _ = map.remove(&id);
        }
        (CgroupId(id), convert(raw))
    });
    entries.collect()
}

fn waits(raw: levee_common::Waits) -> Arc<Waits> {
    let (all, mut behind_offline) = (Histogram(raw.all), Histogram(raw.behind_offline));
    behind_offline.0[0] = all.count().saturating_sub(behind_offline.0[1..].iter().sum());
    Arc::new(Waits { all, behind_offline })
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
