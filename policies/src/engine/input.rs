//! What the engine is told. Recordings store all of it, so a new field needs a default.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::RuleSettings;
use crate::capacity::{Alarm, Resources};
use crate::contention::{cache, cpu};
use crate::eviction::{EvictionContext, History};
use crate::interval::Interval;
use crate::scratch::{InodeScan, Scan};
use crate::snapshot::{Inodes, Pool, Snapshot, Volume};
use crate::taints::{Cause, Taint};
use crate::units::{CgroupId, Moment};

pub struct TickInput<'a> {
    pub interval: &'a Interval<'a>,
    /// The snapshot at the end of `interval`. It also lists the limits that could not be set.
    pub snapshot: &'a Arc<Snapshot>,
    pub reflex: &'a ReflexSummary,
    /// The facts about the node, or `None` in a recording that lacks them. Capacity, taints and
    /// drains are then left alone.
    pub node: Option<&'a NodeFacts>,
    /// The scans of scratch disks that have finished since the last tick.
    pub scans: &'a [Scan],
    pub inode_scans: &'a [InodeScan],
}

/// What the reflex thread last reported of the eviction ledger and of the page cache.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ReflexSummary {
    pub history: History,
    /// The victims that have not yet exited.
    pub leaving: Vec<CgroupId>,
    /// The workloads whose platform has lately refused to evict them.
    pub refused: Vec<CgroupId>,
    /// How much of the eviction budget has been used.
    pub spent: usize,
    /// The node's memory for the cache rule, or `None` while it cannot be read.
    pub memory: Option<cache::Memory>,
}

impl ReflexSummary {
    pub(super) fn context<'a>(
        &'a self,
        settings: &'a RuleSettings,
        snapshot: &'a Snapshot,
    ) -> EvictionContext<'a> {
        let Self { history, leaving, refused, spent, .. } = self;
        let (settings, protect) = (&settings.eviction, &settings.protect);
        let budget = settings.budget.saturating_sub(*spent);
        EvictionContext { settings, protect, history, leaving, refused, budget, snapshot }
    }
}

/// The inputs of capacity and the taints, other than the snapshots.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeFacts {
    /// The node's own pool of memory. `None` while it cannot be read.
    pub memory: Option<Pool>,
    /// The pools that say how full the node is. `None` if any cannot be read.
    pub pools: Option<Vec<Pool>>,
    /// The worst DropOff of any pool.
    pub memory_alarm: Option<Alarm>,
    /// Whether a reserve is in use that no eviction can restore.
    pub is_memory_unrelieved: bool,
    /// The scratch disks, with a `None` for each that cannot be read.
    pub volumes: Vec<Option<Volume>>,
    pub inodes: Vec<Inodes>,
    pub scheduler_size: SchedulerSize,
    /// The CPU architecture, such as `x86_64`.
    pub architecture: String,
    /// The wall clock, for capacity plans.
    pub unix_seconds: i64,
}

/// What the node's scheduler would offer without Levee.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SchedulerSize {
    /// The scheduler has no size of its own, or there is no scheduler.
    #[default]
    Absent,
    /// The scheduler has a size of its own, but it is not yet known.
    Unknown,
    Known(Resources),
}

/// Something that happens between ticks.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EngineEvent {
    /// A kernel OOM kill, an ExtremeKill, or a shortage that no eviction can relieve.
    MemoryEmergency {
        cause: Cause,
        /// Whether the event is only what an observing rule would have done.
        is_observed: bool,
        at: Moment,
    },
    /// A service has just had long waits for a CPU behind offline work.
    LongWaits(cpu::LongWaits),
    /// The platform has refused to evict this victim of the scratch rule.
    ScratchVictimRefused(CgroupId),
    /// An operator has given a command, which may have changed the taints.
    OperatorCommand(StoredTaints),
}

/// The taints as the agent's checkpoint has them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StoredTaints {
    pub taints: Vec<(Taint, Cause)>,
    /// How long NeedToStop had been set at `read_at`.
    pub drain_age: Duration,
    pub has_run_stop_command: bool,
    pub read_at: Moment,
}
