//! The agent's state as `levee status` and the metrics show it.

mod memory;
mod network;
mod probes;
mod records;

use std::collections::BTreeMap;
use std::sync::Arc;

use levee_policies::admission;
use levee_policies::capacity::{Capacity, Outlook, Resources};
use levee_policies::decision::Rule;
use levee_policies::settings::Mode;
use levee_policies::snapshot::{Inodes, Limit, Snapshot, Volume};
use levee_policies::taints::{Cause, Taint};
use levee_policies::units::Name;
use serde::{Deserialize, Serialize};

use crate::model::audit::Record;
use crate::model::scope::Allowance;

pub(crate) use memory::NODE_POOL;
pub use memory::{BackingOff, ParkedJob, PoolStatus, Report, Worst};
pub use network::NetworkStatus;
pub use probes::{Mechanism, Probe, ProbeCost, ProbeState};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    pub dry_run: bool,
    /// The mode of the memory rule.
    pub mode: Mode,
    pub paused: bool,
    /// Why the node is not protected. `None` when it is.
    pub not_ready: Option<String>,
    pub warnings: Vec<String>,
    /// False if the last reload of the configuration was refused.
    pub config_ok: bool,
    pub taints: Vec<ActiveTaint>,
    pub memory: Report,
    /// The room for new jobs, and the jobs that wait for it. `None` while memory cannot be read.
    #[serde(default)]
    pub admission: Option<admission::Summary>,
    pub capacity: Option<Capacity>,
    /// The forecast and the stranded CPU, or `None` while there is no capacity.
    #[serde(default)]
    pub outlook: Option<Outlook>,
    pub gain: Option<Resources>,
    pub load_per_core: f64,
    pub scratch: Vec<Volume>,
    #[serde(default)]
    pub scratch_inodes: Vec<Inodes>,
    pub disk_heavy_jobs: Vec<Name>,
    pub throttles: Vec<InForce>,
    /// The network rule, or `None` while it is off or has no probe.
    #[serde(default)]
    pub network_allowance: Option<NetworkStatus>,
    /// The number of evictions that the budget still allows.
    pub eviction_budget: usize,
    pub attributes: Attributes,
    /// The cgroup that is treated as the node, if that is not the whole host.
    pub scope: Option<Name>,
    pub allowance: Allowance,
    /// The offline roots below which `levee exec` may start work.
    pub offline_roots: Vec<String>,
    pub probes: Vec<ProbeState>,
    #[serde(default)]
    pub probe_costs: Vec<ProbeCost>,
    pub totals: Totals,
    /// The CPU time that a fixed piece of arithmetic last took.
    #[serde(default)]
    pub reference_seconds: Option<f64>,
    /// The latest audit records, oldest first and without their candidates.
    #[serde(default)]
    pub recent: Vec<Arc<Record>>,
    #[serde(flatten)]
    pub snapshot: Arc<Snapshot>,
    /// The indexes in `snapshot` of the workloads that have series in the metrics.
    #[serde(skip)]
    pub exported: Vec<usize>,
}

impl Status {
    /// Says in a few words whether the agent is guarding the node.
    pub fn state(&self) -> String {
        match &self.not_ready {
            Some(reason) => format!("not ready: {reason}"),
            None if self.paused => "paused by an operator".into(),
            None if self.dry_run => "dry run".into(),
            None => format!("ready, mode {}", self.mode),
        }
    }

    /// The chance that offline work's memory will be reclaimed, as the value of an attribute.
    pub(crate) fn reclaim_chance(&self) -> Option<String> {
        Some(self.outlook?.reclaim_chance()?.to_string())
    }

    /// The attributes and the taints, as a scheduler can match them.
    pub fn labels(&self) -> BTreeMap<String, String> {
        let texts = self.attributes.texts();
        let texts = texts.into_iter().filter_map(|(key, it)| Some((key.into(), label_value(it?))));
        let flags = (Taint::ALL.into_iter())
            .map(|taint| (format!("taint-{taint}"), self.taints.iter().any(|it| it.taint == taint)))
            .chain([("accepts-offline".into(), self.taints.is_empty())]);
        let chance = self.reclaim_chance().map(|chance| ("reclaim-chance".into(), chance));
        let all = texts.chain(chance).chain(flags.map(|(key, is_set)| (key, is_set.to_string())));
        all.filter(|(_, value)| !value.is_empty()).collect()
    }
}

/// Counts since the agent started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub evictions: BTreeMap<Rule, u64>,
    /// The number of evictions that a dry run or an observing rule only reported, by rule.
    pub observed_evictions: BTreeMap<Rule, u64>,
    /// The number of evictions that the budget did not allow.
    pub refused_evictions: u64,
    /// The number of offline workloads that have been seen running.
    pub offline_workloads: u64,
    /// The number of throttles that began, by kind.
    pub throttles: BTreeMap<String, u64>,
    /// The number of times that a job has been parked.
    #[serde(default)]
    pub parks: u64,
    /// The number of rounds of the control loop.
    pub ticks: u64,
    pub drop_offs: u64,
    pub kernel_oom_kills: u64,
    /// The number of kernel OOM kills for which the node, or a shared limit, had run out of memory.
    #[serde(default)]
    pub node_oom_kills: u64,
    /// The number of times that a rule found that evicting would not help.
    #[serde(default)]
    pub no_reliefs: u64,
    /// The number of items that the probes or the agent had to drop, by kind.
    pub lost: BTreeMap<String, u64>,
}

/// Converts text to the closest form that schedulers accept as the value of a label or an attribute.
pub fn label_value(text: &str) -> String {
    const MAX_LABEL: usize = 63;
    let words = text.split(|it: char| !it.is_ascii_alphanumeric() && !"._".contains(it));
    let mut value = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
    value.truncate(MAX_LABEL);
    value.trim_matches(|it: char| !it.is_ascii_alphanumeric()).into()
}

/// A taint that is set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ActiveTaint {
    pub taint: Taint,
    pub cause: Cause,
    /// When the taint was set, in RFC 3339 format.
    pub since: String,
}

/// A limit that Levee has set on a cgroup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InForce {
    pub cgroup: Name,
    #[serde(flatten)]
    pub limit: Limit,
}

/// The node's attributes, by which schedulers and fleet queries group nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    pub cpuarch: String,
    pub cpumodel: Option<Name>,
    /// The kind of the node's disks: `nvme`, `ssd`, `hdd` or `mixed`.
    pub disktype: Option<String>,
    pub lifecycle: Option<Name>,
    pub cpuperf: Option<Name>,
}

impl Attributes {
    /// Returns the name and the value of each attribute.
    pub fn texts(&self) -> [(&'static str, Option<&str>); 5] {
        [
            ("cpuarch", Some(self.cpuarch.as_str())),
            ("cpumodel", self.cpumodel.as_ref().map(Name::as_str)),
            ("disktype", self.disktype.as_deref()),
            ("lifecycle", self.lifecycle.as_ref().map(Name::as_str)),
            ("cpuperf", self.cpuperf.as_ref().map(Name::as_str)),
        ]
    }
}
