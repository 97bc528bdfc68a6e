//! One guarded pool of memory: the node's, or a shared limit's.

use std::path::Path;

use levee_common::NODE_LINE;
use levee_policies::settings;
use levee_policies::snapshot::Pool;
use levee_policies::units::{Headroom, Name};
use levee_policies::{drop_off, memory};

use super::credit::SpendingHistory;
use crate::flight::PoolKind;
use crate::roster::SharedLimit;
use crate::sense::node::NodeMemory;

pub const NODE: &str = "node";

pub struct Guarded {
    /// `None` for the node.
    pub limit: Option<SharedLimit>,
    pub name: Name,
    pub memory: memory::State,
    pub drop_off: drop_off::State,
    pub dropping_off: bool,
    pub crowded: bool,
    pub spending: SpendingHistory,
    /// The latest grant. `None` while the pool cannot be read.
    pub credit: Option<Headroom>,
}

impl Guarded {
    pub fn new(limit: Option<SharedLimit>) -> Self {
        let name = limit.as_ref().map_or(Name::new(NODE), SharedLimit::name);
        Self {
            limit,
            name,
            memory: memory::State::default(),
            drop_off: drop_off::State::default(),
            dropping_off: false,
            crowded: false,
            spending: SpendingHistory::default(),
            credit: None,
        }
    }

    pub fn line(&self) -> u32 {
        self.limit.as_ref().map_or(NODE_LINE, |limit| limit.line)
    }

    /// It stands for a platform's own threshold, and so counts page cache that is in use.
    pub fn is_threshold(&self) -> bool {
        self.limit.as_ref().is_some_and(|limit| limit.threshold.is_some())
    }

    pub fn kind(&self) -> PoolKind {
        match self.limit {
            None => PoolKind::Node,
            Some(_) if self.is_threshold() => PoolKind::Threshold,
            Some(_) => PoolKind::Limit,
        }
    }

    /// Every cgroup that draws on the pool lies below this path.
    pub fn path(&self) -> &Path {
        self.limit.as_ref().map_or(Path::new(""), |limit| limit.cgroup.path())
    }

    pub fn measure(&self, node: Option<NodeMemory>, settings: &settings::Memory) -> Option<Pool> {
        let (total_bytes, available_bytes, reserve_bytes) = match &self.limit {
            None => {
                (node?.total, node?.available, settings.node_reserve(node?.total) + node?.excess)
            }
            Some(SharedLimit { cgroup, threshold: Some(threshold), .. }) => {
                let (total, used) = match cgroup.path().parent() {
                    None => (node?.total, node?.working_set),
                    Some(_) => (cgroup.limit()?, cgroup.working_set()?),
                };
                (total, total - used, threshold.reserve)
            }
            Some(SharedLimit { cgroup, .. }) => {
                let limit = cgroup.limit()?;
                (limit, limit - cgroup.charged_usage()?.total(), settings.shared_reserve(limit))
            }
        };
        Some(Pool { name: self.name.clone(), total_bytes, available_bytes, reserve_bytes })
    }
}
