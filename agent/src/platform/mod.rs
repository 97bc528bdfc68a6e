//! Platforms: who owns the workloads. Only a platform's folder knows which workloads are its own.

pub mod host;
pub mod kubernetes;
mod remote;
mod set;
pub mod yarn;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use levee_policies::capacity::Resources;
use levee_policies::decision::Eviction;
use levee_policies::snapshot::Traits;
use levee_policies::throttle::Limit;
use levee_policies::units::{Bytes, CgroupId, Name};
use procfs::process::Process;
use tokio::sync::{Notify, mpsc};

use crate::audit::Record;
use crate::cgroup::Cgroup;
use crate::config::Config;
use crate::roster::{HostLimit, Member};
use crate::status::Status;

pub use set::Platforms;

/// No method may wait for anything remote.
pub trait Platform {
    fn configure(&mut self, config: &Config);

    /// Lists the workloads as they are now, other than those below `claimed`. One that cannot be
    /// read affects no other.
    fn survey(&mut self, root: &Arc<Cgroup>, claimed: &[PathBuf]) -> Survey;

    /// Puts an eviction to the owner of a member that has [`Terms`]. The answer comes as [`News`].
    fn ask(&mut self, _eviction: &Eviction) {}

    /// The reflex has killed the member, or will at the end of its grace.
    fn evicted(&mut self, member: &Member, eviction: &Eviction) -> io::Result<()>;

    /// Passes on capacity and taints, and what has been done since the last call.
    fn publish(&mut self, _status: &Status, _records: &[Record]) {}

    /// An operator has paused the node through the platform.
    fn is_paused(&self) -> bool {
        false
    }
}

/// How a platform reaches the control loop.
#[derive(Clone)]
pub struct Outbox {
    /// It has only a few messages for each eviction.
    pub news: mpsc::UnboundedSender<News>,
    /// A survey would now find something new.
    pub changed: Arc<Notify>,
}

pub enum News {
    /// To [`Platform::ask`], with the reason if the workload may not go.
    Answer { workload: CgroupId, refusal: Option<String> },
    /// Something that the platform has done, for the audit log.
    Record(Box<Record>),
}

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

/// How an offline workload is treated if its platform has a say.
#[derive(Debug)]
pub struct Terms {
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
    pub newborn: Traits,
    pub describe: Describe,
    /// Whether a cgroup below it holds workloads, as a nested slice does, and so is not one itself.
    pub is_nested_root: Arc<dyn Fn(&Path) -> bool + Send + Sync>,
    /// It has processes of its own, which are online.
    pub has_strays: bool,
}

/// Gives the traits of an offline root's child from its path, without IO.
pub type Describe = Arc<dyn Fn(&Path) -> Arc<Traits> + Send + Sync>;

/// The cgroups that must stay online, and what each holds.
fn vital_cgroups(root: &Cgroup) -> Vec<(PathBuf, &'static str)> {
    let home = |process: procfs::ProcResult<Process>| root.home_of(&process.ok()?);
    let homes = [(home(Process::myself()), "Levee itself"), (home(Process::new(1)), "PID 1")];
    homes.into_iter().filter_map(|(path, who)| Some((path?, who))).collect()
}

/// What a cgroup holds of those, if anything.
fn vital_within<'a>(vital: &[(PathBuf, &'a str)], cgroup: &Cgroup) -> Option<&'a str> {
    vital.iter().find(|(home, _)| home.starts_with(cgroup.path())).map(|(_, who)| *who)
}

/// The nearest text that schedulers accept as the value of a label or an attribute.
pub fn label_value(text: &str) -> String {
    const MAX_LABEL: usize = 63;
    let words = text.split(|it: char| !it.is_ascii_alphanumeric() && !"._".contains(it));
    let mut value = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
    value.truncate(MAX_LABEL);
    value.trim_matches(|it: char| !it.is_ascii_alphanumeric()).into()
}
