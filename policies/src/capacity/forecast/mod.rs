//! Forecasting the peak of one resource's online use over the length of a job.
//!
//! Time is cut into slots of five minutes, by the wall clock in UTC. At the start of each, several
//! methods guess the coming peak from the same time on earlier days and weeks. The forecast is the
//! guess of the method that has lately done best, plus a margin that would have covered nearly all
//! of its own past errors. Amounts are in cores or in bytes.

mod history;
mod learned;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use self::history::{DAY, Level};

pub use history::SLOT_SECONDS;
pub use learned::Learned;

/// The level of a node that is fully used, and the highest level that is believed.
const FULL: f64 = 1000.0;
const HIGHEST: f64 = 100.0 * FULL;
/// A clock that has gone back, or has jumped ahead by more than a day, may soon be corrected. It is
/// believed after this many seconds.
const DOUBT_SECONDS: f64 = 3600.0;

/// What is expected of one resource over the horizon.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Expected {
    /// The online use that should not be exceeded, in cores or in bytes.
    pub peak: f64,
    /// The share of recent forecasts that online use did exceed, once any has been checked.
    pub miss_ratio: Option<f64>,
    /// The chance, from 0 to 1, that online work will need some of what offline work uses now.
    pub reclaim_chance: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Forecast {
    pub learned: Option<Arc<Learned>>,
    /// The peak of the current slot so far.
    peak: Option<Level>,
    /// How long the clock has been in doubt.
    doubted_seconds: f64,
}

/// One measurement: the mean online use over some seconds that end at `time`.
#[derive(Clone, Copy)]
pub struct Measured {
    pub online: f64,
    pub seconds: f64,
    pub time: Timestamp,
}

impl Forecast {
    pub fn restored(learned: Option<Arc<Learned>>) -> Self {
        Self { learned, ..Self::default() }
    }

    pub fn observe(
        &mut self,
        Measured { online, seconds, time }: Measured,
        physical: f64,
        horizon: Duration,
    ) {
        let slot_at = |second: i64| second.div_euclid(SLOT_SECONDS);
        let (measured_in, now) = (slot_at(time.as_second() - 1), slot_at(time.as_second()));
        let horizon = horizon.as_secs().div_ceil(SLOT_SECONDS as u64).max(1) as usize;
        let size = ((physical * 1e3) as u64).max(1);
        let learned =
            self.learned.get_or_insert_with(|| Learned::new(size, measured_in, horizon).into());
        if learned.horizon != horizon {
            *learned = learned.for_horizon(horizon).into();
        }

        // The slot may already have been finished by an earlier measurement in the same second.
        let is_plausible = (learned.next_slot..=learned.next_slot + DAY as i64).contains(&now);
        self.doubted_seconds = if is_plausible { 0.0 } else { self.doubted_seconds + seconds };
        if !is_plausible && self.doubted_seconds < DOUBT_SECONDS {
            return;
        }
        if !is_plausible || measured_in > learned.next_slot {
            let learned = Arc::make_mut(learned);
            learned.finish_slot(self.peak.take());
            if learned.next_slot != measured_in {
                learned.skip_to(measured_in);
            }
            self.doubted_seconds = 0.0;
        }
        self.peak = self.peak.max(Some(level(online, learned)));
        if now > learned.next_slot {
            Arc::make_mut(learned).finish_slot(self.peak.take());
        }
    }

    /// Returns the forecast, or `None` while too little is known. `room` is how much online work
    /// could use without taking anything from offline work.
    pub fn expected(&self, room: f64) -> Option<Expected> {
        let learned = self.learned.as_deref().filter(|_| self.doubted_seconds == 0.0)?;
        let prediction = learned.prediction()?;
        // What has been seen since the prediction was made is no longer a guess.
        let likely = prediction.likely().max(self.peak.unwrap_or(0));
        Some(Expected {
            peak: f64::from(likely + prediction.margin?) / FULL * learned.size as f64 / 1e3,
            miss_ratio: learned.miss_ratio(),
            reclaim_chance: learned.chance_of_exceeding(prediction, level(room, learned) - likely),
        })
    }
}

fn level(amount: f64, learned: &Learned) -> Level {
    (amount * 1e3 / learned.size as f64 * FULL).ceil().clamp(0.0, HIGHEST) as Level
}
