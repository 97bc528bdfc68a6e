//! Telling from the probes' counters whether a workload's cgroup files can have changed.

use std::time::Duration;

use levee_common::Counters;

/// A workload that runs for less than this between two snapshots may still count as quiet.
const LONGEST_QUIET_RUN: Duration = Duration::from_millis(20);
/// A workload that has waited for longer may have been held back by a quota, which only `cpu.stat` shows.
const LONGEST_QUIET_WAIT: Duration = Duration::from_millis(100);

/// What a workload has done between two readings of its counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It has not run.
    Still,
    /// It has run for this little time, and has neither allocated nor freed memory. So no process
    /// has started or ended, either.
    Quiet(Duration),
    Busy,
}

impl Activity {
    /// `is_running` says whether the workload is on a CPU, in a time slice that no counter has yet.
    /// `counts_memory` says whether the counters show what it allocates and frees.
    pub fn between(then: &Counters, now: &Counters, is_running: bool, counts_memory: bool) -> Self {
        let time = |total: fn(&Counters) -> u64| {
            Duration::from_nanos(total(now).saturating_sub(total(then)))
        };
        let ran_for = time(|it| it.ran_for);
        if is_running || (then.charged, then.freed_pages) != (now.charged, now.freed_pages) {
            Self::Busy
        } else if then.ran_at == now.ran_at && ran_for < LONGEST_QUIET_RUN {
            Self::Still
        } else if counts_memory
            && ran_for < LONGEST_QUIET_RUN
            && time(|it| it.waited) < LONGEST_QUIET_WAIT
        {
            Self::Quiet(ran_for)
        } else {
            Self::Busy
        }
    }

    /// Corrects the activity by the CPU time that the kernel has counted. The probe knows nothing of a
    /// task that has had a CPU to itself since before the agent started.
    pub fn given_cpu_time(self, seconds: f64) -> Self {
        if seconds >= LONGEST_QUIET_RUN.as_secs_f64() { Self::Busy } else { self }
    }
}
