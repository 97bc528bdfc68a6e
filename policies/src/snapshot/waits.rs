//! Histograms of the time that threads wait on a run queue.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The running totals of one online workload's waits. Each time slice counts once in each histogram.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Waits {
    pub all: Histogram,
    /// The part of each wait during which offline work had the CPU.
    pub behind_offline: Histogram,
}

/// Counts of waits. The first bucket ends at 125 µs, each later one ends at twice the one before,
/// and the last has no end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Histogram(pub [u64; Histogram::BUCKETS]);

impl Histogram {
    pub const BUCKETS: usize = 11;

    /// Where each bucket but the last ends.
    pub fn bounds() -> impl Iterator<Item = Duration> {
        (0..Self::BUCKETS - 1).map(|bucket| Duration::from_micros(125 << bucket))
    }

    /// Rounds a time up to the end of a bucket, or down to the highest such end.
    pub fn bound_for(time: Duration) -> Duration {
        let mut bounds = Self::bounds();
        bounds.find(|bound| *bound >= time).or(Self::bounds().last()).unwrap_or(time)
    }

    pub fn count(&self) -> u64 {
        self.0.iter().copied().fold(0, u64::saturating_add)
    }

    pub fn since(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|bucket| self.0[bucket].saturating_sub(earlier.0[bucket])))
    }

    /// Counts the waits that were longer than [`Self::bound_for`] this time.
    pub fn longer_than(&self, time: Duration) -> u64 {
        let shorter = Self::bounds().take_while(|bound| *bound <= Self::bound_for(time)).count();
        self.0[shorter..].iter().copied().fold(0, u64::saturating_add)
    }

    /// Returns the end of the bucket that holds the 99th percentile, or `None` if there are no
    /// waits. The last bucket counts as ending at twice its start.
    pub fn p99(&self) -> Option<Duration> {
        let count = Some(self.count()).filter(|count| *count > 0)?;
        let bound = Self::bounds().find(|bound| self.longer_than(*bound) <= count / 100);
        bound.or(Self::bounds().last().map(|highest| highest * 2))
    }
}
