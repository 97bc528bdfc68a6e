//! The `load` probe's reports of long waits.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{Array, MapData, RingBuf};
use levee_common::{LongWaitReport, TailWatch};
use levee_policies::contention::cpu::LEAST_LONG_WAITS;

use super::take;
use crate::sys;

/// The least time between two reports. It lets a smaller pool take effect.
const GAP: Duration = Duration::from_millis(50);
/// The same once the pool is as small as it gets, when a report can only move it.
const GAP_AT_SMALLEST: Duration = Duration::from_secs(1);

pub(crate) struct TailWatcher {
    reports: RingBuf<MapData>,
    settings: Array<MapData, TailWatch>,
    written: TailWatch,
}

impl TailWatcher {
    pub(super) fn new(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self {
            reports: take(ebpf, "LONG_WAITS")?.try_into()?,
            settings: take(ebpf, "TAIL_WATCH")?.try_into()?,
            written: TailWatch::default(),
        })
    }

    /// Tells the probe which waits are long. With `None` it reports nothing.
    pub fn configure(&mut self, long_wait: Option<Duration>, can_shrink: bool) {
        let wanted = TailWatch {
            long_wait: long_wait.unwrap_or_default().as_nanos() as u64,
            least_count: LEAST_LONG_WAITS,
            gap: if can_shrink { GAP } else { GAP_AT_SMALLEST }.as_nanos() as u64,
            reported_at: self.written.reported_at,
        };
        let stamped = TailWatch { reported_at: sys::now().0, ..wanted };
        if wanted != self.written && self.settings.set(0, stamped, 0).is_ok() {
            self.written = stamped;
        }
    }

    /// Drains the reports, and returns the newest. Older ones tell of the same spell of waits.
    pub fn newest_report(&mut self) -> Option<LongWaitReport> {
        std::iter::from_fn(|| self.reports.next().and_then(|it| sys::record_from(&it))).last()
    }
}

impl AsFd for TailWatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reports.as_fd()
    }
}
