//! What the rules are told about the node. A figure that could not be read is `None`, never zero.

mod cpu_layout;
mod cpu_times;
mod limit;
mod network;
mod volume;
mod waits;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::units::{Bytes, CgroupId, Headroom, Millicores, Moment, Name, Percent};

pub use crate::compat::in_snapshot::*;
pub use cpu_layout::{Core, CpuLayout};
pub use cpu_times::CpuTimes;
pub use limit::Limit;
pub use network::{BothWays, LinkTotals, NetworkAllowance, NetworkDirection, NodeNetwork};
pub use volume::{Inodes, Volume};
pub use waits::{Histogram, Waits};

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
    /// The workload's priority. The lowest is evicted first.
    pub priority: i32,
    pub queue: Option<String>,
    /// The job that the workload belongs to. Workloads of one job share a history of evictions. By
    /// default the job is the workload's name.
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
    /// The memory that is freed when the workload exits.
    pub private_bytes: Bytes,
    /// Shared memory, including files on tmpfs, which outlive the workload.
    pub shared_bytes: Bytes,
    /// The part of `shared_bytes` that is mapped, and so is probably not a file.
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

/// A workload, with what the choice of victims needs to know about it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    pub workload: Workload,
    pub usage: Option<Usage>,
    /// Whether the workload has just added to its shared memory, or may have.
    pub growing: bool,
    pub held: bool,
    /// Whether the workload keeps charging memory although it is held.
    pub overrunning: bool,
    pub evicted_often: bool,
    /// Whether the workload's platform has lately refused to evict it.
    pub refused: bool,
    /// Whether the workload's growth is a cause of the shortage.
    pub culprit: bool,
}

impl Candidate {
    /// Creates a candidate from a workload of which nothing else is known.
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

    /// Whether the candidate ranks behind all others because its platform has refused. A culprit
    /// never does, since it would only take the memory that evicting the others freed.
    pub fn goes_last(&self) -> bool {
        self.refused && !self.culprit
    }

    /// Returns what killing the workload would do for a shortage. Files on tmpfs are not freed, but
    /// they count against a workload that is still filling them, since it would only take the
    /// memory that evicting others freed.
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
    /// A count to which each thread adds one for each second in which it stalled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stalled_threads: Option<u64>,
    pub waited_seconds: Option<f64>,
    pub waited_behind_offline_seconds: Option<f64>,
    pub wait_caused_seconds: Option<f64>,
    /// The offline workload that this one has lately waited behind most.
    pub blocker: Option<CgroupId>,
    pub oom_kills: Option<u64>,
    pub disks: Option<Vec<Disk>>,
    /// The run-queue waits of an online workload that has had any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waits: Option<Arc<Waits>>,
    /// The bytes that have crossed the node's link.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network_bytes: Option<BothWays<Bytes>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Disk {
    /// The device number, as `MAJOR:MINOR`.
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
    /// The sum of the latencies of all the operations.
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
    /// The number of periods in which a CPU quota ran out: the workload's own, an ancestor's or a
    /// descendant's.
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
    /// The page cache that was read again soon after being reclaimed.
    pub refaulted_bytes: Bytes,
}

/// One workload at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    #[serde(flatten)]
    pub workload: Workload,
    /// Whether the workload has any processes.
    pub populated: bool,
    pub memory: Option<Usage>,
    pub swap_bytes: Option<Bytes>,
    pub cache: Option<Cache>,
    pub cpu: Option<Cpu>,
    /// How often the workload has run into a memory limit that no offline work shares: its own, or
    /// an ancestor's.
    pub limit_hits: Option<u64>,
    pub signals: Signals,
}

/// The node at one moment, as raw totals from which the rules derive rates.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    pub at: Moment,
    /// A count that rises whenever the kernel reclaims because the node, and not one cgroup, is short.
    pub node_reclaim: Option<u64>,
    pub cpu: Option<NodeCpu>,
    /// Disks and partitions, by `MAJOR:MINOR`.
    pub devices: BTreeMap<String, Device>,
    pub workloads: Vec<Sample>,
    /// Whether the node was idle for most of the time since the last snapshot, and has just become active.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ends_rest: bool,
    /// The node's total memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_total_bytes: Option<Bytes>,
    /// The limits that rules have asked for and that could not be set.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed_limits: Vec<(CgroupId, Limit)>,
    /// The online workloads that the operator has named as services, or `None` if none is named.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub named_services: Option<BTreeSet<CgroupId>>,
    /// The online workloads that only keep the node running, such as the kubelet. They answer no
    /// user's requests, so a few long waits for a CPU do them no harm.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub node_daemons: BTreeSet<CgroupId>,
    /// The CPUs, or `None` where offline work cannot safely be confined to some of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_layout: Option<Arc<CpuLayout>>,
    /// The link, or `None` without the `network` probe.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<NodeNetwork>,
}

impl Snapshot {
    /// Whether harm to the workload is grounds for acting on offline work. That is so for all
    /// online work, unless the operator has named the services that matter.
    pub fn is_service(&self, workload: &Workload) -> bool {
        workload.offline.is_none()
            && self.named_services.as_ref().is_none_or(|named| named.contains(&workload.id))
    }

    /// Whether the workload is a service for which even a short delay is harm. Only those lead to a
    /// CPU pool.
    pub fn is_latency_sensitive(&self, workload: &Workload) -> bool {
        self.is_service(workload) && !self.node_daemons.contains(&workload.id)
    }

    /// Whether a limit of this kind could not be set on the workload, whatever its value. A shared
    /// limit has failed if it could not be set on some part of the offline tier.
    pub fn has_failed(&self, workload: CgroupId, limit: &Limit) -> bool {
        let is_its = |id: CgroupId| id == workload || limit.is_shared();
        self.failed_limits.iter().any(|(id, failed)| is_its(*id) && failed.is_like(limit))
    }

    /// Returns a copy of the snapshot with its workloads replaced.
    pub fn with_workloads(&self, workloads: Vec<Sample>) -> Self {
        Self {
            devices: self.devices.clone(),
            failed_limits: self.failed_limits.clone(),
            named_services: self.named_services.clone(),
            node_daemons: self.node_daemons.clone(),
            cpu_layout: self.cpu_layout.clone(),
            network: self.network.clone(),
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
    /// The running total of busy time, summed over all cores.
    pub busy_seconds: f64,
    /// The number of threads that are waiting for IO now, except those held back by an IO limit.
    pub blocked: u32,
}

/// A block device's running totals.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Device {
    /// The time for which the device had requests in flight.
    pub busy_seconds: f64,
    pub transfers: Transfers,
}
