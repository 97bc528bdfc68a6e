//! The limits that Levee can put on a cgroup, or on all offline work together.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::{Direction, NetworkAllowance, NetworkDirection};
use crate::units::{Bytes, CpuList, Millicores};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Limit {
    /// Idle priority: the cgroup runs only when no sibling wants to.
    Idle,
    /// The lowest CPU weight. It stands in for idle priority where the cgroup's owner must still be
    /// able to write its weight.
    LeastWeight,
    Cpu {
        quota_millicores: Millicores,
    },
    Disk {
        device: String,
        direction: Direction,
        bytes_per_second: Bytes,
    },
    /// A cap on all of the cgroup's memory, set to what cannot be reclaimed plus an allowance of
    /// page cache.
    Cache {
        memory_bytes: Bytes,
    },
    /// A cap at the memory that the workload has requested, where its platform does not enforce that.
    Memory {
        memory_bytes: Bytes,
    },
    /// The pool of CPUs that all offline work is confined to.
    CpuPool {
        cpus: CpuList,
    },
    Network(NetworkAllowance),
}

impl Limit {
    pub const KINDS: [&str; 7] = ["idle", "cpu", "disk", "cache", "memory", "cpu-pool", "network"];

    /// Whether all offline workloads share the one limit.
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::CpuPool { .. } | Self::Network(_))
    }

    /// Whether the two limits apply to the same thing, whatever their values.
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (
                Self::Disk { device, direction, .. },
                Self::Disk { device: its, direction: way, .. },
            ) => (device, direction) == (its, way),
            (Self::Network(own), Self::Network(other)) => own.direction == other.direction,
            _ => self.kind() == other.kind(),
        }
    }

    pub fn kind(&self) -> &'static str {
        let [idle, cpu, disk, cache, memory, cpu_pool, network] = Self::KINDS;
        match self {
            Self::Idle | Self::LeastWeight => idle,
            Self::Cpu { .. } => cpu,
            Self::Disk { .. } => disk,
            Self::Cache { .. } => cache,
            Self::Memory { .. } => memory,
            Self::CpuPool { .. } => cpu_pool,
            Self::Network(_) => network,
        }
    }
}

impl Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Idle => f.write_str("idle priority"),
            Self::LeastWeight => f.write_str("the least CPU weight"),
            Self::Memory { memory_bytes } => write!(f, "{memory_bytes} of memory"),
            Self::Cpu { quota_millicores } => write!(f, "{quota_millicores} of CPU"),
            Self::Disk { device, direction, bytes_per_second } => {
                write!(f, "{bytes_per_second} a second of {direction}s on {device}")
            }
            Self::Cache { memory_bytes } => write!(f, "{memory_bytes} of memory with its cache"),
            Self::CpuPool { cpus } if cpus.len() == 1 => write!(f, "CPU {cpus}"),
            Self::CpuPool { cpus } => write!(f, "CPUs {cpus}"),
            Self::Network(NetworkAllowance { direction, bits_per_second, .. }) => match direction {
                NetworkDirection::Egress => write!(f, "{bits_per_second} of outgoing traffic"),
                NetworkDirection::Ingress => write!(f, "{bits_per_second} of incoming traffic"),
            },
        }
    }
}
