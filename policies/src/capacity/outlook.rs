//! What capacity tells a scheduler besides the offer: what is expected, and what goes to waste.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::forecast::Expected;
use super::{Input, Use};
use crate::units::{Millicores, Quantity};

/// Offline work that uses less CPU than this says too little about the memory that a core needs.
const LEAST_CORES: f64 = 0.1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outlook {
    /// The forecasts, which are `None` under other models and until enough is known.
    pub cpu: Option<Expected>,
    pub memory: Option<Expected>,
    /// The idle CPU that more offline work could not use, because memory would run out first.
    pub stranded_millicores: Millicores,
}

/// A chance in steps that are coarse enough for a node's label.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Chance {
    Low,
    Medium,
    High,
}

impl Display for Chance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Outlook {
    /// The chance that memory will be reclaimed, which costs a job far more than losing CPU does.
    pub fn reclaim_chance(&self) -> Option<Chance> {
        Some(match self.memory?.reclaim_chance {
            ..0.02 => Chance::Low,
            ..0.2 => Chance::Medium,
            _ => Chance::High,
        })
    }
}

/// New work is assumed to need as much memory for each core as the offline work that runs, or
/// else as the node has.
pub(super) fn stranded_cpu(input: &Input<'_>, cpu: Use, memory: Use) -> Millicores {
    let (cores, bytes) =
        (input.physical.cpu_millicores.value(), input.physical.memory_bytes.value());
    let bytes_per_core =
        if cpu.offline >= LEAST_CORES { memory.offline / cpu.offline } else { bytes / cores };
    let spare_bytes = (bytes - input.reserve.value() - memory.node).max(0.0);
    Millicores::of_cores((cores - cpu.node - spare_bytes / bytes_per_core.max(1.0)).max(0.0))
}
