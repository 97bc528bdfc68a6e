//! Platforms: who owns the workloads. Nothing outside a platform's folder knows which one it is.

pub mod host;

use std::io;
use std::path::Path;
use std::sync::Arc;

use levee_policies::snapshot::Traits;

use crate::cgroup::Cgroup;
use crate::roster::Member;

pub trait Platform {
    /// Lists the workloads as they are now. One that cannot be read affects no other.
    fn survey(&mut self, root: &Arc<Cgroup>) -> Survey;

    /// Begins a graceful eviction. The reflex kills whatever is left at the deadline.
    fn ask_to_leave(&self, member: &Member) -> io::Result<()>;
}

#[derive(Default)]
pub struct Survey {
    pub members: Vec<Member>,
    pub roots: Vec<OfflineRoot>,
    /// The cgroups in which a workload may appear, other than the offline roots.
    pub branches: Vec<Arc<Cgroup>>,
    /// The offline roots below which `levee exec` may start work, whether or not they exist yet.
    pub entrances: Vec<String>,
    /// Cgroups that were declared offline and must not be, with the reason.
    pub refusals: Vec<String>,
    pub warnings: Vec<String>,
}

/// A cgroup whose children are offline workloads from birth.
#[derive(Clone)]
pub struct OfflineRoot {
    pub cgroup: Arc<Cgroup>,
    /// The most careful treatment that any child could be due. The probe uses it until the child
    /// has been seen.
    pub newborn: Traits,
    pub describe: Describe,
    /// It has processes of its own, which are online.
    pub has_strays: bool,
}

/// Gives the traits of an offline root's child from its path, without IO.
pub type Describe = Arc<dyn Fn(&Path) -> Arc<Traits> + Send + Sync>;
