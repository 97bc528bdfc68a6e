//! Platforms: who owns the workloads. Only a platform's folder knows which workloads are its own.
//!
//! To add one, give it a folder with a [`Descriptor`], a line in [`PLATFORMS`], and a table in the
//! configuration.

pub mod host;
pub mod kubernetes;
mod remote;
mod set;
mod vital;
mod walk;
pub mod yarn;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use futures_util::future::{BoxFuture, LocalBoxFuture};
use levee_policies::decision::Eviction;
use levee_policies::snapshot::{OfflinePolicy, Workload};
use levee_policies::units::CgroupId;
use serde_json::Value;
use tokio::sync::{Notify, mpsc};

use crate::cgroup::Cgroup;
use crate::model::audit::Record;
use crate::model::config::Config;
use crate::model::finding::Finding;
use crate::model::roster::Member;
use crate::model::status::Status;
use crate::sys::state_dir::StateDir;

pub use crate::compat::in_platform::*;
pub use crate::model::survey::Survey;
pub use set::Platforms;
pub(crate) use set::withdraw_in_time;

/// The host is the first. It has whatever the others leave.
pub(crate) static PLATFORMS: [Descriptor; 3] =
    [host::DESCRIPTOR, kubernetes::DESCRIPTOR, yarn::DESCRIPTOR];

/// All that the rest of Levee needs of a kind of platform, whether or not an agent runs.
pub(crate) struct Descriptor {
    /// Also names its checkpoint, and its workloads in recordings.
    pub name: &'static str,
    pub is_enabled: fn(&Config) -> bool,
    pub start: for<'a> fn(&'a Config, &'a StateDir, Outbox) -> Starting<'a>,
    /// Says which work the configuration makes offline, for `levee check`.
    pub describe: fn(&Config) -> Vec<String>,
    /// Looks for what the platform lacks, for `levee doctor`. It changes nothing.
    pub examine: for<'a> fn(&'a Config, &'a Arc<Cgroup>) -> LocalBoxFuture<'a, Vec<Finding>>,
    /// Undoes what an earlier agent has changed beyond this host, and says so if there was anything.
    pub withdraw: fn(&StateDir) -> BoxFuture<'_, Result<Option<String>>>,
    /// Makes the function by which `levee replay` tries the configuration's selectors.
    pub classifier: fn(&Config) -> Classifier,
}

type Starting<'a> = LocalBoxFuture<'a, Result<Box<dyn Platform>>>;

/// Gives a recorded workload's policy, or `None` if it is online, from [`Platform::selector_input`].
pub(crate) type Classifier = Box<dyn Fn(&Workload, &Value) -> Option<Arc<OfflinePolicy>>>;

/// A platform while the agent runs. No method may wait for anything remote.
pub trait Platform {
    fn configure(&mut self, config: &Config);

    /// Lists the workloads as they are now, other than those below `claimed`. One that cannot be
    /// read affects no other.
    fn survey(&mut self, root: &Arc<Cgroup>, claimed: &[PathBuf]) -> Survey;

    /// Puts an eviction to the owner of a member that has [`EvictionContract`]. The answer comes as [`PlatformEvent`].
    fn ask(&mut self, _eviction: &Eviction) {}

    /// The reflex has killed the member, or will at the end of its grace.
    fn evicted(&mut self, member: &Member, eviction: &Eviction) -> io::Result<()>;

    /// Passes on capacity and taints, and what has been done since the last call.
    fn publish(&mut self, _status: &Status, _records: &[Record]) {}

    /// What its selectors go by for one of its workloads, beside the name. Recordings keep it.
    fn selector_input(&self, _workload: CgroupId) -> Option<Value> {
        None
    }

    /// An operator has paused the node through the platform.
    fn is_paused(&self) -> bool {
        false
    }
}

/// How a platform reaches the control loop.
#[derive(Clone)]
pub struct Outbox {
    /// It has only a few messages for each eviction.
    pub news: mpsc::UnboundedSender<PlatformEvent>,
    /// A survey would now find something new.
    pub changed: Arc<Notify>,
}

pub enum PlatformEvent {
    /// To [`Platform::ask`], with the reason if the workload may not go.
    Answer { workload: CgroupId, refusal: Option<String> },
    /// Something that the platform has done, for the audit log.
    Record(Box<Record>),
}
