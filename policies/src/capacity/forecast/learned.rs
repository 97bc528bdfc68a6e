//! What the forecast has learned: which of its methods suits this host, and how wrong that has been.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::history::{DAY, History, KEPT, Level, METHODS, WEEK};

/// The forecast is used once this many of its predictions have been checked.
const LEAST_ERRORS: usize = DAY;
/// The margin covers this share of the last week's errors, so that about one peak in a hundred
/// exceeds it. It also covers the second share of the last day's, which reacts sooner to a service
/// that has become less regular.
const COVERED_IN_A_WEEK: f64 = 0.992;
const COVERED_IN_A_DAY: f64 = 0.97;
/// What a unit of error costs a method, when it guessed too low and when too high.
const COST_OF_TOO_LOW: i64 = 7;
const COST_OF_TOO_HIGH: i64 = 3;
/// Costs and counts lose one part in this many at each slot, which halves them in three days.
const DECAY: i64 = 1250;
/// Costs and counts are whole numbers, kept in this fraction of a unit so that small ones decay too.
const FINE: i64 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prediction {
    guesses: [Level; METHODS],
    /// The method that has cost least.
    best: usize,
    /// What is added to its guess for safety, or `None` while too little is known.
    pub margin: Option<Level>,
}

impl Prediction {
    pub fn likely(&self) -> Level {
        self.guesses[self.best % METHODS]
    }
}

/// It changes once in five minutes, and is what lasts through a restart.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Learned {
    /// The size that levels are a share of, in thousandths of a core or of a byte.
    pub(super) size: u64,
    /// The slot that follows the history, counted from 1970.
    pub(super) next_slot: i64,
    /// The number of slots that a prediction covers.
    pub(super) horizon: usize,
    history: History,
    /// The predictions whose horizon has yet to pass, one for each slot, the latest last.
    pending: VecDeque<Option<Prediction>>,
    /// By how much the peak exceeded each method's guesses of the last week, the latest last.
    errors: [VecDeque<Level>; METHODS],
    costs: [i64; METHODS],
    misses: i64,
    checks: i64,
}

impl Learned {
    pub(super) fn new(size: u64, next_slot: i64, horizon: usize) -> Self {
        Self { size, next_slot, horizon, ..Self::default() }
    }

    /// Learns again from the history, as is needed for another horizon.
    pub(super) fn for_horizon(&self, horizon: usize) -> Self {
        let mut fresh = Self::new(self.size, 0, horizon);
        self.history.slots().for_each(|peak| fresh.finish_slot(peak));
        Self { next_slot: self.next_slot, ..fresh }
    }

    /// Continues at another time. Slots that are skipped are gaps, and those that come again are forgotten.
    pub(super) fn skip_to(&mut self, slot: i64) {
        let distance = slot.abs_diff(self.next_slot).min(KEPT as u64) as usize;
        match slot < self.next_slot {
            true => self.history.forget_latest(distance),
            false => (0..distance).for_each(|_| self.history.push(None)),
        }
        self.next_slot = slot;
        self.pending = [self.predict()].into();
    }

    /// Adds a slot's peak, checks the prediction whose horizon ends with it, and makes the next.
    pub(super) fn finish_slot(&mut self, peak: Option<Level>) {
        self.history.push(peak);
        self.next_slot += 1;
        if self.pending.len() >= self.horizon
            && let Some(prediction) = self.pending.pop_front().flatten()
            && let Some(peak) = self.history.peak(self.horizon, self.horizon)
        {
            self.check(prediction, peak);
        }
        self.pending.push_back(self.predict());
    }

    fn check(&mut self, prediction: Prediction, peak: Level) {
        let add = |total: &mut i64, amount: i64| *total += amount * FINE - *total / DECAY;
        for (method, guess) in prediction.guesses.into_iter().enumerate() {
            let (error, errors) = (i64::from(peak - guess), &mut self.errors[method]);
            add(&mut self.costs[method], (error * COST_OF_TOO_LOW).max(-error * COST_OF_TOO_HIGH));
            errors.push_back(peak - guess);
            errors.drain(..errors.len().saturating_sub(WEEK));
        }
        if let Some(margin) = prediction.margin {
            add(&mut self.misses, (peak > prediction.likely() + margin).into());
            add(&mut self.checks, 1);
        }
    }

    fn predict(&self) -> Option<Prediction> {
        let guesses = self.history.guesses(self.horizon)?;
        let best = (0..METHODS).min_by_key(|method| self.costs[*method])?;
        let covering = |latest: usize, share: f64| {
            let mut errors = Vec::from_iter(self.errors[best].iter().rev().take(latest).copied());
            let rank = (errors.len() as f64 * share) as usize;
            *errors.select_nth_unstable(rank).1
        };
        let margin = (self.errors[best].len() >= LEAST_ERRORS)
            .then(|| covering(WEEK, COVERED_IN_A_WEEK).max(covering(DAY, COVERED_IN_A_DAY)).max(0));
        Some(Prediction { guesses, best, margin })
    }

    /// The prediction for the horizon that begins with the current slot.
    pub(super) fn prediction(&self) -> Option<Prediction> {
        *self.pending.back()?
    }

    /// The share of recent predictions that the peak has exceeded.
    pub(super) fn miss_ratio(&self) -> Option<f64> {
        (self.checks > 0).then(|| self.misses as f64 / self.checks as f64)
    }

    /// The share of the last week's errors, of the prediction's method, that were larger than `room`.
    pub(super) fn chance_of_exceeding(&self, prediction: Prediction, room: Level) -> f64 {
        let errors = &self.errors[prediction.best % METHODS];
        errors.iter().filter(|error| **error > room).count() as f64 / errors.len().max(1) as f64
    }
}
