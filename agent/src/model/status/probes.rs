//! The probes, as the status shows them.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Probe {
    Memory,
    Stall,
    Load,
    Disk,
    Oom,
    Network,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mechanism {
    Fentry,
    Kprobe,
    Tracepoint,
    CgroupSkb,
    /// No probe: the kernel's files are polled.
    Files,
}

impl Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Display for Mechanism {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// How one signal is measured.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbeState {
    pub probe: Probe,
    pub mechanism: Mechanism,
    /// Why the signal is read from files instead of a probe.
    pub reason: Option<String>,
}

/// What a probe has cost since it was loaded.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbeCost {
    pub probe: Probe,
    pub runs: u64,
    /// The time spent in the probe, estimated from a sample of its runs.
    pub seconds: f64,
}
