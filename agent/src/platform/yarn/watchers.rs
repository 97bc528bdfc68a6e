//! Following the NodeManager, and asking the ResourceManager about each application once.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use levee_policies::capacity::Resources;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::http::Failure;
use super::known::Node;
use super::node_manager::{self, Conf, Container, Info};
use super::replies::Size;
use super::{Shared, plugin};
use crate::platform::remote::Backoff;

/// Bounds `cache_for`, so that adding it to the time cannot overflow.
const LONGEST_CACHING: Duration = Duration::from_secs(365 * 24 * 3600);
/// How often the ages of the cached applications are looked at.
const REVIEW: Duration = Duration::from_secs(1);

/// The NodeManager's latest answers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Seen {
    /// The NodeManager's id, start time and size, or `None` while it does not answer.
    pub info: Option<Info>,
    pub containers: Vec<Container>,
    pub local_dirs: Vec<PathBuf>,
    /// The number of readings so far.
    pub round: u64,
}

impl Seen {
    pub fn allocated(&self) -> Resources {
        let add = |sum: Size, it: &Container| Size {
            memory_mb: sum.memory_mb.saturating_add(it.size.memory_mb),
            vcores: sum.vcores.saturating_add(it.size.vcores),
        };
        self.containers.iter().fold(Size::default(), add).resources()
    }
}

/// The latest attempt of each application that has a container here.
pub type Present = BTreeMap<String, u32>;

pub async fn node_manager(shared: Arc<Shared>) {
    let mut conf = None;
    loop {
        let failure = read(&shared, &mut conf).await.err();
        if failure.is_some() {
            shared.seen.send_if_modified(|seen| seen.info.take().is_some());
        }
        let trouble = failure
            .map(|it| format!("cannot read the NodeManager, so the node is not resized: {it}"));
        shared.troubles.set("node manager", trouble);
        if shared.settings.plugin {
            let failure = plugin::ping(&shared.settings.plugin_socket).await.err();
            let trouble = failure.map(|it| format!("evictions count against their tasks: {it:#}"));
            shared.troubles.set("plug-in", trouble);
        }
        sleep(shared.settings.poll.0).await;
    }
}

/// Polls the NodeManager once. `cached` has its settings, with the start time of the run that they
/// belong to.
async fn read(shared: &Shared, cached: &mut Option<(u64, Conf)>) -> Result<(), Failure> {
    let http = &shared.manager.http;
    let info = node_manager::info(http).await?;
    let conf = match cached.take().filter(|(started, _)| *started == info.started) {
        Some((_, conf)) => conf,
        None => node_manager::conf(http).await?,
    };
    *cached = Some((info.started, conf.clone()));
    shared.known.send_if_modified(|known| {
        let Info { id, started, size } = info.clone();
        // A NodeManager starts at its configured size, but no longer reports that size once it is resized.
        let same_run = known.node.as_ref().filter(|node| node.started == started);
        let first = same_run.map_or(size, |node| node.configured);
        let configured = Size {
            memory_mb: conf.memory_mb.unwrap_or(first.memory_mb),
            vcores: conf.vcores.unwrap_or(first.vcores),
        };
        let node = Node { id, started, configured };
        known.node.replace(node.clone()) != Some(node)
    });
    let containers = node_manager::containers(http).await?;
    shared.seen.send_modify(|seen| {
        *seen = Seen {
            info: Some(info),
            containers,
            local_dirs: conf.local_dirs,
            round: seen.round + 1,
        }
    });
    Ok(())
}

pub async fn applications(shared: Arc<Shared>, mut present: watch::Receiver<Present>) {
    // `asked` has, for each application, the attempt that was asked about and when the answer expires.
    let (mut asked, mut backoff) = (HashMap::<String, (u32, Instant)>::new(), Backoff::default());
    while timeout(REVIEW, present.changed()).await.unwrap_or(Ok(())).is_ok() {
        let (here, now) = (present.borrow_and_update().clone(), Instant::now());
        asked.retain(|_, (_, stale)| now < *stale);
        shared.known.send_if_modified(|known| {
            let is_over =
                |id: &String, _: &mut _| !here.contains_key(id) && !asked.contains_key(id);
            known.applications.extract_if(.., is_over).count() > 0
        });
        let mut due: Vec<_> = here
            .iter()
            .filter(|(id, attempt)| asked.get(*id).is_none_or(|it| it.0 < **attempt))
            .collect();
        // One failure ends the round, so the same application must not always be first.
        fastrand::shuffle(&mut due);
        due.sort_by_key(|(id, _)| shared.known.borrow().applications.contains_key(*id));
        let mut failure = None;
        for (id, attempt) in due {
            let application = match shared.manager.application(id).await {
                Ok(application) => Some(application),
                Err(Failure::Absent(_)) => None,
                Err(other) => {
                    failure = Some(other);
                    break;
                }
            };
            let lifetime = shared
                .settings
                .cache_for
                .0
                .min(LONGEST_CACHING)
                .mul_f64(1.0 + fastrand::f64() / 2.0);
            asked.insert(id.clone(), (*attempt, now + lifetime));
            shared.known.send_if_modified(|known| {
                known.applications.insert(id.clone(), application.clone()) != Some(application)
            });
            shared.outbox.changed.notify_one();
        }
        let trouble = failure.as_ref().map(|it| {
            format!(
                "cannot ask the ResourceManager about applications, and go by what was last \
                 known: {it}"
            )
        });
        shared.troubles.set("applications", trouble);
        match failure {
            Some(_) => backoff.wait().await,
            None => backoff = Backoff::default(),
        }
    }
}
