//! The node's available memory.
//!
//! This is the kernel's `MemAvailable`, worked out from `/proc/zoneinfo` with three corrections:
//!
//! - Pages on the per-CPU free lists count. They can hold hundreds of megabytes, among them all
//!   that a victim has just returned.
//! - The whole low watermark is taken off the page cache. The kernel takes at most half of the
//!   cache, so a reader of cold files seems to use memory up.
//! - The watermarks' temporary boost against fragmentation is left out.

use std::fs::File;
use std::io::{Read, Seek};

use anyhow::{Context, Result};
use levee_policies::units::Bytes;
use nix::sys::sysinfo::sysinfo;

use crate::cgroup::{lines, number};
use crate::model::scope::Scope;

const ZONEINFO: &str = "/proc/zoneinfo";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NodeMemory {
    pub total: Bytes,
    pub available: Bytes,
    /// The part of `available` that can be taken before the kernel begins to reclaim.
    pub free: Bytes,
    /// The part of `available` that cannot be used up without [`free_on_no_list`] falling.
    pub unused: Bytes,
    /// The memory that the probe follows: anonymous and unevictable pages, and unreclaimable slab.
    pub pinned: Bytes,
    /// Anonymous pages and page cache, other than inactive files.
    pub working_set: Bytes,
    /// How far use exceeds `total`, as it can when a scope's allowance falls.
    pub excess: Bytes,
}

/// Keeps a file open and its buffer grown, so that a reading needs no new memory.
pub struct KeptFile {
    file: File,
    text: String,
}

impl KeptFile {
    pub fn open(path: &str) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("opening {path}"))?;
        Ok(Self { file, text: String::new() })
    }

    pub fn read(&mut self) -> Option<&str> {
        self.text.clear();
        self.file.rewind().ok()?;
        (&self.file).take(u64::MAX).read_to_string(&mut self.text).ok()?;
        Some(&self.text)
    }
}

pub struct NodeSensor(KeptFile);

impl NodeSensor {
    pub fn open() -> Result<Self> {
        KeptFile::open(ZONEINFO).map(Self)
    }

    pub fn read(&mut self, scope: Option<&Scope>) -> Option<NodeMemory> {
        let zones = parse(self.0.read()?, procfs::page_size())?;
        // Memory that the kernel sets up only when it is needed is free, but in no zone yet.
        let spare = Bytes(sysinfo().ok()?.ram_total()) - zones.total;
        let [total, available, free] =
            [zones.total, zones.available, zones.free].map(|it| it + spare);
        let host = NodeMemory { total, available, free, ..zones };
        scope.map_or(Some(host), |scope| scope.memory(host))
    }

    /// The length of the file at the last reading.
    pub(crate) fn length(&self) -> usize {
        self.0.text.len()
    }

    /// One NUMA node's part of the last reading.
    pub fn of_numa_node(&self, node: u32) -> Option<NodeMemory> {
        let sections = self.0.text.split("Node ");
        let own: Vec<_> = sections.filter(|it| it.starts_with(&format!("{node},"))).collect();
        parse(&own.concat(), procfs::page_size())
    }
}

#[derive(Default)]
struct Zone {
    free: u64,
    boost: u64,
    low: u64,
    high: u64,
    managed: u64,
}

pub fn parse(zoneinfo: &str, page_size: u64) -> Option<NodeMemory> {
    let [mut total, mut free, mut kept, mut low, mut cache, mut slab, mut pinned] = [0_u64; 7];
    let (mut zone, mut in_use, mut inactive, mut listed) = (Zone::default(), 0, 0, 0);
    for line in lines(zoneinfo) {
        let mut words = line.trim_ascii_start().split(|byte| *byte == b' ');
        let key = words.next().unwrap_or_default();
        let mut last = || number(words.next_back()?);
        match key {
            b"nr_active_file" => cache += last()?,
            b"nr_inactive_file" => inactive += last()?,
            b"nr_anon_pages" | b"nr_file_pages" => in_use += last()?,
            b"nr_slab_reclaimable" | b"nr_kernel_misc_reclaimable" => slab += last()?,
            b"nr_active_anon"
            | b"nr_inactive_anon"
            | b"nr_unevictable"
            | b"nr_slab_unreclaimable" => {
                pinned += last()?;
            }
            b"count:" => listed += last()?,
            b"pages" => zone = Zone { free: last()?, ..Zone::default() },
            b"boost" => zone.boost = last()?,
            b"low" => zone.low = last()?,
            b"high" => zone.high = last()?,
            b"managed" => zone.managed = last()?,
            // `protection:` is the last of the lines that every zone has.
            b"protection:" if zone.managed > 0 => {
                let protection = line.split(|byte| !byte.is_ascii_digit()).filter_map(number);
                total += zone.managed;
                free += zone.free;
                low += zone.low.saturating_sub(zone.boost);
                kept +=
                    (protection.max()? + zone.high.saturating_sub(zone.boost)).min(zone.managed);
            }
            _ => {}
        }
    }
    let available =
        (free + listed + cache + inactive + slab).saturating_sub(kept + low + (slab / 2).min(low));
    let bytes = |pages: u64| Bytes(pages * page_size);
    (total > 0).then(|| NodeMemory {
        total: bytes(total),
        available: bytes(available),
        free: bytes((free + listed).saturating_sub(kept)),
        unused: bytes(free.saturating_sub(kept + low)),
        pinned: bytes(pinned),
        working_set: bytes(u64::saturating_sub(in_use, inactive)),
        excess: Bytes::ZERO,
    })
}

/// Returns free memory without the per-CPU free lists and this module's corrections. It costs far
/// less than reading `/proc/zoneinfo`.
pub fn free_on_no_list() -> Option<Bytes> {
    sysinfo().ok().map(|it| Bytes(it.ram_unused()))
}
