//! Telling the probes which cgroups are workloads, and what may be done to each.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result};
use aya::Pod;
use aya::maps::{HashMap, MapData, MapError};
use levee_common::Mark;
use levee_policies::settings::Mode;
use levee_policies::snapshot::OfflinePolicy;
use levee_policies::units::CgroupId;

use crate::cgroup::Cgroup;
use crate::model::roster::Roster;

/// What the probe may do to offline work.
pub struct Permits<'a> {
    /// Whether the tasks below this offline root, or standalone workload, may be held.
    pub may_hold: &'a dyn Fn(CgroupId) -> bool,
    /// The mode of ExtremeKill. The probe's last-resort kill counts as one, so it needs `Enforce`.
    pub extreme_kill: Mode,
    /// Whether the agent wants to hear of a process that lacks the highest `oom_score_adj`.
    pub oom_priority: bool,
}

pub struct Marks {
    marks: Mirror<Mark>,
    io_twins: Mirror<u64>,
}

impl Marks {
    pub(super) fn new(marks: ById<Mark>, io_twins: ById<u64>) -> Self {
        Self { marks: Mirror::new(marks), io_twins: Mirror::new(io_twins) }
    }

    /// Makes the maps match the roster.
    pub fn apply(&mut self, roster: &Roster, permits: &Permits<'_>) -> Result<()> {
        let twins = roster.members.iter();
        let twins = twins.filter_map(|it| Some((it.cgroup.io_twin()?, it.workload.id.0)));
        let (marked, paired) =
            (self.marks.set(marks(roster, permits)), self.io_twins.set(twins.collect()));
        marked.and(paired).context("some workloads are unknown to the probes")
    }
}

type ById<T> = HashMap<MapData, u64, T>;

/// A map, and what has been written to it.
struct Mirror<T> {
    map: ById<T>,
    written: BTreeMap<CgroupId, T>,
}

impl<T: Pod + PartialEq> Mirror<T> {
    fn new(map: ById<T>) -> Self {
        Self { map, written: BTreeMap::new() }
    }

    /// Makes the map match `wanted`. An entry that cannot be written does not stop the others.
    fn set(&mut self, wanted: Vec<(CgroupId, T)>) -> Result<(), MapError> {
        let ids: HashSet<_> = wanted.iter().map(|(id, _)| *id).collect();
        self.written.retain(|id, _| ids.contains(id) || self.map.remove(&id.0).is_err());
        let mut outcome = Ok(());
        for (id, mark) in wanted {
            if self.written.get(&id) != Some(&mark) {
                match self.map.insert(id.0, mark, 0) {
                    Ok(()) => drop(self.written.insert(id, mark)),
                    Err(error) => outcome = Err(error),
                }
            }
        }
        outcome
    }
}

/// Returns the mark for each cgroup, the most important first in case the map fills.
fn marks(roster: &Roster, permits: &Permits<'_>) -> Vec<(CgroupId, Mark)> {
    let mark = |it: &Cgroup, flags| (it.id(), Mark { flags, lines: roster.lines_of(it.path()) });
    let offline = |policy: &OfflinePolicy, armed_as: CgroupId| {
        let hold = !policy.never_hold && (permits.may_hold)(armed_as);
        let kill = hold && !policy.never_kill && permits.extreme_kill == Mode::Enforce;
        let oom_first = permits.oom_priority && !policy.never_kill;
        let flags = [(Mark::HOLD, hold), (Mark::KILL, kill), (Mark::OOM_FIRST, oom_first)];
        flags
            .into_iter()
            .fold(Mark::OFFLINE, |all, (flag, is_set)| all | (flag * u32::from(is_set)))
    };
    let scope = roster.scope.iter().map(|scope| mark(&scope.cgroup, 0));
    let limits = roster.limits.iter().map(|limit| mark(&limit.cgroup, 0));
    let roots = (roster.roots.iter()).map(|root| {
        mark(&root.cgroup, Mark::PARENT | offline(&root.newborn, roster.top_of(&root.cgroup)))
    });
    let members = roster.members.iter().map(|member| {
        let armed_as = roster.top_of(&member.cgroup);
        let flags = match &member.workload.offline {
            Some(policy) => offline(policy, armed_as),
            None if roster.is_latency_sensitive(member) => Mark::SERVICE,
            None => 0,
        };
        mark(&member.cgroup, Mark::WORKLOAD | flags)
    });
    scope.chain(limits).chain(roots).chain(members).collect()
}
