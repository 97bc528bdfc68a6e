//! Corrections to the kernel's `MemAvailable`, so that it means what a service can really get.
//!
//! The kernel counts all page cache, although it never reclaims what `memory.min` protects. It
//! leaves out ZFS's cache, which does shrink. And with strict overcommit it refuses a mapping long
//! before memory is short.

use crate::units::Bytes;

/// A cgroup that has a `memory.min`.
#[derive(Clone, Debug, Default)]
pub struct Protection {
    pub min: Bytes,
    /// All the memory that the cgroup is charged for.
    pub charged: Bytes,
    /// The part of `charged` that is page cache.
    pub cache: Bytes,
    /// The cgroup's children that have a `memory.min` of their own.
    pub children: Vec<Protection>,
    /// Whether the cgroup's protection covers all that is below it. That is so if it has no
    /// children, or under the mount option `memory_recursiveprot`.
    pub covers_subtree: bool,
}

impl Protection {
    /// The page cache that the kernel will not reclaim, if this cgroup is at the top of a pool.
    pub fn protected_cache(&self) -> Bytes {
        self.protected_within(self.claim())
    }

    fn claim(&self) -> Bytes {
        self.min.min(self.charged)
    }

    /// Returns the page cache that `granted` bytes of protection cover. Protection covers all of a
    /// cgroup's memory, so its cache gets what the rest leaves. Children that claim more than their
    /// parent has are scaled down in proportion, as the kernel does.
    fn protected_within(&self, granted: Bytes) -> Bytes {
        let claimed: Bytes = self.children.iter().map(Self::claim).sum();
        let scale = (granted.0 as f64 / claimed.0.max(1) as f64).min(1.0);
        let of_child = |child: &Self| child.protected_within(child.claim().times(scale));
        let by_children: Bytes = self.children.iter().map(of_child).sum();
        match self.covers_subtree {
            true => by_children.max(granted - (self.charged - self.cache)),
            false => by_children,
        }
    }
}

/// ZFS's cache, the ARC.
#[derive(Clone, Copy, Debug, Default)]
pub struct ZfsCache {
    pub size: Bytes,
    /// The size below which the cache never shrinks.
    pub min_size: Bytes,
    /// The blocks that are clean and not in use.
    pub evictable: Bytes,
}

impl ZfsCache {
    pub fn reclaimable(self) -> Bytes {
        self.evictable.min(self.size - self.min_size)
    }
}

/// The kernel's commit accounting under `vm.overcommit_memory=2`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Commit {
    pub limit: Bytes,
    pub committed: Bytes,
}

impl Commit {
    pub fn room(self) -> Bytes {
        self.limit - self.committed
    }
}

/// The reserve of some NUMA nodes: the host's reserve, in proportion to their size.
pub fn numa_reserve(host_reserve: Bytes, host_size: Bytes, size: Bytes) -> Bytes {
    host_reserve.times(size.0 as f64 / host_size.0.max(1) as f64)
}
