//! How the node's CPUs are arranged.

use serde::{Deserialize, Serialize};

use crate::units::{CgroupId, CpuList};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CpuLayout {
    /// The cores that work may be scheduled on, in the order of their first CPUs.
    pub cores: Vec<Core>,
    /// The online workloads that are confined to a few CPUs, each with those CPUs.
    pub dedicated: Vec<(CgroupId, CpuList)>,
}

/// A physical core.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Core {
    /// The core's SMT siblings.
    pub cpus: CpuList,
    /// The first CPU that shares the core's last-level cache, which names its cache domain.
    pub cache: u16,
    pub numa_node: u32,
}

impl CpuLayout {
    pub fn cpus(&self) -> CpuList {
        CpuList::union(self.cores.iter().map(|core| &core.cpus))
    }
}
