//! Noticing, between two ticks, that the page cache has begun to fill quickly.
//!
//! A reader can push out a whole hot set within a second, so the cache rule is asked early. Charges
//! that did not become pinned memory are taken for cache. A steady surge is reported once, which
//! bounds the cost.

use std::time::Duration;

use crate::units::{Bytes, Moment};

/// Readings closer together than this are added up.
const SHORTEST: Duration = Duration::from_millis(50);
const LEAST: Bytes = Bytes::mib(16);
/// Free memory that would be gone within this many seconds is running out. It is less than
/// the rule's own default, so that the rule agrees.
const HORIZON: f64 = 1.5;
/// A surge counts as a new one after a break of this length.
const CALM: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub struct Reading {
    /// The running total of what offline work has charged.
    pub charged: Bytes,
    pub pinned: Bytes,
    pub free: Bytes,
}

#[derive(Debug, Default)]
pub struct State {
    last: Option<(Reading, Moment)>,
    /// The present surge: free memory when it was last reported, and the time at which it was last seen.
    surge: Option<(Bytes, Moment)>,
}

impl State {
    /// Says that next to nothing has been charged since the last reading, so that a surge which
    /// begins now is not averaged over that time.
    pub fn skip_to(&mut self, now: Moment) {
        self.last.iter_mut().for_each(|(_, at)| *at = now);
    }
}

/// Whether a surge has just begun, or has halved free memory since it was reported.
pub fn step(state: &mut State, reading: Reading, now: Moment) -> bool {
    let (before, then) = *state.last.get_or_insert((reading, now));
    if now.since(then) < SHORTEST {
        return false;
    }
    state.last = Some((reading, now));
    let cached = reading.charged - before.charged - (reading.pinned - before.pinned);
    let surges =
        cached >= LEAST && cached.times(HORIZON / now.since(then).as_secs_f64()) > reading.free;
    if !surges {
        return false;
    }
    let earlier = state.surge.filter(|(_, at)| now.since(*at) < CALM).map(|(free, _)| free);
    let is_news = earlier.is_none_or(|free| reading.free + LEAST < free.times(0.5));
    state.surge = Some((earlier.filter(|_| !is_news).unwrap_or(reading.free), now));
    is_news
}
