//! Detecting failing reclaim. The probe reports a round of reclaim that has freed nothing at all.
//! The node's counters show the slow kind of failure, in which each round frees a little.

use std::time::Duration;

use anyhow::Result;
use levee_policies::memory::reclaim::{State, Totals};
use levee_policies::units::{Bytes, Moment};

use crate::cgroup::keyed;
use crate::observe::host::HostMemory;
use crate::observe::node::KeptFile;
use crate::observe::snapshot::allocation_stalls;

/// A report from the probe that is older than this is ignored as stale.
const OLDEST_REPORT: Duration = Duration::from_secs(1);
/// The least time between readings of `/proc/vmstat`, for each of which the kernel sums every CPU's
/// counters.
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

    /// Whether there is new evidence that reclaim is failing. `reported_at` is when the probe last
    /// reported a failure.
    pub fn is_failing(&mut self, host: &HostMemory, reported_at: Moment, now: Moment) -> bool {
        let is_reported = std::mem::replace(&mut self.reported_at, reported_at) != reported_at
            && now.since(reported_at) < OLDEST_REPORT;
        // If the node has free memory, any failure is confined to one zone or NUMA node.
        if host.node.free > Bytes::ZERO {
            self.state = State::default();
            return false;
        }
        is_reported || self.is_scan_fruitless(host.info.cache, now)
    }

    fn is_scan_fruitless(&mut self, cache: Bytes, now: Moment) -> bool {
        if now.since(self.read_at) < READING_GAP {
            return false;
        }
        self.read_at = now;
        self.vmstat.read().and_then(totals).is_some_and(|totals| self.state.step(totals, cache))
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
