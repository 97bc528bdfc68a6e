//! A scope: a cgroup that Levee treats as the node, in place of the whole host.

use std::sync::Arc;

use levee_policies::units::{Bytes, Millicores};
use serde::{Deserialize, Serialize};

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
    /// Returns the scope that `root` stands for, or `None` if `root` is the host's root cgroup.
    pub fn of(root: &Arc<Cgroup>, allowance: Allowance) -> Option<Self> {
        root.is_scoped().then(|| Self { cgroup: root.clone(), allowance })
    }

    pub fn has_size(&self) -> bool {
        self.allowance.memory_bytes.or_else(|| self.cgroup.limit()).is_some()
    }
}
