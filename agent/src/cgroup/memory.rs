//! A cgroup's memory.

use levee_policies::snapshot::{Cache, Usage};
use levee_policies::units::Bytes;
use procfs::process::{Process, StatM};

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
            Ok(stat) => self.usage_from(stat, charged?),
            Err(error) if is_gone(error) => self.usage_of_processes(),
            Err(_) => None,
        }
    }

    /// By the memory controller alone, which alone sees memory that dying processes still hold.
    pub fn charged_usage(&self) -> Option<Usage> {
        self.usage_from(&self.read("memory.stat").ok()?, self.charged()?)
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

    /// How often its own limit, and not one below it, has made the kernel reclaim.
    pub fn own_limit_hits(&self) -> u64 {
        let file = if self.is_legacy() { "memory.events" } else { "memory.events.local" };
        let events = self.read(file).unwrap_or_default();
        ["max", "high"].into_iter().filter_map(|key| keyed(&events, key)).sum()
    }

    /// The kernel's own unreclaimable memory that is charged to it or below it.
    pub fn kernel_memory(&self) -> Option<Bytes> {
        if self.is_legacy() {
            return self.size("memory.kmem.usage_in_bytes");
        }
        let stat = self.read("memory.stat").ok()?;
        let item = |key: &str| Bytes(keyed(&stat, key).unwrap_or(0));
        // Linux 5.18 added the total, which alone includes the buffers of pipes.
        let parts = ["kernel_stack", "pagetables", "percpu", "slab_unreclaimable"].map(item);
        Some(
            (item("kernel") - item("slab_reclaimable")).max(parts.into_iter().sum()) + item("sock"),
        )
    }

    /// The share of its unreclaimable pages that lie on these NUMA nodes.
    pub fn share_on(&self, nodes: &[u32]) -> Option<f64> {
        let stat = self.read("memory.numa_stat").ok()?;
        let kinds = match self.is_legacy() {
            true => ["hierarchical_anon", "hierarchical_unevictable"].as_slice(),
            false => &["active_anon", "inactive_anon", "unevictable"],
        };
        let (mut there, mut all) = (0, 0);
        for line in stat
            .lines()
            .filter(|it| it.split([' ', '=']).next().is_some_and(|it| kinds.contains(&it)))
        {
            for (node, amount) in line.split(" N").skip(1).filter_map(|it| it.split_once('=')) {
                let amount: u64 = amount.parse().ok()?;
                all += amount;
                there += if nodes.contains(&node.parse().ok()?) { amount } else { 0 };
            }
        }
        Some(there as f64 / all.max(1) as f64)
    }

    /// The private writable mappings of its processes, which is what strict overcommit counts.
    pub fn committed(&self) -> Option<Bytes> {
        self.pages_of_processes(|pages| pages.data)
    }

    fn usage_of_processes(&self) -> Option<Usage> {
        let private_bytes = self.pages_of_processes(|it| it.resident.saturating_sub(it.shared))?;
        Some(Usage { private_bytes, ..Usage::default() })
    }

    fn pages_of_processes(&self, count: impl Fn(StatM) -> u64) -> Option<Bytes> {
        let pids = self.pids().ok()?.into_iter().take(MAX_PROCESSES_WEIGHED);
        let pages: u64 =
            pids.filter_map(|pid| Process::new(pid).ok()?.statm().ok()).map(count).sum();
        Some(Bytes(pages * procfs::page_size()))
    }

    fn size(&self, file: &str) -> Option<Bytes> {
        self.read(file).ok()?.trim_end().parse().ok().map(Bytes)
    }

    /// Starts from `memory.current`, which falls when pages are freed. `anon` falls earlier, when
    /// they are unmapped, and leaves out kernel memory.
    fn usage_from(&self, stat: &str, charged: Bytes) -> Option<Usage> {
        let item = |key| keyed(stat, key).map(Bytes);
        let or_zero = |key| item(key).unwrap_or_default();
        let (cache, shmem) = (item("active_file")? + item("inactive_file")?, item("shmem")?);
        let (files, mapped) = (item("file").unwrap_or(or_zero("cache")), item("file_mapped")?);
        // Pages of a file that can be neither reclaimed nor unlocked by unmapping are on a ramfs.
        let ramfs = (files - cache - shmem - mapped).min(or_zero("unevictable"));
        // They go back to the hugepage pool, and not to the node. Linux 6.13 began to list them.
        let unlisted = || charged - files - or_zero("anon") - or_zero("kernel") - or_zero("sock");
        let hugetlb = match self.tree.options.charges_hugetlb {
            true => item("hugetlb").unwrap_or_else(unlisted),
            false => Bytes::ZERO,
        };
        Some(Usage {
            private_bytes: charged - cache - item("slab_reclaimable")? - shmem - ramfs - hugetlb,
            shared_bytes: shmem + ramfs,
            shared_mapped_bytes: shmem.min(mapped),
        })
    }
}

fn cache_from(stat: &str) -> Option<Cache> {
    let pages = |key| Some(Bytes(keyed(stat, key)? * procfs::page_size()));
    Some(Cache {
        cached_bytes: Bytes(keyed(stat, "active_file")? + keyed(stat, "inactive_file")?),
        reclaimed_bytes: pages("pgsteal")?,
        refaulted_bytes: pages("workingset_refault_file")?,
    })
}
