//! The limits that Levee can put on a cgroup.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::Direction;
use crate::units::{Bytes, Millicores};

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
}

impl Limit {
    pub const KINDS: [&str; 5] = ["idle", "cpu", "disk", "cache", "memory"];

    /// Whether the two limits apply to the same thing, whatever their values.
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (
                Self::Disk { device, direction, .. },
                Self::Disk { device: its, direction: way, .. },
            ) => (device, direction) == (its, way),
            _ => self.kind() == other.kind(),
        }
    }

    pub fn kind(&self) -> &'static str {
        let [idle, cpu, disk, cache, memory] = Self::KINDS;
        match self {
            Self::Idle | Self::LeastWeight => idle,
            Self::Cpu { .. } => cpu,
            Self::Disk { .. } => disk,
            Self::Cache { .. } => cache,
            Self::Memory { .. } => memory,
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
        }
    }
}
