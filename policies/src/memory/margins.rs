//! The thresholds of the memory rules that depend on the size of the machine.
//!
//! The kernel batches its counters on each CPU, so their error grows with the number of CPUs. A
//! threshold below that error would mistake noise for growth.

use crate::units::Bytes;

/// Pages that each CPU may keep back from a cgroup's `memory.stat`.
const CGROUP_BATCH: u64 = 64;
/// Pages that each CPU may keep back from one of the node's counters.
const NODE_BATCH: u64 = 125;
/// The kernel charges 256 KiB at a time, so a CPU then writes to a shared counter for one charge in 16.
const LARGEST_CPU_BATCH: Bytes = Bytes::mib(4);

#[derive(Clone, Copy, Debug, Default)]
pub struct Machine {
    pub cpus: u64,
    pub page_size: Bytes,
}

impl Machine {
    /// How far a cgroup's `memory.stat` may lag behind its `memory.current`.
    pub fn stat_error(self) -> Bytes {
        Bytes(CGROUP_BATCH * self.cpus * self.page_size.0)
    }

    fn counter_error(self) -> Bytes {
        Bytes(NODE_BATCH * self.cpus * self.page_size.0)
    }

    /// The least change in a workload's size that is more than its ordinary churn.
    pub fn least_growth(self) -> Bytes {
        self.stat_error().max(Bytes::mib(8))
    }

    /// How far ahead of a line the probe stops a process. The counters that it goes by may lag, and
    /// each CPU may finish one more charge.
    pub fn stopping_distance(self) -> Bytes {
        self.counter_error() + self.stat_error()
    }

    /// Returns how far ahead of a line growing work is frozen. It is what such work may allocate
    /// while the reflex wakes up: 8 MiB take 25 ms on an emulated CPU, and 2 ms on a real one.
    pub fn lead(self, pool_size: Bytes) -> Bytes {
        let wanted = Bytes(pool_size.0 / 256).clamp(Bytes::mib(8), Bytes::mib(256));
        wanted.max(self.stopping_distance().times(2.0)).min(Bytes(pool_size.0 / 16))
    }

    /// Returns what each CPU may charge before it spends any of this `credit`. All CPUs together then
    /// keep back at most an eighth of it.
    pub fn cpu_batch(self, credit: Bytes) -> Bytes {
        Bytes(credit.0 / 8 / self.cpus.max(1)).min(LARGEST_CPU_BATCH)
    }

    /// Returns how far past a line work may allocate through its hold before it is killed, protected or
    /// not. On a large machine with the default reserve, that is the default danger level.
    pub fn overrun(self, pool_size: Bytes, reserve: Bytes) -> Bytes {
        let wanted = Bytes(pool_size.0 / 200).max(self.counter_error().times(2.0));
        wanted.min(reserve.times(0.5)).max(Bytes::mib(32))
    }
}
