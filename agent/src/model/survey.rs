//! What a platform says of its workloads. The roster is made from the surveys of all platforms.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use levee_policies::capacity::Resources;
use levee_policies::engine::SchedulerSize;
use levee_policies::snapshot::{Limit, OfflinePolicy};
use levee_policies::units::{Bytes, Name};

use super::roster::Member;
use crate::cgroup::Cgroup;
use crate::cgroup::numa::NumaNodes;

#[derive(Default)]
pub struct Survey {
    pub members: Vec<Member>,
    pub roots: Vec<OfflineRoot>,
    /// The cgroups in which a workload may appear, other than the offline roots.
    pub branches: Vec<Arc<Cgroup>>,
    /// The subtrees that are this platform's alone.
    pub claimed: Vec<PathBuf>,
    pub thresholds: Vec<(Arc<Cgroup>, Threshold)>,
    /// They are the kernel's and no platform's, so discovery adds them.
    pub host_limits: Vec<HostLimit>,
    /// The offline roots below which `levee exec` may start work, whether or not they exist yet.
    pub entrances: Vec<String>,
    /// What a scheduler has given out of the capacity that it is offered.
    pub allocated: Option<Resources>,
    /// What it would offer without Levee, if it has a size of its own: `None` until that is known.
    pub configured: Option<Option<Resources>>,
    /// Where its jobs keep their files.
    pub scratch_dirs: Vec<PathBuf>,
    /// Why the platform's offline work cannot be told yet.
    pub not_ready: Option<String>,
    /// Cgroups that were declared offline and must not be, with the reason.
    pub refusals: Vec<String>,
    pub warnings: Vec<String>,
}

impl Survey {
    /// Adds another platform's survey. Where only one may say a thing, this one's word holds.
    pub(crate) fn merge(&mut self, other: Self) {
        // Every field is named, so that a new one cannot be lost.
        let Self {
            members,
            roots,
            branches,
            claimed,
            thresholds,
            host_limits,
            entrances,
            allocated,
            configured,
            scratch_dirs,
            not_ready,
            refusals,
            warnings,
        } = other;
        self.members.extend(members);
        self.roots.extend(roots);
        self.branches.extend(branches);
        self.claimed.extend(claimed);
        self.thresholds.extend(thresholds);
        self.host_limits.extend(host_limits);
        self.entrances.extend(entrances);
        self.scratch_dirs.extend(scratch_dirs);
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

/// How an offline workload is treated if its platform has a say.
#[derive(Debug)]
pub struct EvictionContract {
    /// How long an urgent eviction waits for the platform's answer.
    pub patience: Duration,
    /// The cgroups below it that a kill ends. `None` for the whole.
    pub parts: fn(&Cgroup) -> Option<Vec<Cgroup>>,
    /// What stands for idle priority.
    pub idle: Limit,
    /// Those that it has asked for, and that its platform does not set.
    pub limits: Vec<Limit>,
    /// Its job's directory, below a scratch directory.
    pub scratch_dir: Option<Name>,
}

/// A platform evicts by itself when a cgroup's limit, or the node's memory, less its working set
/// is small. Levee keeps a reserve of that measure too, so that it acts first.
#[derive(Clone, Debug)]
pub struct Threshold {
    pub name: Name,
    pub reserve: Bytes,
}

/// A cgroup whose children are offline workloads from birth.
#[derive(Clone)]
pub struct OfflineRoot {
    pub cgroup: Arc<Cgroup>,
    /// The most careful treatment that any child could be due. The probe uses it until the child
    /// has been seen.
    pub newborn: OfflinePolicy,
    pub describe: Describe,
    /// Whether a cgroup below it holds workloads, as a nested slice does, and so is not one itself.
    pub is_nested_root: Arc<dyn Fn(&Path) -> bool + Send + Sync>,
    /// It has processes of its own, which are online.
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
