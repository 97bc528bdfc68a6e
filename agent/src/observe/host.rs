//! The host's memory as the reflex measures it at each pass.
//!
//! `/proc/zoneinfo` is [costly](super::zones), so it is read for a small share of the time. In between,
//! its figures follow the changes in `/proc/meminfo`.

use std::time::Duration;

use anyhow::Result;
use levee_policies::memory::margins::Machine;
use levee_policies::units::{Bytes, Moment};

use super::meminfo::Meminfo;
use super::node::NodeMemory;
use super::zones::{BackgroundReader, MeminfoFiles, ZoneReader, ZoneReading};
use crate::cgroup::numa::NumaNodes;
use crate::sys;

/// Reading `/proc/zoneinfo` takes at most 1/`DUTY` of the time.
const DUTY: u32 = 50;
/// The same for a background reader, while an eviction may be near.
const URGENT_DUTY: u32 = 5;
const LONGEST_ESTIMATE: Duration = Duration::from_secs(1);
/// Far from every line, an estimate lasts this long while free memory moves as it expects.
const CALM_ESTIMATE: Duration = Duration::from_secs(2);
const LARGEST_SURPRISE: Bytes = Bytes::mib(32);
/// A background reader that has given no reading for this long is not waited for.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// A slow reading is off by up to what was allocated meanwhile. With more than this, an earlier
/// reading is preferred for as long as it is younger than `LONGEST_ESTIMATE`.
const LARGEST_DRIFT: Bytes = Bytes::mib(2);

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

impl ZoneReading {
    fn host_memory(&self, info: Meminfo, is_exact: bool) -> HostMemory {
        let node = self.host.estimate(&info);
        HostMemory {
            node: NodeMemory { available: node.available + self.zfs, ..node },
            info,
            is_exact,
        }
    }
}

pub struct HostSensor {
    zones: ZoneReader,
    background: Option<BackgroundReader>,
    meminfo: MeminfoFiles,
    exact: Option<ZoneReading>,
    /// When the background reader was last asked for a reading.
    asked_at: Moment,
    /// When a victim last went. An earlier reading may not show all that it gave back.
    victim_went_at: Moment,
    /// Whether any NUMA node's memory has been asked for.
    wants_numa: bool,
}

impl HostSensor {
    pub fn open() -> Result<Self> {
        Ok(Self {
            zones: ZoneReader::open()?,
            background: None,
            meminfo: MeminfoFiles::open()?,
            exact: None,
            asked_at: Moment::default(),
            victim_went_at: Moment::default(),
            wants_numa: false,
        })
    }

    /// On a large host, leaves exact readings to another thread. Asking for one then only hurries it.
    pub(crate) fn in_background_if_slow(mut self) -> Result<Self> {
        self.exact = self.zones.read(false);
        self.background = self.zones.is_slow().then(BackgroundReader::start).transpose()?;
        Ok(self)
    }

    /// Makes the next exact reading a new one, even on a large host.
    pub(crate) fn note_departure(&mut self, now: Moment) {
        self.victim_went_at = now;
    }

    pub fn read(&mut self, must_be_exact: bool) -> Option<HostMemory> {
        let is_exact = self.must_read_zones(must_be_exact, sys::now());
        if is_exact {
            self.exact = Some(self.zones.read(self.wants_numa)?);
        }
        let exact = self.exact.as_ref()?;
        let info = if is_exact { exact.info() } else { self.meminfo.of_host()? };
        Some(exact.host_memory(info, is_exact))
    }

    /// Returns an estimate for a host that is far from every line, or else a reading like [`Self::read`].
    pub(crate) fn read_calmly(&mut self) -> Option<HostMemory> {
        if let Some(exact) =
            self.exact.as_ref().filter(|it| sys::now().since(it.at) < CALM_ESTIMATE)
        {
            let (then, info) = (exact.info(), self.meminfo.of_host()?);
            // Memory that a driver takes shows only as a fall in free memory.
            let listed = |it: &Meminfo| it.free + it.occupied();
            if listed(&then) - listed(&info) < LARGEST_SURPRISE {
                return Some(exact.host_memory(info, false));
            }
        }
        self.read(false)
    }

    /// Exchanges news with the background reader, and returns whether this thread must take a reading.
    fn must_read_zones(&mut self, is_urgent: bool, now: Moment) -> bool {
        let Some(exact) = &mut self.exact else { return true };
        let interval = |took: Duration, duty| (took * duty).min(LONGEST_ESTIMATE);
        let Some(background) = &self.background else {
            return is_urgent || now.since(exact.at) >= interval(exact.took, DUTY);
        };
        if let Some((reading, drift)) = background.take()
            && reading.at > exact.at
            && (drift <= LARGEST_DRIFT || now.since(exact.at) >= LONGEST_ESTIMATE)
        {
            *exact = reading;
        }
        let duty = if is_urgent { URGENT_DUTY } else { DUTY };
        if now.since(self.asked_at) >= interval(exact.took, duty) {
            self.asked_at = now;
            background.request(self.wants_numa);
        }
        now.since(exact.at) >= LONGEST_WAIT || (is_urgent && exact.at < self.victim_went_at)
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
        sum.available = sum.available + self.exact.as_ref()?.zfs.times(share);
        Some((sum, cache))
    }

    fn read_numa_node(&mut self, node: u32, host: &HostMemory) -> Option<(NodeMemory, Bytes)> {
        if !std::mem::replace(&mut self.wants_numa, true) {
            self.exact = Some(self.zones.read(true)?);
        }
        let info = self.meminfo.of_numa_node(node, &host.info)?;
        Some((self.exact.as_ref()?.numa.get(&node)?.estimate(&info), info.cache))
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
