//! The roster: an immutable list of the workloads, and of the limits that they share.

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::sync::Arc;

use levee_common::{MAX_LINES, NODE_LINE};
use levee_policies::decision::Eviction;
use levee_policies::snapshot::{Traits, Workload};
use levee_policies::units::{CgroupId, Millicores, Name};
use nix::sys::signal::Signal;

use crate::cgroup::Cgroup;
use crate::platform::{OfflineRoot, Survey, Terms, Threshold};
use crate::sense::scope::Scope;

/// A workload, with the handle through which it is read and ended.
#[derive(Clone, Debug)]
pub struct Member {
    pub workload: Workload,
    pub cgroup: Arc<Cgroup>,
    /// Its place among the node's platforms.
    pub platform: usize,
    /// For offline work of a platform that has a say in what becomes of it.
    pub terms: Option<Arc<Terms>>,
    /// Cores that its platform keeps for it alone.
    pub dedicated: Option<Millicores>,
}

impl Member {
    pub fn new(cgroup: Arc<Cgroup>, offline: Option<Arc<Traits>>) -> Self {
        let workload = Workload { id: cgroup.id(), name: cgroup.name(), offline };
        Self { workload, cgroup, platform: 0, terms: None, dedicated: None }
    }

    /// Whether it has processes that an eviction would end.
    pub fn is_populated(&self) -> bool {
        let parts = || self.parts().is_none_or(|parts| parts.iter().any(Cgroup::is_populated));
        self.cgroup.is_populated() && parts()
    }

    /// As [`Cgroup::kill`]. A part may start at any time, so killing by parts must be repeated.
    pub fn kill(&self) -> io::Result<bool> {
        let Some(parts) = self.parts() else { return self.cgroup.kill() };
        // Every one is tried before any failure is reported.
        let outcomes: Vec<_> = parts.iter().map(Cgroup::kill).collect();
        outcomes.into_iter().try_for_each(|it| it.map(drop)).map(|()| false)
    }

    /// One that has no grace has been killed already.
    pub fn ask_to_leave(&self, eviction: &Eviction) -> io::Result<()> {
        if eviction.grace.is_zero() {
            return Ok(());
        }
        self.cgroup.signal(Signal::SIGTERM, |_| true).map(drop)
    }

    fn parts(&self) -> Option<Vec<Cgroup>> {
        (self.terms.as_ref()?.parts)(&self.cgroup)
    }
}

/// What people call a workload: the last part of its name, with and without a unit's suffix.
pub fn short_names(name: &Name) -> [&str; 2] {
    let last = name.as_str().rsplit('/').next().unwrap_or_default();
    [last, last.strip_suffix(".service").or(last.strip_suffix(".scope")).unwrap_or(last)]
}

/// A cgroup with a memory limit that holds both online and offline work, or with a threshold.
#[derive(Clone, Debug)]
pub struct SharedLimit {
    pub cgroup: Arc<Cgroup>,
    pub threshold: Option<Threshold>,
    /// Its index among the probe's lines.
    pub line: u32,
}

impl SharedLimit {
    pub fn name(&self) -> Name {
        let own = || format!("/{}", self.cgroup.name()).into();
        self.threshold.as_ref().map_or_else(own, |threshold| threshold.name.clone())
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.cgroup.id() == other.cgroup.id() && self.name() == other.name()
    }
}

#[derive(Default)]
pub struct Roster {
    pub members: Vec<Member>,
    pub roots: Vec<OfflineRoot>,
    /// The cgroups above the workloads, other than the roots.
    branches: Vec<Arc<Cgroup>>,
    /// The offline workloads that are below no root.
    lone: Vec<Arc<Cgroup>>,
    pub limits: Vec<SharedLimit>,
    pub scope: Option<Scope>,
}

impl Roster {
    /// Takes the survey's workloads. A limit keeps the line that it had in `previous`.
    pub fn new(survey: &mut Survey, scope: Option<Scope>, previous: &Self) -> Self {
        let (members, roots) =
            (std::mem::take(&mut survey.members), std::mem::take(&mut survey.roots));
        let branches = survey.branches.clone();
        let mut roster = Self { members, roots, branches, scope, ..Self::default() };
        let lone = roster.offline().filter(|member| roster.root_of(member).is_none());
        roster.lone = lone.map(|member| member.cgroup.clone()).collect();
        let shared =
            survey.branches.iter().filter(|it| roster.is_shared(it) && it.limit().is_some());
        let thresholds = survey.thresholds.iter().map(|(cgroup, it)| (cgroup, Some(it.clone())));
        let wanted: Vec<_> = (thresholds.chain(shared.map(|cgroup| (cgroup, None))))
            .map(|(cgroup, threshold)| SharedLimit { cgroup: cgroup.clone(), threshold, line: 0 })
            .collect();

        let old = |new: &SharedLimit| Some(previous.limits.iter().find(|it| it.is_same(new))?.line);
        let mut free = (NODE_LINE + 1..MAX_LINES)
            .filter(|line| wanted.iter().all(|limit| old(limit) != Some(*line)));
        for limit in &wanted {
            match old(limit).or_else(|| free.next()) {
                Some(line) => roster.limits.push(SharedLimit { line, ..limit.clone() }),
                None => survey.warnings.push(format!(
                    "the limit of {} is not guarded: at most {} shared limits are",
                    limit.cgroup.name(),
                    MAX_LINES - 1
                )),
            }
        }
        roster
    }

    fn is_shared(&self, branch: &Cgroup) -> bool {
        let inside = |cgroup: &Cgroup| cgroup.path().starts_with(branch.path());
        let has = |offline: bool| {
            self.members
                .iter()
                .any(|it| it.workload.offline.is_some() == offline && inside(&it.cgroup))
        };
        // The root of the hierarchy is the node itself.
        branch.path().parent().is_some()
            && (has(true) || self.roots.iter().any(|root| inside(&root.cgroup)))
            && has(false)
    }

    /// A bit for the node, and for each shared limit that `path` lies within.
    pub fn lines_of(&self, path: &Path) -> u32 {
        let within = self.limits.iter().filter(|limit| path.starts_with(limit.cgroup.path()));
        within.fold(1 << NODE_LINE, |lines, limit| lines | 1 << limit.line)
    }

    pub fn root_of(&self, member: &Member) -> Option<&OfflineRoot> {
        self.roots.iter().find(|root| member.cgroup.path().parent() == Some(root.cgroup.path()))
    }

    pub fn offline(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.workload.offline.is_some())
    }

    /// Every cgroup above a workload.
    pub fn parents(&self) -> impl Iterator<Item = &Arc<Cgroup>> {
        self.branches.iter().chain(self.roots.iter().map(|root| &root.cgroup))
    }

    /// The offline roots, and the offline workloads that are below none.
    pub fn offline_tops(&self) -> impl Iterator<Item = &Arc<Cgroup>> {
        self.roots.iter().map(|root| &root.cgroup).chain(&self.lone)
    }

    /// The offline workloads, with those born below a root since the roster was made. The reflex
    /// must not blame an older workload for a newborn's growth, however late the control loop is.
    pub fn offline_now(&self) -> Vec<Member> {
        let mut members: Vec<_> = self.offline().cloned().collect();
        let known: HashSet<_> = self.members.iter().map(|member| member.workload.id).collect();
        for root in &self.roots {
            let children = root.cgroup.children().unwrap_or_default();
            let unknown = children.into_iter().filter(|(id, _)| !known.contains(id));
            for cgroup in unknown.filter_map(|(_, name)| root.cgroup.open(name).ok()) {
                let traits = (root.describe)(cgroup.path());
                members.push(Member::new(Arc::new(cgroup), Some(traits)));
            }
        }
        members
    }

    pub fn member(&self, id: CgroupId) -> Option<&Member> {
        self.members.iter().find(|member| member.workload.id == id)
    }
}
