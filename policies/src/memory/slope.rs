//! How fast headroom is falling.
//!
//! Samples arrive at uneven times, densely near the line. The rate is the plain difference over a
//! window, in bytes a second: memory that is taken and freed within the window cancels out.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::units::{Bytes, Headroom, Moment};

/// Samples closer together than this replace each other, which bounds their number.
const RESOLUTION: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Slope {
    window: Duration,
    samples: VecDeque<(Moment, Headroom)>,
}

impl Slope {
    pub fn over(window: Duration) -> Self {
        Self { window, samples: VecDeque::new() }
    }

    /// Adds a sample and returns the fall in each second, or zero if headroom is not falling.
    pub fn step(&mut self, headroom: Headroom, now: Moment) -> Bytes {
        while self.samples.get(1).is_some_and(|(at, _)| now.since(*at) >= self.window) {
            self.samples.pop_front();
        }
        if self.samples.back().is_none_or(|(at, _)| now.since(*at) >= RESOLUTION) {
            self.samples.push_back((now, headroom));
        }
        let Some(&(then, before)) = self.samples.front() else { return Bytes::ZERO };
        // A history shorter than the window is taken as flat before its start.
        let seconds = now.since(then).max(self.window).as_secs_f64();
        Headroom(before.0.saturating_sub(headroom.0)).surplus().times(1.0 / seconds)
    }

    pub fn forget(&mut self) {
        self.samples.clear();
    }
}
