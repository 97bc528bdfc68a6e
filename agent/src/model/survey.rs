//! What a platform says of its workloads. The roster is made from the surveys of all platforms.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use levee_policies::capacity::Resources;
use levee_policies::engine::SchedulerSize;
use levee_policies::snapshot::{Limit, OfflinePolicy};
use levee_policies::units::{Bytes, CgroupId, Name};

use super::roster::Member;
use crate::cgroup::Cgroup;
use crate::cgroup::numa::NumaNodes;

#[derive(Default)]
pub struct Survey {
    pub members: Vec<Member>,
    pub roots: Vec<OfflineRoot>,
    /// The cgroups in which a workload may appear, other than the offline roots.
    pub branches: Vec<Arc<Cgroup>>,
    /// Other cgroups in which a new child calls for a new survey.
    pub watched: Vec<Arc<Cgroup>>,
    /// The members that a container runtime sets up before their own program starts.
    pub containers: BTreeSet<CgroupId>,
    /// The subtrees that are this platform's alone.
    pub claimed: Vec<PathBuf>,
    pub thresholds: Vec<(Arc<Cgroup>, Threshold)>,
    /// The host's limits. They belong to the kernel and not to a platform, so discovery adds them.
    pub host_limits: Vec<HostLimit>,
    /// The offline roots below which `levee exec` may start work, whether or not they exist yet.
    pub entrances: Vec<String>,
    /// How much of the offered capacity the platform's scheduler has allocated.
    pub allocated: Option<Resources>,
    /// The capacity that the scheduler would offer without Levee. It is `None` if the scheduler has
    /// no size of its own, and `Some(None)` until that size is known.
    pub configured: Option<Option<Resources>>,
    /// The directories in which the platform's jobs keep their files.
    pub scratch_dirs: Vec<PathBuf>,
    /// The online workloads that the operator has named as services, or `None` if none is named.
    pub named_services: Option<BTreeSet<CgroupId>>,
    /// The online workloads that only keep the node running. No single platform fills it in.
    pub node_daemons: BTreeSet<CgroupId>,
    /// How long each running platform's workloads may stay parked. No single platform fills it in.
    pub longest_parks: Vec<Duration>,
    /// Why the platform cannot yet tell which work is offline.
    pub not_ready: Option<String>,
    /// Cgroups that were declared offline and must not be, with the reason.
    pub refusals: Vec<String>,
    pub warnings: Vec<String>,
}

impl Survey {
    /// Adds another platform's survey. For a field that takes only one value, a value in `self` wins.
    pub(crate) fn merge(&mut self, other: Self) {
        // Every field is named, so that a new one cannot be lost.
        let Self {
            members,
            roots,
            branches,
            watched,
            containers,
            claimed,
            thresholds,
            host_limits,
            entrances,
            allocated,
            configured,
            scratch_dirs,
            named_services,
            node_daemons: _,
            longest_parks: _,
            not_ready,
            refusals,
            warnings,
        } = other;
        self.members.extend(members);
        self.roots.extend(roots);
        self.branches.extend(branches);
        self.watched.extend(watched);
        self.containers.extend(containers);
        self.claimed.extend(claimed);
        self.thresholds.extend(thresholds);
        self.host_limits.extend(host_limits);
        self.entrances.extend(entrances);
        self.scratch_dirs.extend(scratch_dirs);
        if let Some(named) = named_services {
            self.named_services.get_or_insert_default().extend(named);
        }
        self.refusals.extend(refusals);
        self.warnings.extend(warnings);
        self.allocated = self.allocated.or(allocated);
        self.configured = self.configured.or(configured);
        self.not_ready = self.not_ready.take().or(not_ready);
    }

    pub(crate) fn scheduler_size(&self) -> SchedulerSize {
        match self.configured {
            None => SchedulerSize::Absent,
            Some(None) => SchedulerSize::Unknown,
            Some(Some(size)) => SchedulerSize::Known(size),
        }
    }
}

/// How an offline workload is evicted and limited, if its platform has a say in that.
#[derive(Debug)]
pub struct EvictionContract {
    /// How long an urgent eviction waits for the platform's answer.
    pub patience: Duration,
    /// Returns the cgroups below the workload that an eviction kills, or `None` to kill all of it.
    pub parts: fn(&Cgroup) -> Option<Vec<Cgroup>>,
    /// The limit to use when the workload should run at idle priority.
    pub idle: Limit,
    /// The limits that the workload has asked for, and that its platform does not set.
    pub limits: Vec<Limit>,
    /// The directory of the workload's job, relative to a scratch directory.
    pub scratch_dir: Option<Name>,
}

/// A platform's own eviction threshold. The platform evicts when a cgroup's limit, or the node's memory,
/// minus its working set falls too low. Levee keeps a reserve by that measure too, so that it acts first.
#[derive(Clone, Debug)]
pub struct Threshold {
    pub name: Name,
    pub reserve: Bytes,
}

/// A cgroup whose children are offline workloads from the moment that they are created.
#[derive(Clone)]
pub struct OfflineRoot {
    pub cgroup: Arc<Cgroup>,
    /// The most protective policy that any child could have. The probe applies it to a new child
    /// until a scan has found that child.
    pub newborn: OfflinePolicy,
    pub describe: Describe,
    /// Tells whether a cgroup below this root contains workloads, as a nested slice does, and so is
    /// not a workload itself.
    pub is_nested_root: Arc<dyn Fn(&Path) -> bool + Send + Sync>,
    /// Whether there are processes directly in this root. They count as online.
    pub has_strays: bool,
}

/// Gives the policy of an offline root's child from its path, without IO.
pub type Describe = Arc<dyn Fn(&Path) -> Arc<OfflinePolicy> + Send + Sync>;

/// Something that a service can run out of while the host still has memory.
#[derive(Clone, Debug, PartialEq)]
pub enum HostLimit {
    /// The NUMA nodes that a service is bound to.
    Numa(NumaNodes),
    /// The commit limit, under strict overcommit.
    Commit,
}
