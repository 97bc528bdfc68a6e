//! Turning a taint's readings into changes, without flapping.

use serde::{Deserialize, Serialize};

use super::Cause;
use crate::units::{Moment, Span};

/// Where a taint's signal lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    Above(Cause),
    /// The signal is between the level that sets the taint and the one that clears it, or is unknown.
    Between,
    Calm,
}

impl Reading {
    pub(super) fn calm_if(calm: bool) -> Self {
        if calm { Self::Calm } else { Self::Between }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Set(Cause),
    Cleared,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Latch {
    set: bool,
    calm_since: Option<Moment>,
}

impl Latch {
    /// The state after a restart. The wait to clear begins again.
    pub fn restored(set: bool) -> Self {
        Self { set, calm_since: None }
    }

    pub fn step(&mut self, reading: Reading, clear_after: Span, now: Moment) -> Option<Change> {
        let calm_since = self.calm_since.take().unwrap_or(now);
        match reading {
            Reading::Above(cause) if !self.set => {
                self.set = true;
                Some(Change::Set(cause))
            }
            Reading::Calm if self.set => {
                self.set = now.since(calm_since) < clear_after.0;
                self.calm_since = self.set.then_some(calm_since);
                (!self.set).then_some(Change::Cleared)
            }
            _ => None,
        }
    }
}

/// How long something has held without a break.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Streak(Option<Moment>);

impl Streak {
    pub(super) fn has_lasted(&mut self, holds: bool, span: Span, now: Moment) -> bool {
        self.0 = holds.then(|| self.0.unwrap_or(now));
        self.0.is_some_and(|since| now.since(since) >= span.0)
    }
}
