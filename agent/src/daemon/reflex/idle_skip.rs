//! Skipping a timer pass when nothing has changed, since each pass has to read `/proc/zoneinfo`.

use std::time::Duration;

use levee_common::WAKE_GAP;
use levee_policies::units::{Bytes, Moment};

use super::FASTEST_GROWTH;
use crate::observe::node;

const LONGEST: Duration = Duration::from_secs(2);
/// No pass is skipped with less credit than this, since the growth rate near the line needs every reading.
pub const FAR: Bytes = Bytes::mib(512);

/// The node's state at the last pass, for deciding whether the next passes can be skipped.
pub struct IdlePassSkip {
    at: Moment,
    spent: u64,
    free: Bytes,
}

impl IdlePassSkip {
    /// Returns `None` unless any shortage would show in the node's `spent` credit or its free
    /// memory. Locking cached files shows in neither. So either the credit must outlast the fastest
    /// growth, or free memory alone must cover the reserve (`is_covered`).
    pub fn of(at: Moment, spent: u64, credit: Bytes, is_covered: bool) -> Option<Self> {
        let is_safe =
            credit >= if is_covered { FAR } else { FASTEST_GROWTH.times(LONGEST.as_secs_f64()) };
        Some(Self { at, spent, free: is_safe.then(node::free_on_no_list)?? })
    }

    pub fn lasts(&self, spent: u64, now: Moment) -> bool {
        now.since(self.at) < LONGEST
            && spent - self.spent < WAKE_GAP
            && node::free_on_no_list().is_some_and(|free| free.0.abs_diff(self.free.0) < WAKE_GAP)
    }
}
