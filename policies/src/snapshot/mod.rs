//! What the rules are told about the node. A figure that could not be read is `None`, never zero.

mod limit;
mod volume;

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::units::{Bytes, CgroupId, Headroom, Millicores, Moment, Name, Percent};

pub use crate::compat::in_snapshot::*;
pub use limit::Limit;
pub use volume::{Inodes, Volume};

/// Memory that online and offline work share: the node's, or a limited cgroup's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    /// `node`, a cgroup's path with a leading slash, or a threshold such as `kubelet:pods`.
    pub name: Name,
    pub total_bytes: Bytes,
    pub available_bytes: Bytes,
    pub reserve_bytes: Bytes,
}

impl Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, available_bytes, reserve_bytes, .. } = self;
        write!(f, "{name} has {available_bytes} available against a reserve of {reserve_bytes}")
    }
}

impl Pool {
    pub fn headroom(&self) -> Headroom {
        Headroom::ZERO + self.available_bytes - self.reserve_bytes
    }

    pub fn used(&self) -> Percent {
        let used = self.total_bytes - self.available_bytes;
        Percent::ratio(used.0 as f64, self.total_bytes.0 as f64)
    }
}

/// What the operator's configuration says about an offline workload.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OfflinePolicy {
    /// The lowest goes first.
    pub priority: i32,
    pub queue: Option<String>,
    /// Workloads of one job share a history of evictions. By default each name is a job.
    pub job: Option<Name>,
    pub protected: bool,
    pub never_hold: bool,
    pub never_kill: bool,
}

/// A workload's identity. It is offline exactly if it has an [`OfflinePolicy`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    pub id: CgroupId,
    pub name: Name,
    pub offline: Option<Arc<OfflinePolicy>>,
}

impl Workload {
    pub fn job(&self) -> &Name {
        self.offline.as_ref().and_then(|policy| policy.job.as_ref()).unwrap_or(&self.name)
    }
}

/// A workload's memory, leaving out what the kernel can reclaim by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// Comes back when the workload ends.
    pub private_bytes: Bytes,
    /// Shared memory, including files on tmpfs, which outlive the workload.
    pub shared_bytes: Bytes,
    /// The part of that which is mapped, and so probably not a file.
    pub shared_mapped_bytes: Bytes,
}

impl Usage {
    pub fn total(&self) -> Bytes {
        self.private_bytes + self.shared_bytes
    }

    pub fn times(self, factor: f64) -> Self {
        Self {
            private_bytes: self.private_bytes.times(factor),
            shared_bytes: self.shared_bytes.times(factor),
            shared_mapped_bytes: self.shared_mapped_bytes.times(factor),
        }
    }
}

/// A workload as victim choice sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    pub workload: Workload,
    pub usage: Option<Usage>,
    /// It has added to its shared memory within the last moments, or may have.
    pub growing: bool,
    pub held: bool,
    /// It keeps charging although it is held.
    pub overrunning: bool,
    pub evicted_often: bool,
    /// Its platform has lately refused to evict it.
    pub refused: bool,
    /// Its growth is a cause of the shortage.
    pub culprit: bool,
}

impl Candidate {
    /// A workload of which nothing else is known.
    pub fn unmeasured(workload: Workload) -> Self {
        Self {
            workload,
            usage: None,
            growing: false,
            held: false,
            overrunning: false,
            evicted_often: false,
            refused: false,
            culprit: false,
        }
    }

    pub fn of(sample: &Sample) -> Self {
        Self { usage: sample.memory, ..Self::unmeasured(sample.workload.clone()) }
    }

    /// A refusal moves it behind all others, unless it is the culprit: evicting them would only
    /// feed it.
    pub fn goes_last(&self) -> bool {
        self.refused && !self.culprit
    }

    /// What ending it would do for a shortage. Files on tmpfs do not come back, but they count
    /// against a workload that is still filling them: evicting others would only feed it.
    pub fn relief(&self) -> Option<Bytes> {
        let usage = self.usage?;
        let shared = if self.growing { usage.shared_bytes } else { usage.shared_mapped_bytes };
        Some(usage.private_bytes + shared)
    }
}

/// Running totals of one workload.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Signals {
    pub charged_bytes: Option<Bytes>,
    pub stalled_seconds: Option<f64>,
    /// Each thread counts once for each second in which it stalled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stalled_threads: Option<u64>,
    pub waited_seconds: Option<f64>,
    pub waited_behind_offline_seconds: Option<f64>,
    pub wait_caused_seconds: Option<f64>,
    /// The offline workload that has lately filled most of its waits.
    pub blocker: Option<CgroupId>,
    pub oom_kills: Option<u64>,
    pub disks: Option<Vec<Disk>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Disk {
    /// `MAJOR:MINOR`
    pub device: String,
    pub read: Transfers,
    pub write: Transfers,
}

impl Disk {
    pub fn transfers(&self, direction: Direction) -> Transfers {
        match direction {
            Direction::Read => self.read,
            Direction::Write => self.write,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Direction {
    Read,
    Write,
}

impl Direction {
    pub const ALL: [Self; 2] = [Self::Read, Self::Write];
}

impl Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Transfers {
    pub bytes: Bytes,
    pub operations: u64,
    /// Summed over the operations.
    pub latency_seconds: Option<f64>,
}

impl Transfers {
    pub const NONE: Self = Self { bytes: Bytes::ZERO, operations: 0, latency_seconds: Some(0.0) };

    pub fn since(self, earlier: Self) -> Self {
        Self {
            bytes: self.bytes - earlier.bytes,
            operations: self.operations.saturating_sub(earlier.operations),
            latency_seconds: (self.latency_seconds.zip(earlier.latency_seconds))
                .map(|(now, then)| (now - then).max(0.0)),
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            bytes: self.bytes + other.bytes,
            operations: self.operations.saturating_add(other.operations),
            latency_seconds: self.latency_seconds.zip(other.latency_seconds).map(|(a, b)| a + b),
        }
    }

    pub fn mean_latency(self) -> Option<f64> {
        Some(self.latency_seconds.filter(|_| self.operations > 0)? / self.operations as f64)
    }
}

/// A workload's running totals for CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cpu {
    pub used_seconds: f64,
    /// In which a quota ran out: its own, or one above or below it.
    pub throttled_periods: u64,
    /// Cores that nothing else may use.
    pub dedicated_millicores: Millicores,
    /// The part of `used_seconds` that was spent in the kernel.
    #[serde(default)]
    pub kernel_seconds: f64,
}

/// A workload's page cache now, and running totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cache {
    pub cached_bytes: Bytes,
    pub reclaimed_bytes: Bytes,
    /// Read again soon after being reclaimed.
    pub refaulted_bytes: Bytes,
}

/// One workload at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    #[serde(flatten)]
    pub workload: Workload,
    /// It has processes.
    pub populated: bool,
    pub memory: Option<Usage>,
    pub swap_bytes: Option<Bytes>,
    pub cache: Option<Cache>,
    pub cpu: Option<Cpu>,
    /// How often it has run into a memory limit that no offline work shares: its own, or one above it.
    pub limit_hits: Option<u64>,
    pub signals: Signals,
}

/// The node at one moment, as raw totals from which the rules derive rates.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    pub at: Moment,
    /// Rises whenever the kernel reclaims because the node, and not one cgroup, is short.
    pub node_reclaim: Option<u64>,
    pub cpu: Option<NodeCpu>,
    /// Disks and partitions, by `MAJOR:MINOR`.
    pub devices: BTreeMap<String, Device>,
    pub workloads: Vec<Sample>,
    /// The node was calm for most of the time since the last snapshot, and has just been stirred.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ends_rest: bool,
    /// The node's size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_total_bytes: Option<Bytes>,
    /// The limits that rules have asked for and that could not be set.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed_limits: Vec<(CgroupId, Limit)>,
}

impl Snapshot {
    /// Whether a limit of this kind could not be set on the workload, whatever its value.
    pub fn has_failed(&self, workload: CgroupId, limit: &Limit) -> bool {
        self.failed_limits.iter().any(|(id, failed)| *id == workload && failed.is_like(limit))
    }

    /// The same figures of the node, with other workloads.
    pub fn with_workloads(&self, workloads: Vec<Sample>) -> Self {
        Self {
            devices: self.devices.clone(),
            failed_limits: self.failed_limits.clone(),
            workloads,
            ..*self
        }
    }

    /// The offline workloads that have processes.
    pub fn running_offline(&self) -> impl Iterator<Item = &Sample> {
        self.workloads.iter().filter(|it| it.populated && it.workload.offline.is_some())
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NodeCpu {
    pub cores: f64,
    /// A running total, over all cores.
    pub busy_seconds: f64,
    /// Threads that wait for IO now, other than behind a limit.
    pub blocked: u32,
}

/// A block device's running totals.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Device {
    /// For which it had requests.
    pub busy_seconds: f64,
    pub transfers: Transfers,
}
