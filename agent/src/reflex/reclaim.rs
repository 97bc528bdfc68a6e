//! Watching for reclaim that fails. The probe reports the last attempts before the OOM killer runs,
//! and the node's counters show the slow kind of failure, in which it never quite does.

use std::time::Duration;

use anyhow::Result;
use levee_policies::reclaim::{State, Totals};
use levee_policies::units::{Bytes, Moment};

use crate::cgroup::keyed;
use crate::sense::host::HostMemory;
use crate::sense::node::KeptFile;
use crate::sense::snapshot::allocation_stalls;

/// A report from the probe that is older than this says nothing of the present.
const OLDEST_REPORT: Duration = Duration::from_secs(1);
/// The kernel adds up every CPU's counters for each reading of `/proc/vmstat`.
const READING_GAP: Duration = Duration::from_millis(200);

pub struct ReclaimWatch {
    vmstat: KeptFile,
    read_at: Moment,
    state: State,
    /// The time of the probe's last report that has been passed on.
    reported_at: Moment,
}

impl ReclaimWatch {
    pub fn open() -> Result<Self> {
        let (read_at, state, reported_at) = Default::default();
        Ok(Self { vmstat: KeptFile::open("/proc/vmstat")?, read_at, state, reported_at })
    }

    /// Whether there is new evidence that it fails. `reported_at` is when the probe last said so.
    pub fn is_failing(&mut self, host: &HostMemory, reported_at: Moment, now: Moment) -> bool {
        let is_reported = std::mem::replace(&mut self.reported_at, reported_at) != reported_at
            && now.since(reported_at) < OLDEST_REPORT;
        if host.node.free > Bytes::ZERO {
            self.state = State::default();
        } else if now.since(self.read_at) >= READING_GAP {
            self.read_at = now;
            let totals = self.vmstat.read().and_then(totals);
            return totals.is_some_and(|it| self.state.step(it, host.info.cache)) || is_reported;
        }
        is_reported
    }
}

fn totals(vmstat: &str) -> Option<Totals> {
    let size = |key| Some(Bytes(keyed(vmstat, key)? * procfs::page_size()));
    Some(Totals {
        scanned: size("pgscan_kswapd")?,
        freed: size("pgsteal_kswapd")?,
        allocation_stalls: allocation_stalls(vmstat),
    })
}
