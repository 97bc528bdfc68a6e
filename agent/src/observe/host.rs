//! The host's memory as the reflex measures it at each pass.
//!
//! Only `/proc/zoneinfo` shows the per-CPU free lists. But the kernel writes it with the page
//! allocator's locks held, for a time that grows with the number of CPUs. So it is read for a small
//! share of the time, and in between its figures follow the changes in `/proc/meminfo`.

use std::collections::btree_map::{BTreeMap, Entry};
use std::time::Duration;

use anyhow::Result;
use levee_policies::memory::margins::Machine;
use levee_policies::units::{Bytes, Moment};

use super::meminfo::Meminfo;
use super::node::{KeptFile, NodeMemory, NodeSensor};
use super::zfs;
use crate::cgroup::numa::NumaNodes;
use crate::sys;

/// Reading `/proc/zoneinfo` takes at most 1/`DUTY` of the time.
const DUTY: u32 = 50;
const LONGEST_ESTIMATE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub struct HostMemory {
    /// The node's memory, excluding the hugepage pool. What ZFS can give back counts as available.
    pub node: NodeMemory,
    pub info: Meminfo,
    /// Whether `node` comes from a fresh reading of `/proc/zoneinfo`, and not from an estimate.
    pub is_exact: bool,
}

impl HostMemory {
    /// Memory in use that is neither a process's pages nor `explained`.
    pub fn unaccounted(&self, explained: Bytes) -> Bytes {
        let used = self.node.total + self.info.hugetlb - self.node.available;
        used - self.info.pinned_pages - explained
    }
}

/// Readings of `/proc/zoneinfo` and `meminfo` that were taken together.
#[derive(Clone, Copy)]
struct Exact {
    zones: NodeMemory,
    info: Meminfo,
}

impl Exact {
    fn estimate(&self, now: &Meminfo) -> NodeMemory {
        let Self { zones, info: then } = self;
        let occupied = |it: &Meminfo| it.taken() + it.cache + it.reclaimable_slab;
        let in_use = |it: &Meminfo| it.pinned_pages + it.cache - it.inactive_cache;
        NodeMemory {
            total: zones.total - now.hugetlb,
            available: zones.available + then.taken() - now.taken(),
            free: zones.free + occupied(then) - occupied(now),
            unused: zones.unused + now.free - then.free,
            pinned: now.pinned(),
            working_set: zones.working_set + in_use(now) - in_use(then),
            excess: Bytes::ZERO,
        }
    }
}

/// A NUMA node's `meminfo`, and its last exact reading.
struct NumaSensor {
    meminfo: KeptFile,
    exact: Option<(Exact, Moment)>,
}

pub struct HostSensor {
    zones: NodeSensor,
    meminfo: KeptFile,
    numa: BTreeMap<u32, NumaSensor>,
    /// The last exact reading, and the time at which it was taken.
    exact: Option<(Exact, Moment)>,
    interval: Duration,
    /// What ZFS could give back at the last reading. `None` while it is not loaded.
    zfs: Option<Bytes>,
}

impl HostSensor {
    pub fn open() -> Result<Self> {
        Ok(Self {
            zones: NodeSensor::open()?,
            meminfo: KeptFile::open("/proc/meminfo")?,
            numa: BTreeMap::new(),
            exact: None,
            interval: Duration::ZERO,
            zfs: None,
        })
    }

    pub fn read(&mut self, must_be_exact: bool) -> Option<HostMemory> {
        let began = sys::now();
        let estimate =
            self.exact.filter(|(_, at)| !must_be_exact && began.since(*at) < self.interval);
        let zones = match estimate {
            Some(_) => None,
            None => Some(self.zones.read(None)?),
        };
        let (took, info) = (sys::now().since(began), Meminfo::parse(self.meminfo.read()?)?);
        if let Some(zones) = zones {
            self.exact = Some((Exact { zones, info }, began));
            self.interval = (took * DUTY).min(LONGEST_ESTIMATE);
            // ZFS's cache shows in no counter that an estimate follows, so it is read only now.
            self.zfs = zfs::cache().map(|cache| cache.reclaimable());
        }
        let mut node = self.exact?.0.estimate(&info);
        node.available = node.available + self.zfs.unwrap_or_default();
        Some(HostMemory { node, info, is_exact: zones.is_some() })
    }

    /// Returns the memory and the page cache of these NUMA nodes. `host` must be a fresh reading.
    pub fn read_numa(
        &mut self,
        nodes: &NumaNodes,
        host: &HostMemory,
    ) -> Option<(NodeMemory, Bytes)> {
        let mut parts = nodes.0.iter().map(|node| self.read_numa_node(*node, host));
        let first = parts.next()?;
        let (mut sum, cache) = parts.fold(first, |sum, part| {
            let ((sum, cache), (part, more_cache)) = sum.zip(part)?;
            let (total, available) = (sum.total + part.total, sum.available + part.available);
            Some((
                NodeMemory { total, available, pinned: sum.pinned + part.pinned, ..sum },
                cache + more_cache,
            ))
        })?;
        let share = sum.total.0 as f64 / host.node.total.0.max(1) as f64;
        sum.available = sum.available + self.zfs.unwrap_or_default().times(share);
        Some((sum, cache))
    }

    fn read_numa_node(&mut self, node: u32, host: &HostMemory) -> Option<(NodeMemory, Bytes)> {
        if let Entry::Vacant(unopened) = self.numa.entry(node) {
            let meminfo = KeptFile::open(&format!("/sys/devices/system/node/node{node}/meminfo"));
            unopened.insert(NumaSensor { meminfo: meminfo.ok()?, exact: None });
        }
        let (sensor, zones_at) = (self.numa.get_mut(&node)?, self.exact?.1);
        let mut info = Meminfo::parse(sensor.meminfo.read()?)?;
        info.hugetlb = Bytes(info.huge_pages * host.info.huge_page_size.0);
        if sensor.exact.is_none_or(|(_, at)| at != zones_at) {
            sensor.exact = Some((Exact { zones: self.zones.of_numa_node(node)?, info }, zones_at));
        }
        Some((sensor.exact?.0.estimate(&info), info.cache))
    }
}

pub fn this_machine() -> Machine {
    let cpus = aya::util::online_cpus().map_or(1, |cpus| cpus.len());
    Machine { cpus: cpus as u64, page_size: Bytes(procfs::page_size()) }
}

/// Whether the kernel refuses mappings beyond its commit limit.
pub fn has_strict_overcommit() -> bool {
    std::fs::read_to_string("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.trim() == "2")
}
