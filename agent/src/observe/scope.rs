//! One cgroup as the node: its limits, or the host's allowance if that is less, are the node's size.

use levee_policies::snapshot::NodeCpu;
use levee_policies::units::{Bytes, Millicores};

use super::node::NodeMemory;
use crate::model::scope::Scope;

impl Scope {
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
            // The kernel counts blocked threads only for the whole host.
            blocked: 0,
        })
    }

    /// Returns a count that rises whenever the scope's own limit makes the kernel reclaim.
    pub fn reclaims(&self) -> u64 {
        self.cgroup.own_limit_hits()
    }
}
