//! Exact readings of the host's memory, from `/proc/zoneinfo`.
//!
//! Only that file shows the per-CPU free lists. But it grows with the number of CPUs times the number
//! of zones, and the kernel writes it with the page allocator's locks held. On a large host it is
//! therefore read by a thread of its own, for which the reflex does not wait.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use crossbeam_queue::ArrayQueue;
use levee_policies::units::{Bytes, Moment};

use super::meminfo::Meminfo;
use super::node::{KeptFile, NodeMemory, NodeSensor};
use super::zfs;
use crate::cgroup::numa::NumaNodes;
use crate::sys;

/// A longer file is slow to read. It takes about 32 CPUs on one NUMA node, or 16 on two.
const LONGEST_QUICK_FILE: usize = 16 << 10;

/// Readings of `/proc/zoneinfo` and `meminfo` that were taken together.
#[derive(Clone, Copy)]
pub struct Exact {
    zones: NodeMemory,
    info: Meminfo,
}

impl Exact {
    /// Brings the figures up to date with the changes that a later `meminfo` shows.
    pub fn estimate(&self, now: &Meminfo) -> NodeMemory {
        let Self { zones, info: then } = self;
        let in_use = |it: &Meminfo| it.pinned_pages + it.cache - it.inactive_cache;
        NodeMemory {
            total: zones.total - now.hugetlb,
            available: zones.available + then.taken() - now.taken(),
            free: zones.free + then.occupied() - now.occupied(),
            unused: zones.unused + now.free - then.free,
            pinned: now.pinned(),
            working_set: zones.working_set + in_use(now) - in_use(then),
            excess: Bytes::ZERO,
        }
    }
}

pub struct ZoneReading {
    pub at: Moment,
    pub took: Duration,
    pub host: Exact,
    /// Each NUMA node's part, if there are several.
    pub numa: BTreeMap<u32, Exact>,
    /// What ZFS could give back. Its cache shows in no counter that an estimate follows.
    pub zfs: Bytes,
}

impl ZoneReading {
    pub fn info(&self) -> Meminfo {
        self.host.info
    }
}

/// The `meminfo` files of the host and of its NUMA nodes.
pub struct MeminfoFiles {
    host: KeptFile,
    numa: BTreeMap<u32, KeptFile>,
}

impl MeminfoFiles {
    pub fn open() -> Result<Self> {
        let open = |node: u32| {
            Some((
                node,
                KeptFile::open(&format!("/sys/devices/system/node/node{node}/meminfo")).ok()?,
            ))
        };
        let nodes = NumaNodes::of_this_host().into_iter().flat_map(|nodes| nodes.0);
        Ok(Self { host: KeptFile::open("/proc/meminfo")?, numa: nodes.filter_map(open).collect() })
    }

    pub fn of_host(&mut self) -> Option<Meminfo> {
        Meminfo::parse(self.host.read()?)
    }

    pub fn of_numa_node(&mut self, node: u32, host: &Meminfo) -> Option<Meminfo> {
        let info = Meminfo::parse(self.numa.get_mut(&node)?.read()?)?;
        Some(Meminfo { hugetlb: Bytes(info.huge_pages * host.huge_page_size.0), ..info })
    }
}

pub struct ZoneReader {
    zones: NodeSensor,
    meminfo: MeminfoFiles,
}

impl ZoneReader {
    pub fn open() -> Result<Self> {
        Ok(Self { zones: NodeSensor::open()?, meminfo: MeminfoFiles::open()? })
    }

    /// Whether the last reading found a file that is too long to be read in a pass of the reflex.
    pub fn is_slow(&self) -> bool {
        self.zones.length() > LONGEST_QUICK_FILE
    }

    /// Takes a reading, with each NUMA node's part if `with_numa`.
    pub fn read(&mut self, with_numa: bool) -> Option<ZoneReading> {
        let at = sys::now();
        let (zones, info) = (self.zones.read(None)?, self.meminfo.of_host()?);
        let nodes = Vec::from_iter(self.meminfo.numa.keys().copied().filter(|_| with_numa));
        let part = |node| {
            let info = self.meminfo.of_numa_node(node, &info)?;
            Some((node, Exact { zones: self.zones.of_numa_node(node)?, info }))
        };
        let numa = nodes.into_iter().filter_map(part).collect();
        let zfs = zfs::cache().map_or(Bytes::ZERO, |cache| cache.reclaimable());
        Some(ZoneReading { at, took: sys::now().since(at), host: Exact { zones, info }, numa, zfs })
    }

    /// Takes a reading, and returns by how much the host's memory use changed meanwhile.
    fn read_with_drift(&mut self, with_numa: bool) -> Option<(ZoneReading, Bytes)> {
        let before = self.meminfo.of_host()?.taken();
        let reading = self.read(with_numa)?;
        let drift = Bytes(reading.info().taken().0.abs_diff(before.0));
        Some((reading, drift))
    }
}

/// A [`ZoneReader`] on a thread of its own.
pub struct BackgroundReader {
    requests: SyncSender<bool>,
    newest: Arc<ArrayQueue<(ZoneReading, Bytes)>>,
}

impl BackgroundReader {
    pub fn start() -> Result<Self> {
        let (mut reader, (requests, wanted)) = (ZoneReader::open()?, mpsc::sync_channel(1));
        let newest = Arc::new(ArrayQueue::new(1));
        let results = newest.clone();
        thread::Builder::new().name("zones".into()).spawn(move || {
            // The reflex warns if the agent may not raise its priority.
            let _ = sys::raise_nice_value();
            for reading in wanted.iter().filter_map(|with_numa| reader.read_with_drift(with_numa)) {
                results.force_push(reading);
            }
        })?;
        Ok(Self { requests, newest })
    }

    /// Asks for a reading, unless one is wanted already.
    pub fn request(&self, with_numa: bool) {
        let _ = self.requests.try_send(with_numa);
    }

    /// Returns the newest reading, and by how much memory use changed while it was taken.
    pub fn take(&self) -> Option<(ZoneReading, Bytes)> {
        self.newest.pop()
    }
}
