//! Noticing, between two ticks, that the page cache has begun to fill quickly.
//!
//! A reader can push out a whole hot set within a second, so the cache rule is asked early. Charges
//! that did not become pinned memory are taken for cache. Only the onset counts, which bounds the cost.

use std::time::Duration;

use crate::units::{Bytes, Moment};

/// Readings closer together than this are added up.
const SHORTEST: Duration = Duration::from_millis(50);
const LEAST: Bytes = Bytes::mib(16);
/// Free memory that would be gone within this many seconds is running out.
const HORIZON: f64 = 2.0;
/// The calm after which a surge is a new one.
const CALM: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub struct Reading {
    /// A running total.
    pub charged: Bytes,
    pub pinned: Bytes,
    pub free: Bytes,
}

#[derive(Debug, Default)]
pub struct State {
    last: Option<(Reading, Moment)>,
    surged_at: Option<Moment>,
}

/// Whether a surge has just begun.
pub fn step(state: &mut State, reading: Reading, now: Moment) -> bool {
    let (before, then) = *state.last.get_or_insert((reading, now));
    if now.since(then) < SHORTEST {
        return false;
    }
    state.last = Some((reading, now));
    let cached = reading.charged - before.charged - (reading.pinned - before.pinned);
    let surges =
        cached >= LEAST && cached.times(HORIZON / now.since(then).as_secs_f64()) > reading.free;
    surges && state.surged_at.replace(now).is_none_or(|at| now.since(at) >= CALM)
}
