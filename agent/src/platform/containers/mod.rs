//! The containers platform: Docker's and Podman's containers and build steps, rootless ones too.
//!
//! A new cgroup wakes the control loop while the runtime is still setting the container up. A build
//! step is known by its cgroup's name alone. A container is looked up by its id, and is online
//! until the answer has come.

pub mod engines;
pub(crate) mod helper;
mod known;
pub mod layout;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use levee_policies::decision::Eviction;
use levee_policies::snapshot::Workload;
use levee_policies::units::{CgroupId, Name};
use serde_json::Value;
use tokio::sync::Notify;
use tokio::time::timeout;

use self::known::Known;
use self::layout::{Found, Kind, Search};
use super::host::Rules;
use super::walk::CgroupWalk;
use super::{Descriptor, Platform};
use crate::cgroup::Cgroup;
use crate::model::config::Config;
use crate::model::config::containers::{CLASS_LABEL, Container, Settings};
use crate::model::finding::Finding;
use crate::model::owner;
use crate::model::roster::Member;
use crate::model::survey::Survey;

/// How long a starting agent waits to learn the running containers. After a crash it resumes held
/// work once it has started, and must know by then that the work is offline.
const PATIENCE: Duration = Duration::from_secs(3);
/// `docker buildx create` gives its BuildKit containers names that begin so.
const BUILDER_PREFIX: &str = "buildx_buildkit_";

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    name: "containers",
    // It does nothing until it is configured, so that a reload is enough to turn it on.
    is_enabled: |_| true,
    start: |config, _, outbox| {
        Box::pin(async {
            let root = Arc::new(Cgroup::node(config.scope.as_deref())?);
            Ok(Box::new(Containers::start(config, &root, outbox.changed).await) as _)
        })
    },
    describe,
    examine: |config, root| Box::pin(examine(config, root)),
    withdraw: |_| Box::pin(async { Ok(None) }),
    classifier: |config| {
        let settings = config.containers.clone();
        Box::new(move |_, input| settings.classify(&serde_json::from_value(input.clone()).ok()?))
    },
};

fn describe(config: &Config) -> Vec<String> {
    let Settings { enabled, builds, offline, .. } = &config.containers;
    let labelled = enabled.then(|| format!("containers with the label {CLASS_LABEL}=offline"));
    let selected = offline.iter().filter(|_| *enabled).map(|entry| entry.matcher.to_string());
    labelled.into_iter().chain(selected).chain(builds.then(|| "build steps".into())).collect()
}

async fn examine(config: &Config, root: &Arc<Cgroup>) -> Vec<Finding> {
    let finding = |state| {
        let consequence = "some containers or builds may be online, and unguarded";
        Finding::optional("containers", state, consequence, "see [containers]")
    };
    if !config.containers.is_active() {
        let has_engine =
            ["/var/lib/docker", "/var/lib/containers"].iter().any(|it| Path::new(it).exists());
        let is_plain_host = !config.kubernetes.enabled && config.scope.is_none();
        let off =
            || finding(Err(anyhow!("Docker or Podman is installed, but `enabled` is not set")));
        return Vec::from_iter((has_engine && is_plain_host).then(off));
    }
    let survey = Containers::start(config, root, Arc::default()).await.survey(root, &[]);
    let offline = survey.members.iter().filter(|member| member.workload.offline.is_some()).count();
    let count = format!("{} running, of which {offline} offline", survey.members.len());
    let warnings = survey.warnings.into_iter().map(|warning| Err(anyhow!(warning)));
    [Ok(count)].into_iter().chain(warnings).map(finding).collect()
}

pub struct Containers {
    settings: Settings,
    host: Rules,
    cgroups: CgroupWalk,
    known: Known,
    /// What the last survey found in each cgroup.
    by_cgroup: HashMap<CgroupId, Arc<Container>>,
}

impl Containers {
    /// Returns once the running containers have been looked up.
    pub(crate) async fn start(config: &Config, root: &Arc<Cgroup>, changed: Arc<Notify>) -> Self {
        let mut platform = Self {
            settings: Settings::default(),
            host: Rules::new(&config.host),
            cgroups: CgroupWalk::default(),
            known: Known::new(changed),
            by_cgroup: HashMap::new(),
        };
        platform.configure(config);
        platform.survey(root, &[]);
        let _ = timeout(PATIENCE, platform.known.settle()).await;
        platform
    }

    /// Walks the tree, has new containers looked up, and returns what is there.
    fn search(
        &mut self,
        root: &Arc<Cgroup>,
        claimed: &[PathBuf],
        survey: &mut Survey,
    ) -> Vec<Found> {
        let (known, builds) = (&self.known, self.settings.builds);
        let is_builder = |found: &Found| {
            let container = found.address().and_then(|address| known.get(address));
            builds && container.is_some_and(|container| container.name.starts_with(BUILDER_PREFIX))
        };
        let mut search = Search::new(&mut self.cgroups, &self.host, claimed, &is_builder);
        if self.settings.is_active() {
            search.visit(root.clone(), 0);
        }
        let Search { found, builders, parents, .. } = search;
        known.follow(&found.iter().chain(&builders).filter_map(Found::address).collect());
        survey.watched = parents;
        if self.cgroups.left_out > 0 {
            survey.warnings.push("there are too many cgroups to look for containers in all".into());
        }
        survey.warnings.extend(self.cgroups.finish());
        found
    }

    /// Returns what is known of the container or build step, and warns if that is too little.
    fn identify(&self, found: &Found, warnings: &mut Vec<String>) -> Option<Arc<Container>> {
        if let Kind::BuildStep(name) = &found.kind {
            return Some(
                Container { name: name.clone(), is_build_step: true, ..Container::default() }
                    .into(),
            );
        }
        let address = found.address()?;
        if self.known.is_overdue(address) && found.cgroup.is_populated() {
            warnings.push(format!(
                "the container in {} is online, since neither its engine's files nor its socket \
                 describe it. For Podman before 4.8, enable podman.socket",
                found.cgroup.name()
            ));
        }
        let container = self.known.get(address)?;
        if let Err(value) = container.is_labelled_offline() {
            let warning = format!(
                "the container {} is online, since its label {CLASS_LABEL} is {value:?} and not \"offline\"",
                container.name
            );
            warnings.push(Name::new(&warning).to_string());
        }
        Some(container)
    }

    fn is_named_service(&self, member: &Member, container: Option<&Container>) -> bool {
        let by_entry = |container| self.settings.online.iter().any(|it| it.matches(container));
        member.workload.offline.is_none()
            && (container.is_some_and(by_entry) || self.host.names_service(member.cgroup.path()))
    }
}

impl Platform for Containers {
    fn configure(&mut self, config: &Config) {
        (self.settings, self.host) = (config.containers.clone(), Rules::new(&config.host));
        self.known.read_again(self.settings.label_keys());
    }

    fn survey(&mut self, root: &Arc<Cgroup>, claimed: &[PathBuf]) -> Survey {
        let (mut survey, mut names) = (Survey::default(), HashSet::new());
        if self.settings.is_active() && !self.settings.online.is_empty() {
            survey.named_services.get_or_insert_default();
        }
        let mut all = self.search(root, claimed, &mut survey);
        // Of two containers with one name, the older keeps it.
        all.sort_by_key(|found| found.cgroup.id());
        self.by_cgroup.clear();
        for found in all {
            let container = self.identify(&found, &mut survey.warnings);
            let mut member = Member::new(found.cgroup, None);
            let id = member.workload.id;
            if let Some(container) = &container {
                let name = owner::qualified(found.uid, &container.name);
                let name =
                    if names.insert(name.clone()) { name } else { format!("{name}~{}", id.0) };
                member.workload =
                    Workload { id, name: name.into(), offline: self.settings.classify(container) };
                self.by_cgroup.insert(id, container.clone());
            }
            if self.is_named_service(&member, container.as_deref()) {
                survey.named_services.get_or_insert_default().insert(id);
            }
            survey.claimed.push(member.cgroup.path().into());
            survey.containers.insert(id);
            survey.members.push(member);
        }
        survey
    }

    fn evicted(&mut self, member: &Member, eviction: &Eviction) -> std::io::Result<()> {
        member.ask_to_leave(eviction)
    }

    fn selector_input(&self, workload: CgroupId) -> Option<Value> {
        serde_json::to_value(self.by_cgroup.get(&workload)?).ok()
    }

    fn reports_every_change(&self) -> bool {
        true
    }
}
