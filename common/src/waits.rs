//! The `load` probe's histograms of run-queue waits, and its reports of long ones.

pub const WAIT_BUCKETS: usize = 11;
/// Where the first bucket ends. Each later one ends at twice the one before, and the last has no end.
pub const FIRST_WAIT_BOUND_NS: u64 = 125_000;

/// Running totals of one online workload's waits.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Waits {
    pub all: [u64; WAIT_BUCKETS],
    /// The part of each wait that was behind offline work. The first bucket is incomplete: it is
    /// whatever `all` has beyond the other buckets.
    pub behind_offline: [u64; WAIT_BUCKETS],
    /// The number of long waits since `window_began`, when `all` added up to `slices_then`.
    pub long_waits: u64,
    pub window_began: u64,
    pub slices_then: u64,
    /// The fewest time slices that the window counts as having.
    pub least_slices: u64,
}

/// When the probe reports long waits. The agent writes all but `reported_at`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TailWatch {
    /// A wait behind offline work is long if it exceeds this. With zero, nothing is reported.
    pub long_wait: u64,
    /// How many long waits a service must have within a second.
    pub least_count: u64,
    /// The least time between two reports.
    pub gap: u64,
    pub reported_at: u64,
}

/// A record in the ring buffer of long waits. It describes the last of them.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct LongWaitReport {
    pub service: u64,
    pub blocker: u64,
    pub cpu: u32,
    /// How many CPUs the waiting thread may run on.
    pub allowed_cpus: u32,
}
