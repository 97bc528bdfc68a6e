//! One cgroup as the node: its limits, or the host's allowance if that is less, are the node's size.

use std::sync::Arc;

use levee_policies::snapshot::NodeCpu;
use levee_policies::units::{Bytes, Millicores};
use serde::{Deserialize, Serialize};

use super::node::NodeMemory;
use crate::cgroup::Cgroup;

/// What the host lets a scope use at present.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Allowance {
    pub cpu_millicores: Option<Millicores>,
    pub memory_bytes: Option<Bytes>,
}

impl std::fmt::Display for Allowance {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let cpu = self.cpu_millicores.map_or("all of its CPU".into(), |it| it.to_string());
        let memory = self.memory_bytes.map_or("all of its memory".into(), |it| it.to_string());
        write!(f, "{cpu} and {memory}")
    }
}

#[derive(Clone)]
pub struct Scope {
    pub cgroup: Arc<Cgroup>,
    pub allowance: Allowance,
}

impl Scope {
    /// `None` if `root` is the host's.
    pub fn of(root: &Arc<Cgroup>, allowance: Allowance) -> Option<Self> {
        root.is_scoped().then(|| Self { cgroup: root.clone(), allowance })
    }

    pub fn has_size(&self) -> bool {
        self.allowance.memory_bytes.or_else(|| self.cgroup.limit()).is_some()
    }

    pub fn memory(&self, host: NodeMemory) -> Option<NodeMemory> {
        let limits = [self.cgroup.limit(), self.allowance.memory_bytes];
        let total = limits.into_iter().flatten().fold(host.total, Bytes::min);
        let pinned = self.cgroup.charged_usage()?.total();
        let free = total - self.cgroup.charged()?;
        Some(NodeMemory {
            total,
            available: total - pinned,
            free,
            unused: Bytes::ZERO,
            pinned,
            excess: pinned - total,
            ..host
        })
    }

    pub fn cpu(&self, host: NodeCpu) -> Option<NodeCpu> {
        let limits = [self.cgroup.cores(), self.allowance.cpu_millicores.map(Millicores::cores)];
        Some(NodeCpu {
            cores: limits.into_iter().flatten().fold(host.cores, f64::min),
            busy_seconds: self.cgroup.counter("cpu.stat", "usage_usec")? as f64 / 1e6,
            // The kernel counts these only for the whole host.
            blocked: 0,
        })
    }

    /// Rises whenever its own limit makes the kernel reclaim.
    pub fn reclaims(&self) -> u64 {
        self.cgroup.own_limit_hits()
    }
}
