//! Platforms: who owns the workloads. Only a platform's folder knows which workloads are its own.
//!
//! To add one, give it a folder with a [`Descriptor`], a line in [`PLATFORMS`], and a table in the
//! configuration.

pub mod containers;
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
use std::time::Duration;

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

/// Every platform. The host comes first, and gets whatever cgroups the others do not claim.
pub(crate) static PLATFORMS: [Descriptor; 4] =
    [host::DESCRIPTOR, containers::DESCRIPTOR, kubernetes::DESCRIPTOR, yarn::DESCRIPTOR];

/// All that the rest of Levee needs of a kind of platform, whether or not an agent runs.
pub(crate) struct Descriptor {
    /// The platform's name. It also names the platform's checkpoint, and its workloads in recordings.
    pub name: &'static str,
    pub is_enabled: fn(&Config) -> bool,
    pub start: for<'a> fn(&'a Config, &'a StateDir, Outbox) -> Starting<'a>,
    /// Says which work the configuration makes offline, for `levee check`.
    pub describe: fn(&Config) -> Vec<String>,
    /// Looks for what the platform lacks, for `levee doctor`. It changes nothing.
    pub examine: for<'a> fn(&'a Config, &'a Arc<Cgroup>) -> LocalBoxFuture<'a, Vec<Finding>>,
    /// Undoes what an earlier agent has changed beyond this host, and returns a message if there
    /// was anything.
    pub withdraw: fn(&StateDir) -> BoxFuture<'_, Result<Option<String>>>,
    /// Makes the function by which `levee replay` tries the configuration's selectors.
    pub classifier: fn(&Config) -> Classifier,
}

type Starting<'a> = LocalBoxFuture<'a, Result<Box<dyn Platform>>>;

/// A function that gives a recorded workload's policy from its [`Platform::selector_input`], or
/// `None` if the workload is online.
pub(crate) type Classifier = Box<dyn Fn(&Workload, &Value) -> Option<Arc<OfflinePolicy>>>;

/// A platform while the agent runs. No method may wait for anything remote.
pub trait Platform {
    fn configure(&mut self, config: &Config);

    /// Lists the current workloads, except those below `claimed`. A workload that cannot be read
    /// does not affect the others.
    fn survey(&mut self, root: &Arc<Cgroup>, claimed: &[PathBuf]) -> Survey;

    /// Asks the platform to agree to evicting a member that has an [`EvictionContract`]. The answer
    /// comes as a [`PlatformEvent`].
    fn ask(&mut self, _eviction: &Eviction) {}

    /// Tells the platform that the reflex has killed the member, or will at the end of its grace period.
    fn evicted(&mut self, member: &Member, eviction: &Eviction) -> io::Result<()>;

    /// Passes on capacity and taints, and what has been done since the last call.
    fn publish(&mut self, _status: &Status, _records: &[Record]) {}

    /// Returns the data, besides the name, that the platform's selectors match a workload against.
    /// Recordings store it.
    fn selector_input(&self, _workload: CgroupId) -> Option<Value> {
        None
    }

    /// The longest that a workload may stay frozen before the platform would take it for dead.
    fn longest_park(&self) -> Duration {
        Duration::MAX
    }

    /// Whether the node's services are this platform's workloads, so that the host's units only keep
    /// the node running.
    fn runs_the_services(&self) -> bool {
        false
    }

    /// Whether every change to the last survey will come with a cgroup event or with [`Outbox::changed`].
    fn reports_every_change(&self) -> bool {
        false
    }

    /// Whether an operator has paused the node through the platform.
    fn is_paused(&self) -> bool {
        false
    }
}

/// How a platform reaches the control loop.
#[derive(Clone)]
pub struct Outbox {
    /// The platform's events. The channel can be unbounded, since each eviction adds only a few.
    pub news: mpsc::UnboundedSender<PlatformEvent>,
    /// Notified when a survey would find something new.
    pub changed: Arc<Notify>,
}

pub enum PlatformEvent {
    /// The reply to [`Platform::ask`], with the reason if the eviction is refused.
    Answer { workload: CgroupId, refusal: Option<String> },
    /// Something that the platform has done, for the audit log.
    Record(Box<Record>),
}
