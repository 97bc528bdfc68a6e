//! The keys and values of the maps. None has padding, and every bit pattern is valid.

use core::sync::atomic::AtomicU64;

/// Cgroups that can be marked, and workloads that can be counted.
pub const MAX_WORKLOADS: u32 = 4096;
/// Pairs of a workload and a disk that can be counted.
pub const MAX_DISK_ENTRIES: u32 = 8192;
/// Processes that can be held at once.
pub const MAX_HOLDS: u32 = 4096;
/// Ancestors that a probe visits to place a task.
pub const MAX_DEPTH: usize = 16;
/// Memory lines: the node's, then one for each shared limit.
pub const MAX_LINES: u32 = 16;
pub const NODE_LINE: u32 = 0;
/// The key under which work that belongs to no workload is counted.
pub const UNPLACED: u64 = 0;

/// Charges between two wake-ups of the reflex. With no such gap, work that churns near the line
/// wakes it hundreds of times a second.
pub const WAKE_GAP: u64 = 8 << 20;
/// A held task that charges this much more is inside a call that a stop does not interrupt.
pub const OVERRUN_CHARGE: u64 = 1 << 20;
/// How far past the line the node must also be before such a task is killed.
pub const OVERRUN_DEFICIT: u64 = 32 << 20;

/// One run of a probe in this many is timed. A prime, so that tasks which take turns are not always
/// timed in the same phase.
pub const TIME_EVERY: u64 = 61;

/// What the agent has said about one cgroup. A task goes by its nearest marked ancestor.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    pub flags: u32,
    /// A bit for each line, the node's too, that charges below this cgroup spend.
    pub lines: u32,
}

impl Mark {
    /// The cgroup is a workload.
    pub const WORKLOAD: u32 = 1;
    /// Each child is a workload from birth, with the remaining flags.
    pub const PARENT: u32 = 1 << 1;
    pub const OFFLINE: u32 = 1 << 2;
    /// The probe may stop its tasks.
    pub const HOLD: u32 = 1 << 3;
    /// The probe may kill a task that overruns its hold.
    pub const KILL: u32 = 1 << 4;
    /// Never written: what the probe finds for a task that has no mark within [`MAX_DEPTH`].
    pub const TOO_DEEP: u32 = 1 << 5;
}

/// The credit of one memory line. The agent maps it, and no field needs a read-modify-write from
/// both sides: `spent` only grows, and the reflex sets the thresholds relative to it.
#[repr(C)]
#[derive(Debug, Default)]
pub struct Line {
    /// Zero while the line holds nothing and wakes nobody.
    pub active: AtomicU64,
    pub spent: AtomicU64,
    /// The part of `spent` that came from tasks that may be held.
    pub spent_holdable: AtomicU64,
    pub wake_at: AtomicU64,
    pub hold_at: AtomicU64,
    /// The node's pinned memory (anonymous, unevictable, unreclaimable slab) at which headroom
    /// is gone. Below it the probe renews the credit by itself.
    pub pinned_ceiling: AtomicU64,
    /// Until this time, and below this much pinned memory, spending alone wakes nobody.
    pub quiet_until: AtomicU64,
    pub quiet_below: AtomicU64,
    /// Non-zero once the reflex has been told that this grant is used up.
    pub exhausted: AtomicU64,
    /// Charges that no workload's counters show, since they were too deep or a map was full.
    pub uncounted: AtomicU64,
}

/// A process that the probe has stopped, keyed by its process id.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Hold {
    pub workload: u64,
    /// When the process started (`CLOCK_BOOTTIME`), which tells it from an heir to its id.
    pub started: u64,
    pub held_at: u64,
    pub signalled_at: u64,
    /// Charged since `held_at`.
    pub charged: u64,
    /// The line that ran out.
    pub line: u32,
    /// Non-zero once the probe has killed it.
    pub killed: u32,
}

impl Hold {
    /// As `killed`: the alarm that should have said so was lost.
    pub const UNREPORTED: u32 = 2;
}

/// Running totals of one workload.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub charged: u64,
    pub charged_at: u64,
    pub stalled: u64,
    pub waited: u64,
    pub waited_behind_offline: u64,
    pub wait_caused: u64,
    pub oom_kills: u64,
    /// When one of its tasks last began a turn on a CPU, to within 20 ms, by that CPU's own clock.
    pub ran_at: u64,
    /// The offline workload that has lately filled most of its waits, and by what margin.
    pub blocker: u64,
    pub blocker_lead: u64,
}

/// The probes, as indices into the array of their costs.
#[derive(Clone, Copy, Debug)]
pub enum Signal {
    Memory,
    Stall,
    Load,
    Disk,
    Oom,
}

impl Signal {
    pub const COUNT: u32 = Self::Oom as u32 + 1;
}

/// What one probe has cost on one CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub runs: u64,
    /// Reading the clock costs as much as a run, so only some are timed.
    pub timed_runs: u64,
    pub timed_for: u64,
    /// Zero unless the present run is timed.
    pub began: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DiskKey {
    pub workload: u64,
    pub major: u32,
    pub minor: u32,
}

/// Running totals of one workload on one disk, in one direction.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Transfers {
    pub bytes: u64,
    pub operations: u64,
    pub latency: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct DiskCounters {
    pub read: Transfers,
    pub write: Transfers,
}

/// A record in the ring buffer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Alarm {
    pub kind: u32,
    pub pid: u32,
    pub time: u64,
    pub workload: u64,
    pub detail: u64,
}

impl Alarm {
    /// Credit is running low, or a process has been held.
    pub const WAKE: u32 = 0;
    /// The probe killed `pid`. `detail` is how far the node was past the line.
    pub const LAST_RESORT: u32 = 1;
    /// The kernel killed `pid` because the node was out of memory.
    pub const OOM_NODE: u32 = 2;
    /// The kernel killed `pid` at the limit of the cgroup in `detail`.
    pub const OOM_LIMIT: u32 = 3;
    /// The kernel killed `pid` for a cpuset, a memory policy or SysRq.
    pub const OOM_OTHER: u32 = 4;
}

/// Things that the probes could not do. Each is an index into an array of counts.
#[derive(Clone, Copy, Debug)]
pub enum Loss {
    /// The ring buffer was full.
    Alarm,
    /// A map of counters was full.
    Counter,
    /// A task that should have been held was not.
    Hold,
    /// A task that charged lay too deep to be placed.
    Depth,
}

impl Loss {
    pub const ALL: [Self; 4] = [Self::Alarm, Self::Counter, Self::Hold, Self::Depth];
}

#[cfg(feature = "user")]
macro_rules! plain_data {
    ($($name:ty),*) => {$(
        #[expect(unsafe_code, reason = "aya's marker trait is unsafe")]
        // SAFETY: `repr(C)`, integers only, and no padding.
        unsafe impl aya::Pod for $name {}
    )*};
}

#[cfg(feature = "user")]
plain_data!(Mark, Hold, Counters, Cost, DiskKey, DiskCounters);
