//! The YARN platform. Each container is an offline workload from the moment that its cgroup is created.
//!
//! Tasks on the control loop's runtime talk to the daemons. The platform's methods only read what
//! those tasks have learned and queue work for them, so protection never waits for Hadoop.

pub mod anchor;
pub mod examine;
pub mod http;
pub mod ids;
pub mod known;
pub mod node_manager;
mod plugin;
pub mod replies;
mod resizer;
pub mod resource_manager;
pub mod survey;
mod watchers;
mod withdraw;

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use levee_policies::capacity::with_cpu_as_memory;
use levee_policies::decision::{Eviction, Rule};
use levee_policies::settings::{Mode, Protect};
use levee_policies::taints::{Cause, Taint};
use levee_policies::units::CgroupId;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::{Mutex, watch};

use self::http::{Failure, Http};
use self::ids::ContainerId;
use self::known::Known;
use self::replies::Size;
use self::resizer::{Goal, Offer, Resizer};
use self::resource_manager::ResourceManager;
use self::survey::{Applications, Rules, Surveyor};
use self::watchers::Present;
use super::remote::{Troubles, keep_stored, restore, update};
use super::vital::vital_cgroups;
use super::{Descriptor, Outbox, Platform, PlatformEvent, Survey};
use crate::cgroup::Cgroup;
use crate::model::audit::Record;
use crate::model::config::Config;
use crate::model::finding::Finding;
use crate::model::roster::Member;
use crate::model::status::{ActiveTaint, Status};
use crate::sys::state_dir::StateDir;

pub use crate::compat::in_yarn::*;
pub use crate::model::config::yarn::{Endpoint, Settings};
pub use watchers::Seen;
pub use withdraw::withdraw;

const NAME: &str = "yarn";

pub(crate) const DESCRIPTOR: Descriptor = Descriptor {
    name: NAME,
    is_enabled: |config| config.yarn.is_enabled(),
    start: |config, dir, outbox| {
        Box::pin(async { Ok(Box::new(Yarn::start(config, dir, outbox)?) as _) })
    },
    describe: |config| Vec::from_iter(config.yarn.describe()),
    examine: |config, root| {
        let failed = |error| vec![Finding::required("YARN", Err(error))];
        Box::pin(async move { examine::examine(&config.yarn, root).await.unwrap_or_else(failed) })
    },
    withdraw: |dir| {
        Box::pin(async {
            Ok(withdraw(dir).await?.map(|size| format!("The YARN node is back at {size}.")))
        })
    },
    classifier: |config| {
        let (settings, protect) = (config.yarn.clone(), config.protect.clone());
        Box::new(move |_, input| {
            let SelectorInput { container, applications } = Deserialize::deserialize(input).ok()?;
            let rules = Rules::new(applications, &settings, &protect);
            Some(Arc::new(rules.traits(&ContainerId::parse(&container)?)))
        })
    },
};

/// What a recording keeps of one container.
#[derive(Serialize, Deserialize)]
struct SelectorInput {
    container: String,
    /// The container's own application, if the ResourceManager has answered.
    applications: Applications,
}

struct Shared {
    settings: Settings,
    manager: ResourceManager,
    known: watch::Sender<Known>,
    seen: watch::Sender<Seen>,
    /// The last application that was killed, so that evicting several of its containers makes only
    /// one call.
    killed: Mutex<String>,
    troubles: Troubles,
    outbox: Outbox,
}

pub struct Yarn {
    shared: Arc<Shared>,
    surveyor: Surveyor,
    present: watch::Sender<Present>,
    goal: watch::Sender<Option<Goal>>,
    protect: Protect,
    sets_capacity: bool,
    /// Whether the low-resource taint came with a plan. The taint outlasts the plan a little.
    is_tainted_by_plan: bool,
    needs_local_dirs: bool,
    /// The containers whose eviction Hadoop has been asked or told about.
    asked: HashSet<CgroupId>,
}

impl Yarn {
    /// Starts the platform from its checkpoint, without waiting for the daemons.
    pub fn start(config: &Config, dir: &StateDir, outbox: Outbox) -> Result<Self> {
        let file = dir.platform_checkpoint(NAME);
        let known = if config.dry_run { Known::default() } else { restore(&file, Known::load) };
        let shared = Arc::new(Shared {
            settings: config.yarn.clone(),
            manager: ResourceManager::new(Http::new((&config.yarn).into())?),
            known: watch::Sender::new(known),
            seen: Default::default(),
            killed: Default::default(),
            troubles: Troubles::new(outbox.changed.clone()),
            outbox,
        });
        let (present, goal) = (watch::Sender::default(), watch::Sender::default());
        tokio::spawn(watchers::node_manager(shared.clone()));
        tokio::spawn(watchers::applications(shared.clone(), present.subscribe()));
        if !config.dry_run {
            let (known, troubles) = (shared.known.subscribe(), shared.troubles.clone());
            tokio::spawn(keep_stored(
                known,
                (file.clone(), Known::store),
                troubles,
                "the node's own size",
            ));
            tokio::spawn(Resizer::new(shared.clone(), goal.subscribe(), file).run());
        }
        let (surveyor, protect, asked) = Default::default();
        Ok(Self {
            shared,
            surveyor,
            present,
            goal,
            protect,
            sets_capacity: false,
            is_tainted_by_plan: false,
            needs_local_dirs: false,
            asked,
        })
    }
}

impl Platform for Yarn {
    fn configure(&mut self, config: &Config) {
        self.needs_local_dirs = config.scratch.dirs.is_empty() && config.scratch.mode != Mode::Off;
        self.protect = config.protect.clone();
        self.sets_capacity = config.capacity.mode == Mode::Enforce;
    }

    fn longest_park(&self) -> std::time::Duration {
        self.shared.settings.max_park.0
    }

    fn survey(&mut self, root: &Arc<Cgroup>, _claimed: &[PathBuf]) -> Survey {
        let Shared { settings, known, seen, troubles, .. } = &*self.shared;
        let heard = (&*known.borrow(), &*seen.borrow());
        let mut survey =
            self.surveyor.survey(root, (settings, &self.protect), heard, &vital_cgroups(root));
        survey.warnings.extend(troubles.warnings());
        if self.needs_local_dirs && heard.1.info.is_some() && survey.scratch_dirs.is_empty() {
            survey.warnings.push(
                "the NodeManager does not show its local directories: list them in scratch.dirs"
                    .into(),
            );
        }
        self.asked.retain(|id| self.surveyor.containers.contains_key(id));
        update(&self.present, self.surveyor.present());
        survey
    }

    fn ask(&mut self, eviction: &Eviction) {
        let (workload, shared, eviction) =
            (eviction.victim.workload.id, self.shared.clone(), eviction.clone());
        let container = self.surveyor.containers.get(&workload).cloned();
        self.asked.insert(workload);
        tokio::spawn(async move {
            let mut refusal = None;
            match container {
                Some(id) if eviction.rule == Rule::Scratch => {
                    refusal =
                        shared.kill_application(&id, &eviction).await.err().map(|it| it.to_string())
                }
                Some(id) => shared.preempt(&id, &eviction, true).await,
                None => {}
            }
            let _ = shared.outbox.news.send(PlatformEvent::Answer { workload, refusal });
        });
    }

    fn evicted(&mut self, member: &Member, eviction: &Eviction) -> io::Result<()> {
        let (id, shared, told) = (member.workload.id, self.shared.clone(), eviction.clone());
        // The plug-in may still get the message before the NodeManager sees the container exit.
        if let Some(id) =
            self.surveyor.containers.get(&id).filter(|_| self.asked.insert(id)).cloned()
        {
            tokio::spawn(async move { shared.preempt(&id, &told, false).await });
        }
        member.ask_to_leave(eviction)
    }

    fn selector_input(&self, workload: CgroupId) -> Option<Value> {
        let (id, known) = (self.surveyor.containers.get(&workload)?, self.shared.known.borrow());
        let own =
            known.applications.iter().filter(|(application, _)| **application == id.application);
        let applications =
            own.map(|(application, answer)| (application.clone(), answer.clone())).collect();
        serde_json::to_value(SelectorInput { container: id.text.clone(), applications }).ok()
    }

    fn publish(&mut self, status: &Status, _records: &[Record]) {
        // A plan itself sets this taint, on every node at once.
        let has_plan =
            status.capacity.as_ref().is_some_and(|it| self.sets_capacity && !it.plans.is_empty());
        let is_low =
            |it: &ActiveTaint| it.taint == Taint::LowResource && it.cause != Cause::Operator;
        self.is_tainted_by_plan =
            (has_plan || self.is_tainted_by_plan) && status.taints.iter().any(is_low);
        let is_from_plan = |it: &ActiveTaint| self.is_tainted_by_plan && is_low(it);
        let goal = if !status.taints.iter().all(is_from_plan) {
            Some(Goal::Offer(Offer::default()))
        } else if self.sets_capacity {
            let can_evict = status.not_ready.is_none() && status.mode == Mode::Enforce;
            let goal = if can_evict { Goal::Offer } else { Goal::Capped };
            status.capacity.as_ref().map(|capacity| {
                let size = |resources| match self.shared.settings.scheduler_counts_vcores {
                    true => Size::of(resources),
                    false => Size::of(with_cpu_as_memory(resources, capacity)),
                };
                // `offered` may still reflect a taint that has just been cleared.
                goal(Offer { planned: size(capacity.planned), unplanned: size(capacity.earned) })
            })
        } else {
            Some(Goal::Configured)
        };
        update(&self.goal, goal);
    }
}

impl Shared {
    /// Tells the plug-in that the container is being preempted. If that fails or comes too late, YARN may
    /// blame the task, and that is audited. `is_alive` is false if the container was killed first.
    async fn preempt(&self, id: &ContainerId, eviction: &Eviction, is_alive: bool) {
        if !self.settings.plugin {
            return;
        }
        let began = Instant::now();
        let why =
            match plugin::evict(&self.settings.plugin_socket, &id.text, &reason(eviction)).await {
                Err(error) => format!("{error:#}"),
                Ok(()) if !is_alive => "it had to be killed before the plug-in was told".into(),
                Ok(()) if eviction.is_urgent() && began.elapsed() > self.settings.patience.0 => {
                    format!("the plug-in took {:.1?}", began.elapsed())
                }
                Ok(()) => return,
            };
        let record = Record::of_blame(&eviction.victim.workload, &why);
        let _ = self.outbox.news.send(PlatformEvent::Record(Box::new(record)));
    }

    /// Kills the container's whole application, since its files are freed only when the application ends.
    async fn kill_application(&self, id: &ContainerId, eviction: &Eviction) -> Result<(), Failure> {
        let mut killed = self.killed.lock().await;
        if *killed != id.application {
            let why = format!("{}. The application is disk-heavy.", reason(eviction));
            self.manager.kill(&id.application, &why).await?;
            killed.clone_from(&id.application);
        }
        Ok(())
    }
}

fn reason(eviction: &Eviction) -> String {
    format!("Levee's rule `{}` {}", eviction.rule, Record::of_eviction(eviction, None).summary)
}
