//! A short form of a sample in which only the CPU times have changed, as they do for most workloads.

use serde::{Deserialize, Serialize};

use super::Sample;
use crate::units::CgroupId;

/// A workload's running totals of time spent on a CPU or waiting for one. It is part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CpuTimes {
    pub id: CgroupId,
    /// The totals in the order of `times_in`. Those that the sample lacks are zero.
    seconds: [f64; 5],
}

impl CpuTimes {
    /// Returns the times of `after`, if it differs from `before` in nothing else.
    pub fn if_only_change(before: &Sample, after: &Sample) -> Option<Self> {
        let seconds = times_in(&mut after.clone()).map(|time| time.map_or(0.0, |time| *time));
        let (times, mut rebuilt) = (Self { id: after.workload.id, seconds }, before.clone());
        times.write_into(&mut rebuilt);
        (rebuilt == *after).then_some(times)
    }

    pub fn write_into(self, sample: &mut Sample) {
        for (time, seconds) in times_in(sample).into_iter().zip(self.seconds) {
            time.into_iter().for_each(|time| *time = seconds);
        }
    }
}

fn times_in(Sample { cpu, signals, .. }: &mut Sample) -> [Option<&mut f64>; 5] {
    let (used, in_kernel) =
        cpu.as_mut().map(|cpu| (&mut cpu.used_seconds, &mut cpu.kernel_seconds)).unzip();
    [
        used,
        in_kernel,
        signals.waited_seconds.as_mut(),
        signals.waited_behind_offline_seconds.as_mut(),
        signals.wait_caused_seconds.as_mut(),
    ]
}
