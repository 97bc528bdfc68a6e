//! The agent's state as `levee status` and the metrics show it.

use std::collections::BTreeMap;

use levee_policies::decision::Rule;
use levee_policies::settings::Mode;
use levee_policies::snapshot::Sample;
use serde::{Deserialize, Serialize};

use crate::checkpoint::ActiveTaint;
use crate::probes::ProbeState;
use crate::reflex::Report;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    pub dry_run: bool,
    /// Of the memory rule.
    pub mode: Mode,
    /// Why the node is not protected. `None` when it is.
    pub not_ready: Option<String>,
    pub warnings: Vec<String>,
    pub taints: Vec<ActiveTaint>,
    pub memory: Report,
    pub probes: Vec<ProbeState>,
    pub totals: Totals,
    pub workloads: Vec<Sample>,
}

/// Counts since the agent started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub evictions: BTreeMap<Rule, u64>,
    /// Those that a dry run or an observing rule only reported.
    pub observed_evictions: BTreeMap<Rule, u64>,
    /// Rounds of the control loop, each of which reads every workload.
    pub ticks: u64,
    pub drop_offs: u64,
    pub kernel_oom_kills: u64,
    /// What the probes or the agent had to drop, by kind.
    pub lost: BTreeMap<String, u64>,
}
