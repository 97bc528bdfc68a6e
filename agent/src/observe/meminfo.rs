//! `/proc/meminfo`, or one NUMA node's. Unlike `/proc/zoneinfo` it is short and takes no lock.

use levee_policies::memory::available::Commit;
use levee_policies::units::Bytes;

use crate::cgroup::{lines, number};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Meminfo {
    /// Free memory, excluding the per-CPU free lists.
    pub free: Bytes,
    /// Anonymous, shared and unevictable pages.
    pub pinned_pages: Bytes,
    pub unreclaimable_slab: Bytes,
    /// Page tables and kernel stacks.
    pub task_memory: Bytes,
    pub cache: Bytes,
    pub inactive_cache: Bytes,
    pub reclaimable_slab: Bytes,
    /// The memory on a tmpfs or a ramfs, or in System V segments.
    pub shared: Bytes,
    /// The hugepage pool, whether or not its pages are in use. A NUMA node gives only `huge_pages`.
    pub hugetlb: Bytes,
    pub huge_pages: u64,
    pub huge_page_size: Bytes,
    pub commit: Commit,
}

impl Meminfo {
    /// The memory that is not free, as far as this file accounts for it.
    pub(crate) fn occupied(&self) -> Bytes {
        self.taken() + self.cache + self.reclaimable_slab
    }

    /// Parses a `meminfo` file. Returns `None` unless it has a figure for free memory.
    pub fn parse(text: &str) -> Option<Self> {
        let (mut info, mut free) = (Self::default(), None);
        let (mut unevictable, mut locked) = (Bytes::ZERO, Bytes::ZERO);
        for line in lines(text) {
            let mut words = line.split(|byte| *byte == b' ').filter(|word| !word.is_empty());
            // A NUMA node's lines begin with its number.
            let key = words.find(|word| word.ends_with(b":")).unwrap_or_default();
            let mut count = || number(words.next()?);
            let total = match key {
                b"MemFree:" => free.insert(Bytes::ZERO),
                b"Active(anon):" | b"Inactive(anon):" => &mut info.pinned_pages,
                b"Unevictable:" => &mut unevictable,
                b"Mlocked:" => &mut locked,
                b"SUnreclaim:" => &mut info.unreclaimable_slab,
                b"PageTables:" | b"KernelStack:" => &mut info.task_memory,
                b"Active(file):" => &mut info.cache,
                b"Inactive(file):" => &mut info.inactive_cache,
                b"KReclaimable:" => &mut info.reclaimable_slab,
                b"Shmem:" => &mut info.shared,
                b"Hugetlb:" => &mut info.hugetlb,
                b"Hugepagesize:" => &mut info.huge_page_size,
                b"CommitLimit:" => &mut info.commit.limit,
                b"Committed_AS:" => &mut info.commit.committed,
                b"HugePages_Total:" => {
                    info.huge_pages = count()?;
                    continue;
                }
                _ => continue,
            };
            *total = *total + Bytes(count()?.saturating_mul(1024));
        }
        Some(Self {
            free: free?,
            pinned_pages: info.pinned_pages + unevictable,
            cache: info.cache + info.inactive_cache,
            shared: info.shared + (unevictable - locked),
            ..info
        })
    }

    /// Returns the memory that the probe follows: anonymous, shared and unevictable pages, and
    /// unreclaimable slab.
    pub fn pinned(&self) -> Bytes {
        self.pinned_pages + self.unreclaimable_slab
    }

    /// Returns all the unavailable memory that the file lists: pinned memory, task memory and the
    /// hugepage pool.
    pub fn taken(&self) -> Bytes {
        self.pinned() + self.task_memory + self.hugetlb
    }
}
