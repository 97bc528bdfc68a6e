//! The host platform: systemd units and bare cgroups.
//!
//! The survey walks down through slices, and through any cgroup on a selector's path. Each cgroup
//! at which the walk stops is one workload.

mod installed;
mod mistakes;
mod rules;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use levee_policies::decision::Eviction;
use levee_policies::snapshot::OfflinePolicy;

use self::installed::InstalledUnits;
use self::rules::MAX_BRANCH_DEPTH;
use super::vital::{vital_cgroups, vital_within};
use super::walk::{CgroupWalk, controlling_user};
use super::{Descriptor, Platform};
use crate::cgroup::Cgroup;
use crate::cgroup::systemd::{SYSTEM_SLICE, is_slice_path};
use crate::model::config::Config;
use crate::model::finding::Finding;
use crate::model::roster::Member;
use crate::model::survey::{OfflineRoot, Survey};

pub use crate::model::config::host::{PathPattern, Selector, Settings, Target};
pub use rules::Rules;

/// The most offline workloads that are measured. This and `MAX_ONLINE` together leave room in the
/// probes' maps for roots and limits.
const MAX_OFFLINE: usize = 3000;
const MAX_ONLINE: usize = 1000;

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    name: "host",
    is_enabled: |_| true,
    start: |config, _, _| Box::pin(async { Ok(Box::new(Host::new(&config.host)) as _) }),
    describe: |config| Rules::new(&config.host).declared().iter().map(Target::to_string).collect(),
    examine: |config, root| Box::pin(async { examine(config, root) }),
    withdraw: |_| Box::pin(async { Ok(None) }),
    classifier: |config| {
        let rules = Rules::new(&config.host);
        Box::new(move |workload, _| {
            let path = Path::new(workload.name.as_str());
            rules.covers(path).then(|| rules.describe(path))
        })
    },
};

fn examine(config: &Config, root: &Arc<Cgroup>) -> Vec<Finding> {
    let finding = |warning| {
        let consequence = "some batch work may be online, and unguarded";
        Finding::optional(
            "offline work",
            Err(anyhow::Error::msg(warning)),
            consequence,
            "see [[host.offline]]",
        )
    };
    Host::new(&config.host).survey(root, &[]).warnings.into_iter().map(finding).collect()
}

pub struct Host {
    rules: Arc<Rules>,
    cgroups: CgroupWalk,
    installed: InstalledUnits,
}

impl Host {
    pub fn new(settings: &Settings) -> Self {
        let (cgroups, installed) = Default::default();
        Self { rules: Arc::new(Rules::new(settings)), cgroups, installed }
    }

    /// Surveys the host like [`Platform::survey`]. `vital` lists the cgroups that must stay online,
    /// and what each contains.
    pub fn survey_sparing(
        &mut self,
        root: &Arc<Cgroup>,
        claimed: &[PathBuf],
        vital: &[(PathBuf, &str)],
    ) -> Survey {
        let mut walk = Walk {
            rules: &self.rules,
            claimed: claimed.iter().map(PathBuf::as_path).collect(),
            above_claimed: claimed.iter().flat_map(|path| path.ancestors()).collect(),
            installed: &mut self.installed,
            vital,
            cgroups: &mut self.cgroups,
            matched: vec![false; self.rules.declared().len()],
            online: 0,
            survey: Survey::default(),
        };
        walk.branch(root.clone(), 0);
        walk.finish()
    }
}

impl Platform for Host {
    fn configure(&mut self, config: &Config) {
        self.rules = Arc::new(Rules::new(&config.host));
    }

    fn survey(&mut self, root: &Arc<Cgroup>, claimed: &[PathBuf]) -> Survey {
        self.survey_sparing(root, claimed, &vital_cgroups(root))
    }

    fn evicted(&mut self, member: &Member, eviction: &Eviction) -> std::io::Result<()> {
        member.ask_to_leave(eviction)
    }

    fn reports_every_change(&self) -> bool {
        true
    }
}

struct Walk<'a> {
    rules: &'a Arc<Rules>,
    /// The cgroups that belong to other platforms.
    claimed: HashSet<&'a Path>,
    /// Those cgroups, and every cgroup above one of them.
    above_claimed: HashSet<&'a Path>,
    installed: &'a mut InstalledUnits,
    vital: &'a [(PathBuf, &'a str)],
    cgroups: &'a mut CgroupWalk,
    /// Whether each declared target has matched a cgroup.
    matched: Vec<bool>,
    online: usize,
    survey: Survey,
}

impl Walk<'_> {
    /// Walks below `branch`. `user_above` controls the cgroup above it.
    fn branch(&mut self, branch: Arc<Cgroup>, user_above: u32) {
        let uid = controlling_user(&branch, user_above);
        // Any user can lead the walk into their own cgroups, by starting a container there.
        let payer = if self.is_configured_branch(branch.path()) { 0 } else { uid };
        for child in self.cgroups.children_within_share(&branch, payer, usize::MAX) {
            let path = child.path();
            if self.claimed.contains(path) {
                continue;
            }
            let is_root = self.declares(|target| target.is_root(path));
            let is_workload = !is_root && self.declares(|target| target.names(path));
            let leads_on = is_slice_path(path)
                || self.above_claimed.contains(path)
                || self.is_configured_branch(path);
            if is_root && self.may_be_offline(&child) {
                self.offline_root(child);
            } else if is_workload && self.may_be_offline(&child) {
                let policy = self.rules.describe(path);
                self.add(child, Some(policy));
            } else if leads_on && path.iter().count() < MAX_BRANCH_DEPTH {
                self.branch(child, uid);
            } else {
                self.add(child, None);
            }
        }
        self.survey.branches.push(branch);
    }

    /// Whether the configuration may name something below `path`.
    fn is_configured_branch(&self, path: &Path) -> bool {
        let may_name_service =
            |target: &Target| target.could_name_below(path) || target.is_root(path);
        self.rules.declared().iter().any(|target| target.could_name_below(path))
            || self.rules.services.iter().any(may_name_service)
    }

    fn offline_root(&mut self, root: Arc<Cgroup>) {
        // This root is inserted before the roots that are nested in it.
        let (place, rules) = (self.survey.roots.len(), self.rules.clone());
        for child in self.cgroups.children(&root, MAX_OFFLINE) {
            let path = child.path();
            self.declares(|target| target.names(path) || target.is_root(path));
            if rules.is_nested_root(path) {
                self.offline_root(child);
            } else {
                self.add(child.clone(), Some(rules.describe(path)));
            }
        }
        let has_strays = root.has_own_processes();
        if has_strays {
            self.survey.warnings.push(format!(
                "processes directly in {} are online: give each job a cgroup below it",
                root.name()
            ));
        }
        let nesting = rules.clone();
        self.survey.roots.insert(
            place,
            OfflineRoot {
                newborn: rules.newborn(root.path()),
                is_nested_root: Arc::new(move |path| nesting.is_nested_root(path)),
                describe: Arc::new(move |path| rules.describe(path)),
                has_strays,
                cgroup: root,
            },
        );
    }

    /// Whether any declared target passes `test`. Those that do are noted as matched.
    fn declares(&mut self, test: impl Fn(&Target) -> bool) -> bool {
        let mut any = false;
        for (target, matched) in self.rules.declared().iter().zip(&mut self.matched) {
            if test(target) {
                (*matched, any) = (true, true);
            }
        }
        any
    }

    fn may_be_offline(&mut self, cgroup: &Cgroup) -> bool {
        let system = (cgroup.path() == Path::new(SYSTEM_SLICE)).then_some("the system's services");
        let claimed = self.above_claimed.contains(cgroup.path());
        let claimed = claimed.then_some("another platform's workloads");
        let Some(who) = vital_within(self.vital, cgroup).or(system).or(claimed) else {
            return true;
        };
        self.survey.refusals.push(format!("{} holds {who}, and cannot be offline", cgroup.name()));
        false
    }

    fn add(&mut self, cgroup: Arc<Cgroup>, offline: Option<Arc<OfflinePolicy>>) {
        let has_room = match offline {
            Some(_) => self.survey.members.len() - self.online < MAX_OFFLINE,
            None => self.online < MAX_ONLINE,
        };
        if has_room {
            self.online += usize::from(offline.is_none());
            self.survey.members.push(Member::new(cgroup, offline));
        } else {
            self.cgroups.leave_out(&cgroup);
        }
    }

    fn name_services(&mut self) {
        for target in &self.rules.services {
            let members = self.survey.members.iter();
            let (online, offline): (Vec<_>, Vec<_>) = members
                .filter(|member| target.includes(member.cgroup.path()))
                .partition(|member| member.workload.offline.is_none());
            let named = self.survey.named_services.get_or_insert_default();
            named.extend(online.iter().map(|member| member.workload.id));
            if online.is_empty() && !self.claimed.iter().any(|path| target.includes(path)) {
                let why = if offline.is_empty() {
                    "nothing at present"
                } else {
                    "only offline work, which stays offline"
                };
                self.survey
                    .warnings
                    .push(format!("[[host.online]] names {target}, which matches {why}"));
            }
        }
    }

    fn finish(mut self) -> Survey {
        self.name_services();
        for (target, matched) in self.rules.declared().iter().zip(&self.matched) {
            if !matched && !self.rules.is_default() && !self.installed.has(target) {
                let hint = mistakes::near_miss(target, &self.survey).unwrap_or_default();
                let warning = format!("the selector for {target} matches nothing at present{hint}");
                self.survey.warnings.push(warning);
            }
        }
        self.survey.warnings.extend(mistakes::unguarded_work(self.rules, &self.survey));
        let found = || self.survey.roots.iter().filter_map(|it| it.cgroup.path().to_str());
        let named = self.rules.declared().iter().filter_map(|target| {
            let literal = target.literal_root()?;
            Some(found().find(|path| target.is_root(Path::new(path))).map_or(literal, Into::into))
        });
        for entrance in Vec::from_iter(named.chain(found().map(Into::into))) {
            if !self.survey.entrances.contains(&entrance) {
                self.survey.entrances.push(entrance);
            }
        }
        if self.cgroups.left_out > 0 {
            self.survey.warnings.push(format!(
                "workloads past the first {MAX_OFFLINE} offline and {MAX_ONLINE} online are not \
                 measured; of those, only the children of an offline root are guarded"
            ));
        }
        self.survey.warnings.extend(self.cgroups.finish());
        self.survey
    }
}
