//! What the reflex reports after each pass. The status shows most of it.

use std::fmt::{self, Display};

use levee_policies::eviction::{Budget, History};
use levee_policies::memory::drop_off::Outlook;
use levee_policies::memory::parking::Reason;
use levee_policies::snapshot::Pool;
use levee_policies::units::{Bytes, CgroupId, Name};
use serde::{Deserialize, Serialize};

/// The name of the node's own pool of memory.
pub const NODE_POOL: &str = "node";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolStatus {
    #[serde(flatten)]
    pub pool: Pool,
    #[serde(flatten)]
    pub outlook: Outlook,
    /// Whether the reserve is in use and no eviction can restore it.
    pub unrelieved: bool,
    /// Whether the pool is a platform's threshold or a limit of the host's. The use of such a pool
    /// says nothing about how full the node is.
    #[serde(skip)]
    pub is_threshold: bool,
    /// A threshold pool with offline work's page cache counted as used, if that brings it to its reserve.
    #[serde(skip)]
    pub crowded: Option<Pool>,
}

/// The reflex's worst timings since the agent started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Worst {
    /// The longest time from the probe's alarm, or the expiry of the timer, to the end of the pass.
    pub latency_seconds: f64,
    /// The longest duration of a pass itself. The rest of a latency is spent waiting to run.
    pub pass_seconds: f64,
}

/// The reflex's view after its latest pass.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The status of each pool, the node's first. A pool that could not be read is left out, and is
    /// named in `unreadable_pools`.
    pub pools: Vec<PoolStatus>,
    pub unreadable_pools: Vec<Name>,
    pub held_processes: usize,
    pub stuck_victims: usize,
    pub holds_total: u64,
    pub wakeups_total: u64,
    #[serde(default)]
    pub worst: Worst,
    #[serde(default)]
    pub passes_total: u64,
    /// The sum of the latencies of all passes, each measured as for [`Worst::latency_seconds`].
    #[serde(default)]
    pub latency_seconds_total: f64,
    /// The runs that are kept frozen because their job keeps causing a shortage.
    #[serde(default)]
    pub backing_off: Vec<BackingOff>,
    /// The jobs that are frozen until there is room for them, the longest waiting first.
    #[serde(default)]
    pub parked: Vec<ParkedJob>,
    /// The page cache that has been reclaimed from offline work since the agent started.
    #[serde(default)]
    pub reclaimed_cache_bytes: Bytes,
    #[serde(skip)]
    pub free: Bytes,
    /// The node's unreclaimable memory at the pass.
    #[serde(skip)]
    pub pinned: Bytes,
    /// The victims that have yet to exit.
    #[serde(skip)]
    pub victims: Vec<CgroupId>,
    #[serde(skip)]
    pub refused: Vec<CgroupId>,
    #[serde(skip)]
    pub history: History,
    #[serde(skip)]
    pub budget: Budget,
}

impl Report {
    pub fn node(&self) -> Option<&Pool> {
        self.pools.first().map(|status| &status.pool).filter(|pool| pool.name.as_str() == NODE_POOL)
    }

    /// Whether any pool is in a DropOff.
    pub(crate) fn is_short(&self) -> bool {
        self.pools.iter().any(|status| status.outlook.drop_off.is_some())
    }
}

/// A run of a job that is kept frozen for a back-off, as the status shows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackingOff {
    pub workload: Name,
    pub job: Name,
    /// How often the job has lately been evicted for its own growth.
    pub evictions: u32,
    /// The time until the back-off ends, or `None` while the job waits for its leftover memory to be freed.
    pub seconds_left: Option<f64>,
    /// The shared memory that the job's earlier runs have left, if it is waiting for that to be freed.
    pub leftover_bytes: Option<Bytes>,
}

impl Display for BackingOff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { workload, evictions, .. } = self;
        write!(f, "{workload} is kept frozen after {evictions} eviction(s) for its own growth, ")?;
        match self.leftover_bytes {
            Some(size) => {
                write!(f, "until the {size} of shared memory that it left has been freed")
            }
            None => write!(f, "for {:.1} s more", self.seconds_left.unwrap_or_default()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ParkedJob {
    pub workload: Name,
    pub reason: Reason,
    pub waited_seconds: f64,
    /// The memory that the job is expected to take once it runs again.
    pub needs_bytes: Bytes,
}
