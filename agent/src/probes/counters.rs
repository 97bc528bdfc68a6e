//! Reading the probes' counters, and clearing out those of workloads that have gone.

use std::collections::{BTreeMap, HashSet};

use aya::maps::{Array, HashMap, MapData};
use levee_common::{Counters, DiskCounters, DiskKey, Loss, UNPLACED};
use levee_policies::snapshot::{Disk, Transfers};
use levee_policies::units::{Bytes, CgroupId};

use crate::roster::Roster;

pub struct CounterMaps {
    counters: HashMap<MapData, u64, Counters>,
    disks: HashMap<MapData, DiskKey, DiskCounters>,
    losses: Array<MapData, u64>,
    /// Not on the roster at the last reading: gone, or born since it was made.
    strangers: HashSet<u64>,
}

/// One reading. A workload that is absent has done nothing yet.
#[derive(Default)]
pub struct Totals {
    pub counters: BTreeMap<CgroupId, Counters>,
    pub disks: BTreeMap<CgroupId, Vec<Disk>>,
}

impl CounterMaps {
    pub(super) fn new(
        counters: HashMap<MapData, u64, Counters>,
        disks: HashMap<MapData, DiskKey, DiskCounters>,
        losses: Array<MapData, u64>,
    ) -> Self {
        Self { counters, disks, losses, strangers: HashSet::new() }
    }

    /// Reads everything, and removes what has been off the roster for two readings.
    pub fn read(&mut self, roster: &Roster) -> Totals {
        let listed: HashSet<_> = roster.members.iter().map(|member| member.workload.id.0).collect();
        let old_strangers = std::mem::take(&mut self.strangers);
        let mut is_stale = |id: u64| {
            let stranger = id != UNPLACED && !listed.contains(&id);
            if stranger {
                self.strangers.insert(id);
            }
            stranger && old_strangers.contains(&id)
        };

        let mut totals = Totals::default();
        for (id, counters) in self.counters.iter().flatten().collect::<Vec<_>>() {
            if is_stale(id) {
                let _ = self.counters.remove(&id);
            }
            totals.counters.insert(CgroupId(id), counters);
        }
        for (key, counters) in self.disks.iter().flatten().collect::<Vec<_>>() {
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
