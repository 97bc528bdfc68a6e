//! A cgroup's memory.

use levee_policies::snapshot::{Cache, Usage};
use levee_policies::units::Bytes;
use procfs::process::{Process, StatM};

use super::{Cgroup, is_gone, keyed};

/// Bounds the time spent on a workload that has no memory controller.
const MAX_PROCESSES_WEIGHED: usize = 256;

impl Cgroup {
    /// Returns the cgroup's unreclaimable memory, according to the memory controller or, if the
    /// cgroup has none, to its processes.
    pub fn usage(&self) -> Option<Usage> {
        self.usage_by(&self.read("memory.stat"), self.charged())
    }

    /// Returns the cgroup's unreclaimable memory and its page cache. `charged` is a fresh reading
    /// of `memory.current`.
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

    /// Returns the cgroup's unreclaimable memory according to the memory controller, with no
    /// fallback. Only the controller sees memory that dying processes still hold.
    pub fn charged_usage(&self) -> Option<Usage> {
        self.usage_from(&self.read("memory.stat").ok()?, self.charged()?)
    }

    pub fn charged(&self) -> Option<Bytes> {
        self.size("memory.current")
    }

    /// Returns all the memory charged to the cgroup, except inactive page cache.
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

    /// Returns how often the cgroup's own limit, and not a descendant's, has made the kernel reclaim.
    pub fn own_limit_hits(&self) -> u64 {
        let file = if self.is_legacy() { "memory.events" } else { "memory.events.local" };
        let events = self.read(file).unwrap_or_default();
        ["max", "high"].into_iter().filter_map(|key| keyed(&events, key)).sum()
    }

    /// Returns the unreclaimable kernel memory that is charged to the cgroup or its descendants.
    pub fn kernel_memory(&self) -> Option<Bytes> {
        if self.is_legacy() {
            return self.size("memory.kmem.usage_in_bytes");
        }
        let stat = self.read("memory.stat").ok()?;
        let item = |key: &str| Bytes(keyed(&stat, key).unwrap_or(0));
        // Linux 5.18 added the `kernel` total, which is the only figure that includes pipe buffers.
        let parts = ["kernel_stack", "pagetables", "percpu", "slab_unreclaimable"].map(item);
        Some(
            (item("kernel") - item("slab_reclaimable")).max(parts.into_iter().sum()) + item("sock"),
        )
    }

    /// Returns the share of the cgroup's unreclaimable pages that lie on these NUMA nodes.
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

    /// Returns the size of the private writable mappings of the cgroup's processes, which is what
    /// strict overcommit counts.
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

    /// Works out unreclaimable memory from `memory.current`, which falls when pages are freed. `anon` is
    /// not used because it falls earlier, when they are unmapped, and leaves out kernel memory.
    fn usage_from(&self, stat: &str, charged: Bytes) -> Option<Usage> {
        let item = |key| keyed(stat, key).map(Bytes);
        let or_zero = |key| item(key).unwrap_or_default();
        let (cache, shmem) = (item("active_file")? + item("inactive_file")?, item("shmem")?);
        let (files, mapped) = (item("file").unwrap_or(or_zero("cache")), item("file_mapped")?);
        // Pages of a file that can be neither reclaimed nor unlocked by unmapping are on a ramfs.
        let ramfs = (files - cache - shmem - mapped).min(or_zero("unevictable"));
        // Huge pages go back to the hugepage pool, and not to the node. `memory.stat` lists them
        // only since Linux 6.13.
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
