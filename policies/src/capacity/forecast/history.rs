//! The peak of online use in each five minutes of the last two weeks, and the rises that followed.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// Use, in thousandths of the node's size.
pub type Level = i32;

pub const SLOT_SECONDS: i64 = 300;
pub const DAY: usize = 288;
pub const WEEK: usize = 7 * DAY;
/// The recent peak is that of this many slots.
const RECENT: usize = 2;
pub const KEPT: usize = 2 * WEEK + RECENT;

/// The number of ways in which [`History::guesses`] predicts a peak.
pub const METHODS: usize = 5;

/// The finished slots, the latest last. A slot in which nothing was measured is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History(VecDeque<Option<Level>>);

impl History {
    pub fn push(&mut self, peak: Option<Level>) {
        self.0.push_back(peak);
        self.0.drain(..self.0.len().saturating_sub(KEPT));
    }

    pub fn forget_latest(&mut self, slots: usize) {
        self.0.truncate(self.0.len().saturating_sub(slots));
    }

    pub fn slots(&self) -> impl Iterator<Item = Option<Level>> {
        self.0.iter().copied()
    }

    /// The peak of the `length` slots that began `ago` slots before now. It is `None` if less than
    /// half of them were measured.
    pub fn peak(&self, ago: usize, length: usize) -> Option<Level> {
        let start = self.0.len().checked_sub(ago)?;
        let measured = || self.0.range(start..).take(length).flatten().copied();
        measured().max().filter(|_| 2 * measured().count() >= length)
    }

    /// How far the peak of the following `horizon` slots was above the recent peak, `ago` slots ago.
    fn rise(&self, ago: usize, horizon: usize) -> Option<Level> {
        Some(self.peak(ago, horizon)? - self.peak(ago + RECENT, RECENT)?)
    }

    /// Predicts the peak of the next `horizon` slots in several ways. Each adds a past rise to the
    /// recent peak, so all follow a service whose level has shifted within ten minutes. There is
    /// no prediction for a time of day that has not been seen in the last week.
    pub fn guesses(&self, horizon: usize) -> Option<[Level; METHODS]> {
        let rises = |period: usize, count: usize| {
            Vec::from_iter((1..=count).filter_map(|times| self.rise(times * period, horizon)))
        };
        let daily = median(rises(DAY, 7))?;
        let weekly = median(rises(WEEK, 2)).unwrap_or(daily);
        // Yesterday alone is what knows of a peak that has moved, as at a change to summer time.
        let yesterday = self.rise(DAY, horizon).unwrap_or(daily);
        let (recent, either) = (self.peak(RECENT, RECENT)?, daily.max(weekly));
        Some([0, daily, weekly, either, either.max(yesterday)].map(|rise| recent + rise))
    }
}

fn median(mut levels: Vec<Level>) -> Option<Level> {
    levels.sort_unstable();
    let upper = *levels.get(levels.len() / 2)?;
    Some(levels[(levels.len() - 1) / 2].midpoint(upper))
}
