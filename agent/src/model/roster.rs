//! The roster: an immutable list of the workloads, and of the limits that they share.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use levee_common::{MAX_LINES, NODE_LINE};
use levee_policies::contention::Controller;
use levee_policies::decision::Eviction;
use levee_policies::engine::{OfflineCgroup, OfflineTier};
use levee_policies::snapshot::{Limit, OfflinePolicy, Workload};
use levee_policies::units::{CgroupId, Millicores, Name};
use nix::sys::signal::Signal;
use rustc_hash::FxHashMap;

use crate::cgroup::Cgroup;
use crate::model::scope::Scope;
use crate::model::survey::{EvictionContract, HostLimit, OfflineRoot, Survey, Threshold};

/// A workload, with the cgroup handle through which it is measured and killed.
#[derive(Clone, Debug)]
pub struct Member {
    pub workload: Workload,
    pub cgroup: Arc<Cgroup>,
    /// The index of the workload's platform among the node's running platforms.
    pub platform: usize,
    /// The terms for evicting the workload, if it is offline and its platform has a say in evictions.
    pub terms: Option<Arc<EvictionContract>>,
    /// The cores that the platform reserves for this workload alone.
    pub dedicated: Option<Millicores>,
}

impl Member {
    pub fn new(cgroup: Arc<Cgroup>, offline: Option<Arc<OfflinePolicy>>) -> Self {
        let workload = Workload { id: cgroup.id(), name: cgroup.name(), offline };
        Self { workload, cgroup, platform: 0, terms: None, dedicated: None }
    }

    /// Whether the workload's cgroup is at or below `path`.
    pub(crate) fn is_within(&self, path: &Path) -> bool {
        path.as_os_str().is_empty() || self.cgroup.path().starts_with(path)
    }

    /// Whether the workload has processes that an eviction would kill.
    pub fn is_populated(&self) -> bool {
        let parts = || self.parts().is_none_or(|parts| parts.iter().any(Cgroup::is_populated));
        self.cgroup.is_populated() && parts()
    }

    /// Kills the workload, and returns false if the kill must be repeated, like [`Cgroup::kill`]. That is
    /// always so when only some child cgroups are killed, since a new one may start at any time.
    pub fn kill(&self) -> io::Result<bool> {
        let Some(parts) = self.parts() else { return self.cgroup.kill() };
        // Every part is tried before any failure is reported.
        let outcomes: Vec<_> = parts.iter().map(Cgroup::kill).collect();
        outcomes.into_iter().try_for_each(|it| it.map(drop)).map(|()| false)
    }

    /// Sends `SIGTERM` to the workload. It does nothing for an eviction without a grace period,
    /// whose victim has been killed already.
    pub fn ask_to_leave(&self, eviction: &Eviction) -> io::Result<()> {
        if eviction.grace.is_zero() {
            return Ok(());
        }
        self.cgroup.signal(Signal::SIGTERM, |_| true).map(drop)
    }

    /// Makes the processes that an eviction would kill the first choice of the kernel's OOM killer.
    pub fn raise_oom_scores(&self) -> io::Result<()> {
        match self.parts() {
            Some(parts) => self.cgroup.raise_oom_scores(&Vec::from_iter(&parts)),
            None => self.cgroup.raise_oom_scores(&[&self.cgroup]),
        }
    }

    /// The processes that an eviction would kill.
    pub(crate) fn pids(&self) -> BTreeSet<i32> {
        match self.parts() {
            Some(parts) => parts.iter().flat_map(Cgroup::pids).flatten().collect(),
            None => self.cgroup.pids().unwrap_or_default(),
        }
    }

    fn parts(&self) -> Option<Vec<Cgroup>> {
        (self.terms.as_ref()?.parts)(&self.cgroup)
    }
}

/// Returns a workload's short names: the last part of its name, with and without a unit's suffix.
pub fn short_names(name: &Name) -> [&str; 2] {
    let last = name.as_str().rsplit('/').next().unwrap_or_default();
    [last, last.strip_suffix(".service").or(last.strip_suffix(".scope")).unwrap_or(last)]
}

/// A pool of memory other than the node's: a cgroup with a memory limit that holds both online and
/// offline work, a platform's threshold, or a limit of the host's.
#[derive(Clone, Debug)]
pub struct SharedLimit {
    /// The cgroup that the limit applies to. For a limit of the host's, it is the root cgroup.
    pub cgroup: Arc<Cgroup>,
    pub threshold: Option<Threshold>,
    pub host_limit: Option<HostLimit>,
    /// The index of this pool's line among the probe's lines.
    pub line: u32,
}

impl SharedLimit {
    pub fn name(&self) -> Name {
        match (&self.threshold, &self.host_limit) {
            (Some(threshold), _) => threshold.name.clone(),
            (None, Some(HostLimit::Numa(nodes))) => format!("numa:{nodes}").into(),
            (None, Some(HostLimit::Commit)) => Name::new("commit"),
            (None, None) => format!("/{}", self.cgroup.name()).into(),
        }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.cgroup.id() == other.cgroup.id() && self.name() == other.name()
    }
}

#[derive(Default)]
pub struct Roster {
    pub members: Vec<Member>,
    /// Each member's place in `members`.
    index: FxHashMap<CgroupId, usize>,
    pub roots: Vec<OfflineRoot>,
    /// The cgroups above the workloads, other than the roots.
    branches: Vec<Arc<Cgroup>>,
    /// The offline workloads that are below no root.
    standalone: Vec<Arc<Cgroup>>,
    pub limits: Vec<SharedLimit>,
    pub scope: Option<Scope>,
    /// The node's cgroup: the root cgroup, or the scope.
    pub root: Option<Arc<Cgroup>>,
    /// The branches that have a memory limit and hold no offline work.
    pub online_limits: Vec<Arc<Cgroup>>,
    /// The cgroups among [`Self::parents`] that have a CPU quota.
    pub(crate) parents_with_quota: Vec<Arc<Cgroup>>,
    /// The cgroups among [`Self::offline_tops`] that the undo journal covers. Nothing else may be held.
    pub journalled: HashSet<CgroupId>,
    /// The online workloads that the operator has named as services, or `None` if none is named.
    pub named_services: Option<BTreeSet<CgroupId>>,
    /// The online workloads that only keep the node running, such as the kubelet.
    pub(crate) node_daemons: BTreeSet<CgroupId>,
    /// How long each running platform's workloads may stay parked.
    longest_parks: Vec<Duration>,
    /// The members that a container runtime sets up before their own program starts.
    pub containers: BTreeSet<CgroupId>,
}

impl Roster {
    /// Builds a roster, moving the workloads out of `survey`. A limit keeps the line that it had in
    /// `previous`.
    pub fn new(survey: &mut Survey, scope: Option<Scope>, previous: &Self) -> Self {
        let (members, roots) =
            (std::mem::take(&mut survey.members), std::mem::take(&mut survey.roots));
        let branches = survey.branches.clone();
        let (named_services, longest_parks) =
            (survey.named_services.take(), survey.longest_parks.clone());
        let mut roster = Self {
            index: members.iter().enumerate().map(|(place, it)| (it.workload.id, place)).collect(),
            members,
            roots,
            branches,
            scope,
            named_services,
            node_daemons: std::mem::take(&mut survey.node_daemons),
            longest_parks,
            containers: std::mem::take(&mut survey.containers),
            ..Self::default()
        };
        let standalone = roster.offline().filter(|member| roster.root_of(member).is_none());
        roster.standalone = standalone.map(|member| member.cgroup.clone()).collect();
        // The root of the hierarchy is the node itself.
        let (root, below): (Vec<_>, Vec<_>) =
            survey.branches.iter().partition(|it| it.path().parent().is_none());
        roster.root = root.first().copied().cloned();
        let (mixed, online): (Vec<_>, Vec<_>) = below
            .into_iter()
            .filter(|it| it.limit().is_some())
            .partition(|it| roster.has_offline_in(it));
        roster.online_limits = online.into_iter().cloned().collect();
        roster.parents_with_quota =
            roster.parents().filter(|it| it.quota().is_some()).cloned().collect();

        let limit = |cgroup: &Arc<Cgroup>, threshold, host_limit| SharedLimit {
            cgroup: cgroup.clone(),
            threshold,
            host_limit,
            line: 0,
        };
        let thresholds =
            survey.thresholds.iter().map(|(cgroup, it)| limit(cgroup, Some(it.clone()), None));
        let shared =
            mixed.into_iter().filter(|it| roster.has_online_in(it)).map(|it| limit(it, None, None));
        let of_host = survey
            .host_limits
            .iter()
            .filter_map(|it| Some(limit(root.first()?, None, Some(it.clone()))));
        let wanted: Vec<_> = thresholds.chain(shared).chain(of_host).collect();

        let old = |new: &SharedLimit| Some(previous.limits.iter().find(|it| it.is_same(new))?.line);
        let mut free = (NODE_LINE + 1..MAX_LINES)
            .filter(|line| wanted.iter().all(|limit| old(limit) != Some(*line)));
        for limit in &wanted {
            match old(limit).or_else(|| free.next()) {
                Some(line) => roster.limits.push(SharedLimit { line, ..limit.clone() }),
                None => survey.warnings.push(format!(
                    "the limit of {} is not guarded: at most {} shared limits are",
                    limit.name(),
                    MAX_LINES - 1
                )),
            }
        }
        roster
    }

    /// Whether `branch` is an offline root, or has an offline root or an offline workload below it.
    pub fn has_offline_in(&self, branch: &Cgroup) -> bool {
        let mut offline = self.roots.iter().map(|root| &root.cgroup).chain(&self.standalone);
        offline.any(|it| it.path().starts_with(branch.path()))
    }

    fn has_online_in(&self, branch: &Cgroup) -> bool {
        let mut online = self.members.iter().filter(|member| member.workload.offline.is_none());
        online.any(|member| member.cgroup.path().starts_with(branch.path()))
    }

    /// Returns a bit mask of the lines that a charge below `path` counts against: the node's, and
    /// that of each shared limit above it.
    pub fn lines_of(&self, path: &Path) -> u32 {
        let charged = self.limits.iter().filter(|it| it.host_limit != Some(HostLimit::Commit));
        let within = charged.filter(|limit| path.starts_with(limit.cgroup.path()));
        within.fold(1 << NODE_LINE, |lines, limit| lines | 1 << limit.line)
    }

    /// Returns the cgroup among [`Self::offline_tops`] that is, or contains, this offline cgroup.
    pub fn top_of(&self, cgroup: &Cgroup) -> CgroupId {
        // A root comes before those that are nested in it.
        let mut roots = self.roots.iter().map(|root| &*root.cgroup);
        roots.find(|root| cgroup.path().starts_with(root.path())).unwrap_or(cgroup).id()
    }

    /// Whether workloads can be frozen. Cgroup v1 has no freezer that Levee can use.
    pub fn can_freeze(&self) -> bool {
        self.root.as_ref().is_some_and(|root| !root.is_legacy())
    }

    /// Whether the workload may be frozen or stopped.
    pub fn may_hold(&self, member: &Member) -> bool {
        member.workload.offline.as_ref().is_some_and(|policy| !policy.never_hold)
            && self.journalled.contains(&self.top_of(&member.cgroup))
    }

    /// The longest that the workload's platform lets it stay frozen.
    pub(crate) fn longest_park(&self, member: &Member) -> Duration {
        self.longest_parks.get(member.platform).copied().unwrap_or(Duration::MAX)
    }

    /// Whether even a short delay is harm to the workload. It must be online, not one of the
    /// node's daemons, and among the named services if any are named.
    pub(crate) fn is_latency_sensitive(&self, Member { workload, .. }: &Member) -> bool {
        workload.offline.is_none()
            && !self.node_daemons.contains(&workload.id)
            && self.named_services.as_ref().is_none_or(|named| named.contains(&workload.id))
    }

    pub fn root_of(&self, member: &Member) -> Option<&OfflineRoot> {
        self.roots.iter().find(|root| member.cgroup.path().parent() == Some(root.cgroup.path()))
    }

    pub fn offline(&self) -> impl Iterator<Item = &Member> + Clone {
        self.members.iter().filter(|member| member.workload.offline.is_some())
    }

    /// Every cgroup above a workload.
    pub fn parents(&self) -> impl Iterator<Item = &Arc<Cgroup>> {
        self.branches.iter().chain(self.roots.iter().map(|root| &root.cgroup))
    }

    /// The outermost offline roots, and the offline workloads that are below none.
    pub fn offline_tops(&self) -> impl Iterator<Item = &Arc<Cgroup>> {
        let roots = self.roots.iter().map(|root| &root.cgroup);
        roots.filter(|root| self.top_of(root) == root.id()).chain(&self.standalone)
    }

    /// Returns the outermost cgroups that contain only offline work. Processes directly in a root are
    /// online. So a root that has any is replaced by its children, and so is each root above it.
    pub(crate) fn wholly_offline(&self) -> Vec<&Arc<Cgroup>> {
        let has_direct_processes = |cgroup: &Cgroup| {
            self.roots
                .iter()
                .any(|root| root.has_strays && root.cgroup.path().starts_with(cgroup.path()))
        };
        let (mut mixed, mut whole): (Vec<_>, Vec<_>) =
            self.offline_tops().partition(|it| has_direct_processes(it));
        while let Some(root) = mixed.pop() {
            let below =
                self.roots.iter().map(|it| &it.cgroup).chain(self.offline().map(|it| &it.cgroup));
            for child in below.filter(|it| it.path().parent() == Some(root.path())) {
                if has_direct_processes(child) { mixed.push(child) } else { whole.push(child) }
            }
        }
        whole
    }

    /// The offline work, as the engine needs it to work out limits.
    pub(crate) fn offline_tier(&self) -> OfflineTier<'_> {
        let workloads = self.offline().map(|member| OfflineCgroup {
            id: member.workload.id,
            idle: member.terms.as_ref().map_or(Limit::Idle, |contract| contract.idle.clone()),
            requested: member.terms.as_ref().map_or(&[], |contract| &contract.limits),
        });
        OfflineTier {
            workloads: workloads.collect(),
            groups: self.wholly_offline().into_iter().map(|it| it.id()).collect(),
        }
    }

    /// The cgroups whose children need each of these controllers, parents first.
    pub(crate) fn places_for(
        &self,
        controllers: &[Controller],
    ) -> Vec<(Arc<Cgroup>, &'static str)> {
        let mut places = Vec::new();
        if self.offline_tops().next().is_none() {
            return places;
        }
        for parent in self.parents() {
            let is_needed = |it: &&Controller| it.is_for_all_work || self.has_offline_in(parent);
            places.extend(controllers.iter().filter(is_needed).map(|it| (parent.clone(), it.name)));
        }
        places.sort_by_key(|(cgroup, _)| cgroup.path().iter().count());
        places
    }

    /// The cgroups above [`Self::wholly_offline`], whose children need the `cpuset` controller, parents first.
    pub(crate) fn places_for_cpuset(&self) -> Vec<(Arc<Cgroup>, &'static str)> {
        let groups = self.wholly_offline();
        let above: HashSet<_> =
            groups.iter().flat_map(|group| group.path().ancestors().skip(1)).collect();
        let parents = self.parents().filter(|parent| above.contains(parent.path()));
        let mut places = Vec::from_iter(parents.map(|parent| (parent.clone(), "cpuset")));
        places.sort_by_key(|(cgroup, _)| cgroup.path().iter().count());
        places
    }

    /// Returns the roster's offline workloads, and those of the newer ones that `is_wanted` accepts.
    /// The reflex must not blame an older workload for a new one's growth, however late the control loop is.
    /// Each newer one holds a file descriptor, and there may be more of them than the agent can open.
    pub(crate) fn offline_and_new(&self, is_wanted: impl Fn(&Cgroup) -> bool) -> Vec<Member> {
        self.offline().cloned().chain(self.new_offline(is_wanted)).collect()
    }

    /// Returns only the newer workloads of [`Self::offline_and_new`]. It lists every offline root.
    pub(crate) fn new_offline(&self, is_wanted: impl Fn(&Cgroup) -> bool) -> Vec<Member> {
        self.newborns(false, is_wanted)
    }

    /// Finds an offline workload by the id that the probe uses for it. For work in a slice that was
    /// created since the roster was made, that is the slice's id.
    pub fn find_offline(&self, id: CgroupId) -> Option<Member> {
        match self.member(id) {
            Some(member) => member.workload.offline.is_some().then(|| member.clone()),
            None => self.newborns(true, |cgroup| cgroup.id() == id).pop(),
        }
    }

    /// Finds those of the probe's ids that are too new for the roster, like [`Self::find_offline`].
    pub(crate) fn newborns_among(&self, ids: &BTreeSet<CgroupId>) -> Vec<Member> {
        self.newborns(true, |cgroup| ids.contains(&cgroup.id()))
    }

    /// Whether the cgroup lies below an offline root, and was created since the roster was made.
    pub fn is_newborn(&self, cgroup: &Cgroup) -> bool {
        self.member(cgroup.id()).is_none() && self.top_of(cgroup) != cgroup.id()
    }

    fn newborns(&self, with_slices: bool, is_wanted: impl Fn(&Cgroup) -> bool) -> Vec<Member> {
        let is_known = |id: CgroupId| {
            self.member(id).is_some() || self.roots.iter().any(|root| root.cgroup.id() == id)
        };
        let mut newborns = Vec::new();
        for root in &self.roots {
            let children = root.cgroup.children().unwrap_or_default();
            let unknown = children.into_iter().filter(|(id, _)| !is_known(*id));
            let mut note = |cgroup: Cgroup, slices: &mut Vec<Cgroup>| {
                if !with_slices && (root.is_nested_root)(cgroup.path()) {
                    slices.push(cgroup);
                } else if is_wanted(&cgroup) {
                    let policy = (root.describe)(cgroup.path());
                    newborns.push(Member::new(Arc::new(cgroup), Some(policy)));
                }
            };
            let mut slices = Vec::new();
            unknown
                .flat_map(|(_, name)| root.cgroup.open(name))
                .for_each(|child| note(child, &mut slices));
            while let Some(slice) = slices.pop() {
                slice.open_children().for_each(|child| note(child, &mut slices));
            }
        }
        newborns
    }

    pub fn member(&self, id: CgroupId) -> Option<&Member> {
        self.members.get(self.place_of(id)?)
    }

    /// Returns a workload's index in `members`, and in a snapshot that was taken with this roster.
    pub(crate) fn place_of(&self, id: CgroupId) -> Option<usize> {
        // `members` is public, so it may have been changed since it was indexed.
        if self.index.len() != self.members.len() {
            return self.members.iter().position(|member| member.workload.id == id);
        }
        self.index.get(&id).copied()
    }
}
