//! Noticing that a cap on offline writes has stalled a filesystem's journal.
//!
//! An `fsync` waits for the journal, and the journal may wait for capped data. That wait is in no
//! request's latency: each looks quick, but there are few. So the measure is online writes a second,
//! on a quiet disk, under the flood, and under the cap.

use serde::{Deserialize, Serialize};

/// The weight of each new interval in the usual rate.
const LEARNING: f64 = 0.2;
/// A cap is judged once it has been in force for this many seconds, and this many writes were
/// expected in that time.
const ENOUGH: f64 = 6.0;

/// Online writes, counted since some moment.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    writes: f64,
    seconds: f64,
}

impl Tally {
    pub fn add(&mut self, rate: f64, seconds: f64) {
        (self.writes, self.seconds) = (self.writes + rate * seconds, self.seconds + seconds);
    }

    fn rate(self) -> f64 {
        self.writes / self.seconds
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Watch {
    usual: Option<f64>,
    /// While writes are capped: the online writes before the cap, those since, and whether the cap
    /// was set to help online writes.
    pub cap: Option<(Tally, Tally, bool)>,
}

impl Watch {
    /// Updates the usual rate of online writes. Call it for each interval in which offline work
    /// left the disk alone.
    pub fn learn(&mut self, rate: f64) {
        self.usual = Some(self.usual.map_or(rate, |usual| usual + (rate - usual) * LEARNING));
    }

    /// Whether the cap has halved online writes, or left those that it was to help starved.
    pub fn has_backfired(&mut self, rate: f64, seconds: f64) -> bool {
        let Some((before, since, for_writes)) = &mut self.cap else { return false };
        since.add(rate, seconds);
        let is_below = |rate: f64, share: f64| {
            since.seconds >= ENOUGH && rate * since.seconds >= ENOUGH && since.rate() < rate * share
        };
        let starved = *for_writes && self.usual.is_some_and(|usual| is_below(usual, 0.25));
        let no_better = since.rate() < 2.0 * before.writes.max(1.0) / before.seconds;
        is_below(before.rate(), 0.5) || (starved && no_better)
    }
}
