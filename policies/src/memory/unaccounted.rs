//! Checking where the memory went that evictions gave back.
//!
//! Drivers, RAM disks, packet rings and the hugepage pool take memory that no cgroup is charged
//! for. If that is where a victim's memory has gone, the next victim's would go there too. So such
//! a rise is written off against the reserve, and evictions answer only the rest of a deficit.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::units::{Bytes, Headroom, Moment};

/// A rise is written off only if it is at least this share of all that has been taken since the eviction.
const LEAST_UNACCOUNTED_SHARE: f64 = 0.75;
/// The least rise that counts. Anything less is the ordinary movement of the kernel's own memory.
const LEAST_RISE: Bytes = Bytes::mib(4);
/// The share of the reserve that may be written off. Beyond it online work would soon stall, and
/// the kernel would then kill the same jobs.
const MOST_OF_RESERVE: f64 = 0.75;
/// How long a run of evictions is tracked. Over a longer time, the kernel's own memory drifts by
/// more than a small victim's size.
const LONGEST_RUN: Duration = Duration::from_secs(600);

/// The figures at the first of a run of evictions.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Start {
    at: Moment,
    headroom: Headroom,
    unaccounted: Bytes,
    /// The memory given back by the first eviction and those since.
    given_back: Bytes,
    has_tried_suspect: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct State(Option<Start>);

/// A pool at the time of a choice.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub at: Moment,
    /// The pool's headroom, including the memory that is on its way back.
    pub headroom: Headroom,
    pub reserve: Bytes,
    /// Memory in use that no cgroup is charged for, if that is known.
    pub unaccounted: Option<Bytes>,
}

impl State {
    pub fn expire(&mut self, now: Moment) {
        self.0.take_if(|start| now.since(start.at) >= LONGEST_RUN);
    }

    /// How far unaccounted memory has risen since the last run of evictions began, if materially.
    pub fn rise(&self, unaccounted: Option<Bytes>) -> Option<Bytes> {
        Some(unaccounted? - self.0?.unaccounted).filter(|rise| *rise >= LEAST_RISE)
    }

    /// The part of a deficit that no eviction should answer.
    pub fn written_off(&self, reading: Reading) -> Option<Bytes> {
        let (start, rise) = (self.0?, self.rise(reading.unaccounted)?);
        let taken =
            Headroom((start.headroom + start.given_back).0.saturating_sub(reading.headroom.0));
        (rise >= taken.surplus().times(LEAST_UNACCOUNTED_SHARE))
            .then(|| rise.min(reading.reserve.times(MOST_OF_RESERVE)))
    }

    /// Whether a suspect may be evicted. Only one is evicted in each run of evictions.
    pub fn may_try_suspect(&self) -> bool {
        self.0.is_some_and(|start| !start.has_tried_suspect)
    }

    pub fn note_eviction(&mut self, reading: Reading, relief: Bytes, is_suspect: bool) {
        self.0 = match self.0.filter(|_| self.written_off(reading).is_some()) {
            Some(start) => Some(Start {
                given_back: start.given_back + relief,
                has_tried_suspect: start.has_tried_suspect || is_suspect,
                ..start
            }),
            None => reading.unaccounted.map(|unaccounted| Start {
                at: reading.at,
                headroom: reading.headroom,
                unaccounted,
                given_back: relief,
                has_tried_suspect: false,
            }),
        };
    }
}
