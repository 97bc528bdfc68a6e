//! What the CPU, disk and cache rules have in common.
//!
//! Each returns, at every step, all the limits that it wants in force. One that it no longer lists
//! is undone, so a throttle cannot outlive its reason.
//!
//! A queue of short jobs does the same harm as one long job, and each would be gone before a rule
//! had judged it. So while a rule needs a limit, every job that begins gets it too. Such a limit is
//! provisional: it is announced once it holds the job back, and dropped if it never does.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::decision::{Case, Eviction, Figures, Rule};
use crate::snapshot::{Direction, Sample, Workload};
use crate::units::{Bytes, Millicores};

/// A workload whose part is below this share of the largest part is a bystander.
const MATERIAL: f64 = 0.1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Limit {
    /// Run only when no sibling wants to.
    Idle,
    /// The nearest to that for a cgroup whose owner must still be able to write its weight.
    LeastWeight,
    Cpu {
        quota_millicores: Millicores,
    },
    Disk {
        device: String,
        direction: Direction,
        bytes_per_second: Bytes,
    },
    /// On all of its memory: what cannot be reclaimed, and an allowance of cache.
    Cache {
        memory_bytes: Bytes,
    },
    /// What it has requested, which its platform does not enforce.
    Memory {
        memory_bytes: Bytes,
    },
}

impl Limit {
    pub const KINDS: [&str; 5] = ["idle", "cpu", "disk", "cache", "memory"];

    /// Whether it limits the same thing, whatever its value.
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

#[derive(Clone, Debug, PartialEq)]
pub struct Throttle {
    pub workload: Workload,
    pub limit: Limit,
}

/// Something for the audit log. The steps between a throttle's start and its end are not.
#[derive(Clone, Debug)]
pub enum Notice {
    Throttled(Throttle, Case),
    Lifted(Throttle, Lift),
    /// Evictions have not helped, and the rule makes no more.
    NoRelief(Rule, Figures),
    /// The limit has been set, but the workload goes on as if it had not.
    NoEffect(Throttle, Figures),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lift {
    NeedEnded,
    /// To find out whether it is still needed.
    Expired,
    /// It was a trial, and online work did no better under it.
    NoHelp,
    MadeItWorse,
}

#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub throttles: Vec<Throttle>,
    /// For each offline workload that begins before the next step.
    pub for_newborns: Vec<Limit>,
    pub notices: Vec<Notice>,
    pub evictions: Vec<Eviction>,
    /// Online work has just been found harmed, which is a DropOff.
    pub harm: bool,
    /// Evictions have brought no relief, or a limit does not work. That calls for a taint.
    pub unrelieved: bool,
}

/// An offline workload's part in a shortage, in whatever unit the rule measures.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub sample: &'a Sample,
    pub amount: f64,
}

/// The least amount that is not a bystander's.
pub(crate) fn material(amounts: impl Iterator<Item = f64>) -> f64 {
    (amounts.fold(0.0, f64::max) * MATERIAL).max(f64::MIN_POSITIVE)
}

/// Leaves out the bystanders.
pub(crate) fn culprits<'a>(parts: &[Part<'a>]) -> Vec<Part<'a>> {
    let least = material(parts.iter().map(|part| part.amount));
    parts.iter().filter(|part| part.amount >= least).copied().collect()
}
