//! One guarded pool of memory: the node's, or a shared limit's.

use std::path::Path;

use levee_common::NODE_LINE;
use levee_policies::memory::{self, available, drop_off};
use levee_policies::settings;
use levee_policies::snapshot::Pool;
use levee_policies::units::{Bytes, Headroom, Name};

use super::credit::SpendingHistory;
use crate::cgroup::ProtectedCache;
use crate::model::roster::SharedLimit;
use crate::model::status::NODE_POOL;
use crate::model::survey::HostLimit;
use crate::observe::host::{HostMemory, HostSensor};
use crate::observe::node::NodeMemory;
use crate::record::flight::PoolKind;

pub struct PoolState {
    /// The limit that defines the pool, or `None` for the node's own pool.
    pub limit: Option<SharedLimit>,
    pub name: Name,
    pub memory: memory::State,
    pub drop_off: drop_off::State,
    pub dropping_off: bool,
    pub crowded: bool,
    pub spending: SpendingHistory,
    /// The protected page cache below the limited cgroup. The node's is part of each [`Reading`].
    protected: ProtectedCache,
    /// The credit that was last granted, or `None` while the pool cannot be read.
    pub credit: Option<Headroom>,
    /// The headroom at the last pass, or `None` while the pool cannot be read.
    pub headroom: Option<Headroom>,
    /// How far ahead of the reserve the line lay when credit was last granted.
    pub advance: Bytes,
}

/// The node's memory, as one pass has read it.
#[derive(Clone, Copy)]
pub struct Reading {
    pub host: HostMemory,
    /// The host's memory, or the scope's.
    pub node: NodeMemory,
    /// The part of the node's page cache that `memory.min` protects.
    pub protected: Bytes,
}

/// A pool's memory, as one pass has measured it.
pub struct Measurement {
    pub pool: Pool,
    /// The pinned memory, which the probe tracks. It is set only for the node and for NUMA nodes.
    pub pinned: Bytes,
    /// The protected page cache, which has not been counted as available.
    pub protected: Bytes,
}

impl PoolState {
    pub fn new(limit: Option<SharedLimit>) -> Self {
        let name = limit.as_ref().map_or(Name::new(NODE_POOL), SharedLimit::name);
        Self {
            limit,
            name,
            memory: memory::State::default(),
            drop_off: drop_off::State::default(),
            dropping_off: false,
            crowded: false,
            spending: SpendingHistory::default(),
            protected: ProtectedCache::default(),
            credit: None,
            headroom: None,
            advance: Bytes::ZERO,
        }
    }

    pub fn line(&self) -> u32 {
        self.limit.as_ref().map_or(NODE_LINE, |limit| limit.line)
    }

    pub fn kind(&self) -> PoolKind {
        match &self.limit {
            None => PoolKind::Node,
            Some(SharedLimit { threshold: Some(_), .. }) => PoolKind::Threshold,
            Some(SharedLimit { host_limit: Some(HostLimit::Numa(_)), .. }) => PoolKind::Numa,
            Some(SharedLimit { host_limit: Some(HostLimit::Commit), .. }) => PoolKind::Commit,
            Some(_) => PoolKind::Limit,
        }
    }

    /// Returns the pool's NUMA nodes, which are none unless it is a NUMA pool.
    pub fn numa_nodes(&self) -> &[u32] {
        match self.limit.as_ref().and_then(|limit| limit.host_limit.as_ref()) {
            Some(HostLimit::Numa(nodes)) => &nodes.0,
            _ => &[],
        }
    }

    /// Returns the path below which lies every cgroup that draws on the pool.
    pub fn path(&self) -> &Path {
        self.limit.as_ref().map_or(Path::new(""), |limit| limit.cgroup.path())
    }

    /// Whether the pool is still at its line, so that held work must stay held.
    pub fn is_short(&self) -> bool {
        self.credit.is_some_and(|credit| credit.surplus() <= self.advance)
    }

    pub fn measure(
        &mut self,
        reading: Option<&Reading>,
        sensor: &mut HostSensor,
        settings: &settings::Memory,
    ) -> Option<Measurement> {
        let (mut pinned, mut protected) = (Bytes::ZERO, Bytes::ZERO);
        let (total_bytes, available, reserve_bytes) = match &self.limit {
            None => {
                let node = reading?.node;
                (pinned, protected) = (node.pinned, reading?.protected);
                (node.total, node.available, settings.node_reserve(node.total) + node.excess)
            }
            Some(SharedLimit { cgroup, threshold: Some(threshold), .. }) => {
                let (total, used) = match cgroup.path().parent() {
                    // The kubelet counts the hugepage pool as part of the node.
                    None => (
                        reading?.node.total + reading?.host.info.hugetlb,
                        reading?.node.working_set,
                    ),
                    Some(_) => (cgroup.limit()?, cgroup.working_set()?),
                };
                (total, total - used, threshold.reserve)
            }
            Some(SharedLimit { host_limit: Some(HostLimit::Numa(nodes)), .. }) => {
                let host = &reading?.host;
                let (part, cache) = sensor.read_numa(nodes, host)?;
                let share_of_cache = cache.0 as f64 / host.info.cache.0.max(1) as f64;
                (pinned, protected) = (part.pinned, reading?.protected.times(share_of_cache));
                let host_reserve = settings.node_reserve(host.node.total);
                (
                    part.total,
                    part.available,
                    available::numa_reserve(host_reserve, host.node.total, part.total),
                )
            }
            Some(SharedLimit { host_limit: Some(HostLimit::Commit), .. }) => {
                let commit = reading?.host.info.commit;
                let excess = commit.committed - commit.limit;
                (commit.limit, commit.room(), settings.shared_reserve(commit.limit) + excess)
            }
            Some(SharedLimit { cgroup, .. }) => {
                let limit = cgroup.limit()?;
                protected = self.protected.refresh(cgroup, false);
                (limit, limit - cgroup.charged_usage()?.total(), settings.shared_reserve(limit))
            }
        };
        let (name, available_bytes) = (self.name.clone(), available - protected);
        Some(Measurement {
            pool: Pool { name, total_bytes, available_bytes, reserve_bytes },
            pinned,
            protected,
        })
    }
}
