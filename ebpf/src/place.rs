//! Finding the workload that a cgroup belongs to.

use aya_ebpf::Global;
use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::helpers::generated::bpf_skb_ancestor_cgroup_id;
use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use levee_common::{Fact, MAX_DEPTH, MAX_WORKLOADS, Mark, UNPLACED};

use crate::kernel::{Reader, cgroup_id, is_legacy};

#[map]
static MARKS: HashMap<u64, Mark> = HashMap::with_max_entries(MAX_WORKLOADS, 0);

/// On cgroup v1, the workload of each cgroup of the `blkio` hierarchy. The agent sets its size.
#[map]
static IO_TWINS: HashMap<u64, u64> = HashMap::with_max_entries(1, 0);

/// The lines of a task that has no mark above it. That is the node's line, or none if the node is a
/// scope, since such a task then lies outside it.
#[unsafe(no_mangle)]
static UNMARKED_LINES: Global<u32> = Global::new(0);

#[derive(Clone, Copy)]
pub struct Place {
    pub workload: u64,
    pub flags: u32,
    pub lines: u32,
}

impl Place {
    /// The place of work whose nearest mark is on the cgroup `id`, and that is in or below that
    /// cgroup's `child`, unless that is `UNPLACED`.
    #[inline(always)]
    fn below(Mark { flags, lines }: Mark, id: u64, child: u64) -> Self {
        if flags & Mark::WORKLOAD != 0 {
            Self { workload: id, flags, lines }
        } else if flags & Mark::PARENT != 0 && child != UNPLACED {
            Self { workload: child, flags, lines }
        } else {
            Self { workload: UNPLACED, flags: 0, lines }
        }
    }

    #[inline(always)]
    pub fn is(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }
}

/// Finds a cgroup's workload by walking up to the nearest mark. A cgroup that has none is treated
/// as online.
#[inline(always)]
pub fn place<R: Reader>(mut cgroup: u64) -> Place {
    let mut child = UNPLACED;
    for _ in 0..MAX_DEPTH {
        let id = cgroup_id::<R>(cgroup);
        // SAFETY: the value is copied at once, and stays valid while the program runs.
        if let Some(mark) = unsafe { MARKS.get(id) }.copied() {
            return Place::below(mark, id, child);
        }
        let parent = R::follow(cgroup, Fact::CgroupParentCss);
        if parent == 0 {
            return Place { workload: UNPLACED, flags: 0, lines: UNMARKED_LINES.load() };
        }
        child = id;
        cgroup = R::follow(parent, Fact::CssCgroup);
    }
    Place { workload: UNPLACED, flags: Mark::TOO_DEEP, lines: UNMARKED_LINES.load() }
}

/// Finds the workload of a packet's socket. The helper gives zero for a level below the socket's
/// own cgroup.
#[inline(always)]
pub fn socket_owner(packet: *mut __sk_buff) -> Place {
    let mut child = UNPLACED;
    for level in (0..MAX_DEPTH as i32).rev() {
        // SAFETY: `packet` is the program's context.
        let id = unsafe { bpf_skb_ancestor_cgroup_id(packet, level) };
        if id == 0 {
            continue;
        }
        // SAFETY: the value is copied at once, and stays valid while the program runs.
        if let Some(mark) = unsafe { MARKS.get(id) }.copied() {
            return Place::below(mark, id, child);
        }
        child = id;
    }
    Place { workload: UNPLACED, flags: 0, lines: 0 }
}

/// The workload of a cgroup that owns IO.
#[inline(always)]
pub fn io_owner<R: Reader>(mut cgroup: u64) -> u64 {
    if !is_legacy() {
        return place::<R>(cgroup).workload;
    }
    for _ in 0..MAX_DEPTH {
        // SAFETY: the value is copied at once, and stays valid while the program runs.
        if let Some(workload) = unsafe { IO_TWINS.get(cgroup_id::<R>(cgroup)) } {
            return *workload;
        }
        let parent = R::follow(cgroup, Fact::CgroupParentCss);
        if parent == 0 {
            break;
        }
        cgroup = R::follow(parent, Fact::CssCgroup);
    }
    UNPLACED
}
