//! The keys and values of the maps. None has padding, and every bit pattern is valid.

use core::sync::atomic::AtomicU64;

/// The most cgroups that can be marked, and the most workloads that can be counted.
pub const MAX_WORKLOADS: u32 = 4096;
/// The most pairs of a workload and a disk that can be counted.
pub const MAX_DISK_ENTRIES: u32 = 8192;
/// The most processes that can be held at once.
pub const MAX_HOLDS: u32 = 4096;
/// The most cgroup levels that a probe walks up to find a task's workload.
pub const MAX_DEPTH: usize = 16;
/// The most memory lines that there can be: the node's, then one for each shared limit.
pub const MAX_LINES: u32 = 16;
pub const NODE_LINE: u32 = 0;
/// The key under which work that belongs to no workload is counted.
pub const UNPLACED: u64 = 0;

/// The bytes charged between two wake-ups of the reflex. With no such gap, work that allocates and
/// frees near the line wakes it hundreds of times a second.
pub const WAKE_GAP: u64 = 8 << 20;
/// An offline workload is listed among the allocators each time that it has charged this much more.
pub const LISTING_GAP: u64 = 1 << 20;
/// The most ancestors that are recorded for a stopped process. Each `sudo` adds two, and each `su` one.
pub const MAX_ANCESTORS: usize = 8;
/// The most NUMA nodes whose counters the probe adds up for one line.
pub const MAX_NUMA_NODES: usize = 8;
/// The `oom_score_adj` of offline work, which is the highest that the kernel allows.
pub const OFFLINE_OOM_SCORE: i16 = 1000;
/// The least time between two reports that a workload has a process without [`OFFLINE_OOM_SCORE`].
pub const OOM_SCORE_ALARM_GAP_NS: u64 = 250_000_000;

/// One run of a probe in this many is timed. A prime, so that tasks which take turns are not always
/// timed in the same phase.
pub const TIME_EVERY: u64 = 61;

/// What the agent has told the probes about one cgroup. A task gets the mark of its nearest marked
/// ancestor.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    pub flags: u32,
    /// A bit for each line, including the node's, whose credit is spent by charges below this cgroup.
    pub lines: u32,
}

impl Mark {
    /// The cgroup is a workload.
    pub const WORKLOAD: u32 = 1;
    /// Each child of the cgroup is a workload from its creation, and gets the remaining flags.
    pub const PARENT: u32 = 1 << 1;
    pub const OFFLINE: u32 = 1 << 2;
    /// The probe may stop the workload's tasks.
    pub const HOLD: u32 = 1 << 3;
    /// The probe may kill a task that overruns its hold.
    pub const KILL: u32 = 1 << 4;
    /// The probe reports this flag for a task that has no mark within [`MAX_DEPTH`]. The agent
    /// never writes it.
    pub const TOO_DEEP: u32 = 1 << 5;
    /// The probe reports a task that lacks [`OFFLINE_OOM_SCORE`].
    pub const OOM_FIRST: u32 = 1 << 6;
    /// The probe reports the workload's long waits behind offline work.
    pub const SERVICE: u32 = 1 << 7;
}

/// The credit of one memory line. The agent maps it, and no field needs a read-modify-write from
/// both sides: `spent` only grows, and the reflex sets the thresholds relative to it.
#[repr(C, align(64))]
#[derive(Debug, Default)]
pub struct Line {
    /// Zero while the line is inactive, in which case it holds no work and does not wake the reflex.
    pub active: AtomicU64,
    pub spent: AtomicU64,
    /// The part of `spent` that came from tasks that may be held.
    pub spent_holdable: AtomicU64,
    pub wake_at: AtomicU64,
    pub hold_at: AtomicU64,
    /// The pinned memory (anonymous, unevictable, unreclaimable slab) at which headroom is gone,
    /// on the node or on `numa_nodes`. Below it the probe renews the credit by itself.
    pub pinned_ceiling: AtomicU64,
    /// Until this time, and while pinned memory is below `quiet_below`, spending credit does not by
    /// itself wake the reflex.
    pub quiet_until: AtomicU64,
    pub quiet_below: AtomicU64,
    /// Non-zero once the reflex has been told that this grant is used up.
    pub exhausted: AtomicU64,
    /// Counts the charges that no workload's counters show, because the task's cgroup was nested
    /// too deeply or a map was full.
    pub uncounted: AtomicU64,
    /// The probe asks for a freeze once less credit than this is left.
    pub freeze_below: AtomicU64,
    /// What a workload may charge while it waits to be frozen. Zero where nothing can be frozen.
    pub charge_until_frozen: AtomicU64,
    /// A running total of what workloads have charged after a freeze was asked for.
    pub spent_unfrozen: AtomicU64,
    /// Once `spent_unfrozen` reaches this, the reflex is late and the probe stops processes.
    pub late_at: AtomicU64,
    /// How far past the line the node must be for the probe's last resort.
    pub overrun: AtomicU64,
    /// The NUMA nodes that the line guards, one per byte, each stored as its number plus one. Zero
    /// for a line that does not guard NUMA nodes.
    pub numa_nodes: AtomicU64,

    // The next four fields are used on the node's line only.
    /// Counts the requests for a freeze, so that the reflex can look for new ones with no system call.
    pub freeze_requests: AtomicU64,
    /// Counts the processes that the probe has stopped.
    pub stops_made: AtomicU64,
    /// Set to `stops_made` by the reflex once nothing is left to repair. While the two differ, the
    /// probe notes who sends stop signals.
    pub stops_settled: AtomicU64,
    /// When an allocation last found that reclaim made no progress.
    pub reclaim_failed_at: AtomicU64,

    /// The probe may stop processes once less credit than this is left.
    pub stop_below: AtomicU64,

    // Every charge reads these two, on every line, so they do not share a cache line with `spent`.
    /// A CPU adds up this much before it adds to `spent`. The probe sets it to zero at `wake_at`.
    pub cpu_batch: AtomicU64,
    /// When the reflex last began to measure the pool. What a CPU had added up by then is part of
    /// that measurement, and is dropped.
    pub measured_at: AtomicU64,
}

/// The entry of an offline workload that has lately allocated memory, keyed by that workload.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Allocator {
    /// The workload's [`Counters::charged`] at the time `at`.
    pub charged: u64,
    pub at: u64,
}

/// The probe's request that the reflex freeze a workload, keyed by that workload.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct FreezeRequest {
    pub asked_at: u64,
    /// The bytes that the workload has charged since `asked_at`.
    pub charged: u64,
    /// The line that is about to run out.
    pub line: u64,
}

/// A process that the probe has stopped, keyed by its process id.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Hold {
    pub workload: u64,
    /// When the process started (`CLOCK_BOOTTIME`), which guards against PID reuse.
    pub started: u64,
    pub held_at: u64,
    pub signalled_at: u64,
    /// The bytes that the process has charged since `held_at`.
    pub charged: u64,
    /// The line that ran out.
    pub line: u32,
    /// Non-zero once the probe has killed the process.
    pub killed: u32,
    /// The part of `charged` that cannot have been page cache.
    pub overran: u64,
    /// The line's pinned memory at `held_at`. `unholdable_then` is what tasks that cannot be held
    /// had spent by then.
    pub pinned_then: u64,
    pub unholdable_then: u64,
    /// The PIDs of the process's ancestors, the parent first. Unused entries are zero.
    pub ancestors: [u32; MAX_ANCESTORS],
}

impl Hold {
    /// The value of `killed` when the probe killed the process but the alarm that reports it was lost.
    pub const UNREPORTED: u32 = 2;
}

/// Who has sent a process stop signals since its last `SIGCONT`, keyed by its process id. The
/// probe's own signals are left out.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct StopSignals {
    /// When the process started (`CLOCK_BOOTTIME`), which guards against PID reuse.
    pub started: u64,
    /// When the process sent itself a stop signal, or zero if it has not.
    pub by_itself_at: u64,
    /// The PID of the last other process to send a stop signal. `signal` is what it sent, or zero
    /// if none has.
    pub sender: u32,
    pub signal: u32,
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
    /// When one of the workload's tasks last began a time slice, to within 20 ms, by that CPU's own clock.
    pub ran_at: u64,
    /// The offline workload that this one has lately waited behind most. `blocker_lead` is the
    /// margin by which it leads.
    pub blocker: u64,
    pub blocker_lead: u64,
    /// A count to which each thread adds one for each second in which it stalled.
    pub stalled_threads: u64,
    /// When the probe last raised [`Alarm::OOM_SCORE`] for this workload.
    pub oom_score_alarm_at: u64,
    /// The time that the workload's finished time slices have lasted.
    pub ran_for: u64,
    /// The pages that the workload's tasks have given back, whichever cgroup was charged for them.
    pub freed_pages: u64,
    /// What `charged` was when the workload was last listed as an [`Allocator`].
    pub charged_when_listed: u64,
}

/// The probes, as indices into the array of their costs.
#[derive(Clone, Copy, Debug)]
pub enum Signal {
    Memory,
    Stall,
    Load,
    Disk,
    Oom,
    Network,
}

impl Signal {
    pub const COUNT: u32 = Self::Network as u32 + 1;
}

/// What one probe has cost on one CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub runs: u64,
    /// The number of runs that were timed. Reading the clock costs as much as a run, so only some are.
    pub timed_runs: u64,
    pub timed_for: u64,
    /// When the present run began, or zero if it is not being timed.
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
    /// The kernel killed `pid` for SysRq.
    pub const OOM_OTHER: u32 = 4;
    /// The kernel killed `pid` because the NUMA nodes of a cpuset or a memory policy were full.
    pub const OOM_NUMA: u32 = 5;
    /// A process of `workload` lacks [`OFFLINE_OOM_SCORE`].
    pub const OOM_SCORE: u32 = 6;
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
    /// A task that charged memory was in a cgroup nested too deeply for its workload to be found.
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
plain_data!(Mark, FreezeRequest, Hold, StopSignals, Counters, Cost, DiskKey, DiskCounters, Alarm);
#[cfg(feature = "user")]
plain_data!(
    Allocator,
    crate::Waits,
    crate::TailWatch,
    crate::LongWaitReport,
    crate::Traffic,
    crate::Allowance,
    crate::LinkQueues
);
