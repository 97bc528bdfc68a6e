//! Joining the containers' cgroups with what the daemons have said.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use levee_policies::settings::Protect;
use levee_policies::snapshot::{Limit, OfflinePolicy};
use levee_policies::units::CgroupId;

use super::ids::ContainerId;
use super::known::Known;
use super::resource_manager::{Application, Master};
use super::watchers::{Present, Seen};
use crate::cgroup::Cgroup;
use crate::model::config::yarn::Settings;
use crate::model::roster::Member;
use crate::model::survey::{EvictionContract, OfflineRoot, Survey};
use crate::platform::vital::vital_within;
use crate::platform::walk::CgroupWalk;

/// The most containers that are measured, which is far more than a node runs. Any beyond it are
/// still guarded, as children of an offline root.
const MAX_CONTAINERS: usize = 2000;

/// Returns `problem`, followed by the Hadoop settings that would fix it.
pub fn advice(root: &Cgroup, problem: &str) -> String {
    let version = match root.is_legacy() {
        true => "",
        false => {
            " and, with Hadoop 3.5 or later, yarn.nodemanager.linux-container-executor.cgroups.v2.enabled"
        }
    };
    format!(
        "{problem}: set yarn.nodemanager.container-executor.class to the LinuxContainerExecutor, \
         turn on yarn.nodemanager.resource.memory.enabled{version}, and make Levee's yarn.cgroup \
         match yarn.nodemanager.linux-container-executor.cgroups.hierarchy"
    )
}

/// Applications by id. The value is `None` for one that the ResourceManager does not know.
pub(super) type Applications = BTreeMap<String, Option<Application>>;

/// The facts and settings that decide a container's offline policy.
pub struct Rules {
    pub applications: Applications,
    pub protect_masters: bool,
    /// Whether the configuration protects any queue or priority.
    pub is_choosy: bool,
}

impl Rules {
    pub(super) fn new(applications: Applications, settings: &Settings, protect: &Protect) -> Self {
        let is_choosy = *protect != Protect::default();
        Self { applications, protect_masters: settings.protect_masters, is_choosy }
    }

    /// Returns a container's policy. Until the ResourceManager has answered, a container that might
    /// be protected is treated as protected.
    pub fn traits(&self, id: &ContainerId) -> OfflinePolicy {
        let answer = self.applications.get(&id.application);
        let application = answer.and_then(Option::as_ref);
        let attempt = |master: &str| ContainerId::parse(master).map(|it| it.attempt);
        let is_master = match application.map(|it| &it.master) {
            Some(Master::In(master)) if attempt(master) >= Some(id.attempt) => *master == id.text,
            Some(Master::Unmanaged) => false,
            _ => id.is_first,
        };
        OfflinePolicy {
            priority: application.map_or(0, |it| it.priority),
            queue: application.map(|it| it.queue.clone()),
            job: Some(id.application.clone().into()),
            protected: (is_master && self.protect_masters) || (answer.is_none() && self.is_choosy),
            ..OfflinePolicy::default()
        }
    }

    fn describe(&self, path: &Path) -> Arc<OfflinePolicy> {
        let spared =
            OfflinePolicy { never_hold: true, never_kill: true, ..OfflinePolicy::default() };
        Arc::new(container_at(path).map_or(spared, |id| self.traits(&id)))
    }
}

pub fn container_at(path: &Path) -> Option<ContainerId> {
    ContainerId::parse(path.file_name()?.to_str()?)
}

#[derive(Default)]
pub struct Surveyor {
    cgroups: CgroupWalk,
    pub containers: HashMap<CgroupId, ContainerId>,
    /// The containers that the NodeManager lists as running but that have no cgroup, each with the
    /// number of the reading in which that was first seen.
    containers_without_cgroup: HashMap<String, u64>,
    /// Whether the NodeManager seems to create no cgroups. It is set when a running container has
    /// had none for several readings, and cleared when any container has one.
    makes_no_cgroups: bool,
}

impl Surveyor {
    /// Lists the containers as workloads. `vital` has the cgroups that must stay online, and what
    /// each contains.
    pub fn survey(
        &mut self,
        root: &Arc<Cgroup>,
        (settings, protect): (&Settings, &Protect),
        (known, seen): (&Known, &Seen),
        vital: &[(PathBuf, &str)],
    ) -> Survey {
        let rules = Arc::new(Rules::new(known.applications.clone(), settings, protect));
        let mut survey = Survey {
            configured: Some(known.node.as_ref().map(|node| node.configured.resources())),
            scratch_dirs: seen.local_dirs.clone(),
            allocated: seen.info.as_ref().map(|_| seen.allocated()),
            ..Survey::default()
        };
        self.containers.clear();
        for parent in settings.cgroup.find(root) {
            if let Some(who) = vital_within(vital, &parent) {
                survey.not_ready =
                    Some(format!("{} holds {who}, and cannot be offline", parent.name()));
                continue;
            }
            let mut has_strays = parent.has_own_processes();
            for cgroup in self.cgroups.children(&parent, MAX_CONTAINERS) {
                let container = container_at(cgroup.path());
                has_strays |= container.is_none();
                let traits = container.as_ref().map(|id| Arc::new(rules.traits(id)));
                let terms = container.as_ref().map(|id| Arc::new(terms(id, settings, seen)));
                self.containers.extend(container.map(|id| (cgroup.id(), id)));
                survey.members.push(Member { terms, ..Member::new(cgroup, traits) });
            }
            let rules = rules.clone();
            survey.claimed.push(parent.path().into());
            survey.roots.push(OfflineRoot {
                is_nested_root: Arc::new(|_| false),
                cgroup: Arc::new(parent),
                // A new child may turn out not to be a container.
                newborn: OfflinePolicy { never_kill: true, ..OfflinePolicy::default() },
                describe: Arc::new(move |path| rules.describe(path)),
                has_strays,
            });
        }
        survey.warnings.extend(self.cgroups.finish());
        self.look_for_containers_without_cgroup(seen);
        let problem = if survey.roots.is_empty() {
            Some(format!("there is no cgroup {}", settings.cgroup))
        } else {
            self.makes_no_cgroups.then(|| {
                format!("the NodeManager runs containers, and none is in {}", settings.cgroup)
            })
        };
        survey.not_ready = survey.not_ready.or(problem.map(|it| advice(root, &it)));
        survey
    }

    /// Detects a NodeManager that creates no cgroups. That takes several readings, since a
    /// container is listed for a moment before its cgroup is created and after it is removed.
    fn look_for_containers_without_cgroup(&mut self, seen: &Seen) {
        // Cgroups that an earlier NodeManager left say nothing about this one.
        let is_listed = |id: &ContainerId| seen.containers.iter().any(|it| it.id == id.text);
        let has_any = self.containers.values().any(is_listed);
        let running = seen.containers.iter().filter(|it| it.is_running && !has_any);
        let since =
            |id: &String| self.containers_without_cgroup.get(id).copied().unwrap_or(seen.round);
        self.containers_without_cgroup = running.map(|it| (it.id.clone(), since(&it.id))).collect();
        self.makes_no_cgroups |=
            self.containers_without_cgroup.values().any(|round| seen.round >= round + 2);
        self.makes_no_cgroups &= !has_any;
    }

    /// Whether more readings are needed to tell if the NodeManager creates cgroups.
    pub fn has_doubts(&self) -> bool {
        !self.containers_without_cgroup.is_empty()
    }

    pub fn present(&self) -> Present {
        let mut present = Present::new();
        for id in self.containers.values() {
            let attempt = present.entry(id.application.clone()).or_default();
            *attempt = id.attempt.max(*attempt);
        }
        present
    }
}

fn terms(id: &ContainerId, settings: &Settings, seen: &Seen) -> EvictionContract {
    let user = seen.containers.iter().find(|it| it.id == id.text).map(|it| &it.user);
    EvictionContract {
        patience: settings.patience.0,
        parts: |_| None,
        // The NodeManager writes a container's weight, which the kernel refuses for an idle one.
        idle: Limit::LeastWeight,
        limits: Vec::new(),
        scratch_dir: user
            .map(|user| format!("usercache/{user}/appcache/{}", id.application).into()),
    }
}
