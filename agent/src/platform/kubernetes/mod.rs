//! The Kubernetes platform. Each pod is a workload, found by its UID in the kubelet's cgroups.
//!
//! Tasks on the control loop's runtime talk to the API server. The platform's methods only read what those
//! tasks have learned and queue work for them, so protection never waits for the API server.

mod api;
pub mod class;
mod events;
mod evict;
pub mod known;
pub mod layout;
pub mod node;
pub mod objects;
pub mod pod;
mod publisher;
pub mod survey;
mod uninstall;
mod watchers;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use std::{env, io};

use anyhow::{Context, Result};
use levee_policies::decision::Eviction;
use levee_policies::settings::Mode;
use levee_policies::units::CgroupId;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{mpsc, watch};

use self::api::Shared;
use self::known::Known;
use self::node::Wanted;
use self::pod::Pod;
use self::survey::Surveyor;
use super::remote::{Troubles, keep_stored, restore, update};
use super::vital::vital_cgroups;
use super::{Descriptor, Outbox, Platform, PlatformEvent, Survey};
use crate::cgroup::Cgroup;
use crate::model::audit::{Action, Record};
use crate::model::config::Config;
use crate::model::roster::Member;
use crate::model::status::Status;
use crate::sys::state_dir::StateDir;

pub use crate::model::config::kubernetes::{Effect, Settings};
pub use uninstall::uninstall;

pub const NAME: &str = "kubernetes";
/// The most Events that are queued while the API server is unreachable. Any more are dropped.
const EVENT_BACKLOG: usize = 256;
const UNHEARD: &str = "the API server has yet to list the pods, so their last known classes hold";
/// How long after the start there is no warning that the pods have yet to be listed.
const FIRST_MOMENTS: Duration = Duration::from_secs(5);

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    name: NAME,
    is_enabled: |config| config.kubernetes.enabled,
    start: |config, dir, outbox| {
        Box::pin(async { Ok(Box::new(Kubernetes::start(config, dir, outbox).await?) as _) })
    },
    describe: |config| config.kubernetes.describe(),
    examine: |_, _| Box::pin(async { Vec::new() }),
    // A node's taints and resources last until `levee uninstall --kubernetes`.
    withdraw: |_| Box::pin(async { Ok(None) }),
    classifier: |config| {
        let settings = config.kubernetes.clone();
        Box::new(move |_, pod| {
            class::classify(&Pod::deserialize(pod).ok()?, &settings).ok()?.map(Arc::new)
        })
    },
};

pub struct Kubernetes {
    shared: Arc<Shared>,
    surveyor: Surveyor,
    wanted: watch::Sender<Option<Wanted>>,
    events: mpsc::Sender<Value>,
    began: Instant,
}

impl Kubernetes {
    /// Starts the platform from its checkpoint, without waiting for the API server.
    pub async fn start(config: &Config, dir: &StateDir, outbox: Outbox) -> Result<Self> {
        let node_name = env::var("NODE_NAME").ok().filter(|name| !name.trim().is_empty());
        let node_name = node_name.context("set NODE_NAME to this node's name in the cluster")?;
        let file = dir.platform_checkpoint(NAME);
        let shared = Arc::new(Shared {
            client: api::client().await?,
            node_name: node_name.trim().to_ascii_lowercase(),
            known: watch::Sender::new(if config.dry_run {
                Known::default()
            } else {
                restore(&file, Known::load)
            }),
            node: Default::default(),
            settings: Default::default(),
            has_missed_a_pod: Default::default(),
            troubles: Troubles::new(outbox.changed.clone()),
            outbox,
        });
        shared.troubles.set(watchers::PODS, Some(UNHEARD.into()));
        let ((wanted, goal), (events, backlog)) =
            (watch::channel(None), mpsc::channel(EVENT_BACKLOG));
        tokio::spawn(watchers::pods(shared.clone()));
        tokio::spawn(watchers::node(shared.clone()));
        if !config.dry_run {
            let (known, troubles) = (shared.known.subscribe(), shared.troubles.clone());
            tokio::spawn(keep_stored(known, (file, Known::store), troubles, "the pods' classes"));
            tokio::spawn(publisher::run(shared.clone(), goal));
            tokio::spawn(evict::remove_killed_pods(shared.clone()));
            tokio::spawn(events::post(shared.clone(), backlog));
        }
        Ok(Self { shared, surveyor: Surveyor::default(), wanted, events, began: Instant::now() })
    }
}

impl Platform for Kubernetes {
    fn configure(&mut self, config: &Config) {
        let mut settings = config.kubernetes.clone();
        settings.capacity.advertise &= config.capacity.mode == Mode::Enforce;
        self.shared.settings.send_replace((settings, config.memory.mode == Mode::Enforce));
    }

    fn survey(&mut self, root: &Arc<Cgroup>, _claimed: &[PathBuf]) -> Survey {
        let Shared { known, settings, troubles, .. } = &*self.shared;
        let mut survey = self.surveyor.survey(
            root,
            (&known.borrow(), &settings.borrow().0),
            &vital_cgroups(root),
        );
        if self.surveyor.has_newly_missed_a_pod() && !troubles.has(watchers::PODS) {
            self.shared.has_missed_a_pod.notify_one();
        }
        let matters = |it: &String| it != UNHEARD || self.began.elapsed() >= FIRST_MOMENTS;
        survey.warnings.extend(troubles.warnings().into_iter().filter(matters));
        survey
    }

    fn runs_the_services(&self) -> bool {
        true
    }

    fn ask(&mut self, eviction: &Eviction) {
        let (workload, shared) = (eviction.victim.workload.id, self.shared.clone());
        let pod = self.surveyor.pod(workload).cloned();
        let (grace, urgent, insists) =
            (eviction.grace.as_secs(), eviction.is_urgent(), eviction.insists());
        tokio::spawn(async move {
            let failure = match pod {
                Some(pod) => {
                    evict::evict(&shared, &pod, grace.min(pod.grace_seconds), insists).await.err()
                }
                None => None,
            };
            // Without an answer, a disruption budget might forbid the eviction, so only an urgent
            // one goes ahead.
            let refusal =
                failure.filter(|it| !urgent || evict::is_refusal(it)).map(|it| it.to_string());
            let _ = shared.outbox.news.send(PlatformEvent::Answer { workload, refusal });
        });
    }

    fn evicted(&mut self, member: &Member, eviction: &Eviction) -> io::Result<()> {
        if let Some(pod) = self.surveyor.pod(member.workload.id).filter(|_| eviction.is_urgent()) {
            self.shared.known.send_modify(|known| {
                known.amend(&pod.uid, |pod| pod.killed_at = Some(SystemTime::now()))
            });
        }
        Ok(())
    }

    fn publish(&mut self, status: &Status, records: &[Record]) {
        let Shared { known, settings, troubles, node_name, .. } = &*self.shared;
        let (known, settings) = (known.borrow(), &settings.borrow().0);
        // What pods request must be known before anything is offered.
        let is_current = !troubles.has(watchers::PODS);
        let wanted = is_current.then(|| Wanted::of(status, &known, settings));
        update(&self.wanted, wanted);

        let matters = |it: &&Record| it.action != Action::Capacity || settings.capacity.advertise;
        for record in records.iter().filter(|record| !record.dry_run).filter(matters) {
            let pod = record.workload.as_ref().and_then(|title| self.surveyor.pod_named(title));
            for event in events::of(record, node_name, pod.map(|pod| &**pod)) {
                let _ = self.events.try_send(event);
            }
        }
    }

    fn selector_input(&self, workload: CgroupId) -> Option<Value> {
        serde_json::to_value(self.surveyor.pod(workload)?).ok()
    }

    fn longest_park(&self) -> Duration {
        self.shared.settings.borrow().0.max_park.0
    }

    fn reports_every_change(&self) -> bool {
        self.surveyor.is_settled() && !self.shared.troubles.has(watchers::PODS)
    }

    fn is_paused(&self) -> bool {
        self.shared.known.borrow().is_paused() == Ok(true)
    }
}
