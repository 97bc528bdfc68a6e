//! A cgroup's memory.

use levee_policies::snapshot::{Cache, Usage};
use levee_policies::units::Bytes;
use procfs::process::Process;

use super::{Cgroup, is_gone, keyed};

/// Bounds the time spent on a workload that has no memory controller.
const MAX_PROCESSES_WEIGHED: usize = 256;

impl Cgroup {
    /// By the memory controller or, where the cgroup has none, by its processes.
    pub fn usage(&self) -> Option<Usage> {
        self.usage_by(&self.read("memory.stat"), self.charged())
    }

    /// That, and its page cache. `charged` has just been read.
    pub fn memory(&self, charged: Option<Bytes>) -> (Option<Usage>, Option<Cache>) {
        let stat = self.read("memory.stat");
        (self.usage_by(&stat, charged), stat.ok().and_then(|stat| cache_from(&stat)))
    }

    fn usage_by(&self, stat: &std::io::Result<String>, charged: Option<Bytes>) -> Option<Usage> {
        match stat {
            Ok(stat) => usage_from(stat, charged?),
            Err(error) if is_gone(error) => self.usage_of_processes(),
            Err(_) => None,
        }
    }

    /// By the memory controller alone, which alone sees memory that dying processes still hold.
    pub fn charged_usage(&self) -> Option<Usage> {
        usage_from(&self.read("memory.stat").ok()?, self.charged()?)
    }

    pub fn charged(&self) -> Option<Bytes> {
        self.size("memory.current")
    }

    /// All that it is charged for, other than inactive files.
    pub fn working_set(&self) -> Option<Bytes> {
        Some(self.charged()? - Bytes(self.counter("memory.stat", "inactive_file")?))
    }

    pub fn active_files(&self) -> Option<Bytes> {
        self.counter("memory.stat", "active_file").map(Bytes)
    }

    /// The lower of `memory.max` and `memory.high`, if either is set.
    pub fn limit(&self) -> Option<Bytes> {
        ["memory.max", "memory.high"].into_iter().filter_map(|file| self.size(file)).min()
    }

    pub fn swap(&self) -> Option<Bytes> {
        self.size("memory.swap.current")
    }

    /// How often the cgroup, or one below it, has run into its own limit.
    pub fn limit_hits(&self) -> Option<u64> {
        let events = self.read("memory.events").ok()?;
        Some(keyed(&events, "max")? + keyed(&events, "high")?)
    }

    fn usage_of_processes(&self) -> Option<Usage> {
        let anonymous_pages = |pid: i32| {
            let pages = Process::new(pid).ok()?.statm().ok()?;
            Some(pages.resident.saturating_sub(pages.shared))
        };
        let pids = self.pids().ok()?.into_iter().take(MAX_PROCESSES_WEIGHED);
        let pages: u64 = pids.filter_map(anonymous_pages).sum();
        Some(Usage { private_bytes: Bytes(pages * procfs::page_size()), ..Usage::default() })
    }

    fn size(&self, file: &str) -> Option<Bytes> {
        self.read(file).ok()?.trim_end().parse().ok().map(Bytes)
    }
}

/// Starts from `memory.current`, which falls when pages are freed. `anon` falls earlier, when
/// they are unmapped, and leaves out kernel memory.
fn usage_from(stat: &str, charged: Bytes) -> Option<Usage> {
    let item = |key| keyed(stat, key).map(Bytes);
    let reclaimable = item("active_file")? + item("inactive_file")? + item("slab_reclaimable")?;
    let shared = item("shmem")?;
    Some(Usage {
        private_bytes: charged - reclaimable - shared,
        shared_bytes: shared,
        shared_mapped_bytes: shared.min(item("file_mapped")?),
    })
}

fn cache_from(stat: &str) -> Option<Cache> {
    let pages = |key| Some(Bytes(keyed(stat, key)? * procfs::page_size()));
    Some(Cache {
        cached_bytes: Bytes(keyed(stat, "active_file")? + keyed(stat, "inactive_file")?),
        reclaimed_bytes: pages("pgsteal")?,
        refaulted_bytes: pages("workingset_refault_file")?,
    })
}
