//! Telling the probes which cgroup is what.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use aya::maps::{HashMap, MapData};
use levee_common::Mark;
use levee_policies::settings::Mode;
use levee_policies::snapshot::Traits;
use levee_policies::units::CgroupId;

use crate::cgroup::Cgroup;
use crate::roster::Roster;

/// What the probe may do to offline work.
pub struct Permits<'a> {
    /// Whether the tasks below this offline root, or lone workload, may be held.
    pub may_hold: &'a dyn Fn(CgroupId) -> bool,
    /// The probe's last resort is an ExtremeKill.
    pub extreme_kill: Mode,
}

pub struct Marks {
    map: HashMap<MapData, u64, Mark>,
    written: BTreeMap<CgroupId, Mark>,
}

impl Marks {
    pub(super) fn new(map: HashMap<MapData, u64, Mark>) -> Self {
        Self { map, written: BTreeMap::new() }
    }

    /// Makes the map match the roster. A mark that cannot be written does not stop the others.
    pub fn apply(&mut self, roster: &Roster, permits: &Permits<'_>) -> Result<()> {
        let wanted = marks(roster, permits);
        let ids: std::collections::HashSet<_> = wanted.iter().map(|(id, _)| *id).collect();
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
        outcome.context("some workloads are unknown to the probes")
    }
}

/// In order of importance, in case the map fills.
fn marks(roster: &Roster, permits: &Permits<'_>) -> Vec<(CgroupId, Mark)> {
    let mark = |it: &Cgroup, flags| (it.id(), Mark { flags, lines: roster.lines_of(it.path()) });
    let offline = |traits: &Traits, armed_as: CgroupId| {
        let hold = !traits.never_hold && (permits.may_hold)(armed_as);
        let kill = hold && !traits.never_kill && permits.extreme_kill == Mode::Enforce;
        Mark::OFFLINE | (Mark::HOLD * u32::from(hold)) | (Mark::KILL * u32::from(kill))
    };
    let scope = roster.scope.iter().map(|scope| mark(&scope.cgroup, 0));
    let limits = roster.limits.iter().map(|limit| mark(&limit.cgroup, 0));
    let roots = (roster.roots.iter())
        .map(|root| mark(&root.cgroup, Mark::PARENT | offline(&root.newborn, root.cgroup.id())));
    let members = roster.members.iter().map(|member| {
        let armed_as = roster.root_of(member).map_or(member.workload.id, |root| root.cgroup.id());
        let flags = member.workload.offline.as_ref().map_or(0, |traits| offline(traits, armed_as));
        mark(&member.cgroup, Mark::WORKLOAD | flags)
    });
    scope.chain(limits).chain(roots).chain(members).collect()
}
