//! Keeping Levee and PID 1 online, whatever a platform's selectors say.

use std::path::PathBuf;

use procfs::process::Process;

use crate::cgroup::Cgroup;
use crate::model::survey::Survey;

/// The cgroups that must stay online, and what each holds.
pub fn vital_cgroups(root: &Cgroup) -> Vec<(PathBuf, &'static str)> {
    let home = |process: procfs::ProcResult<Process>| root.home_of(&process.ok()?);
    let homes = [(home(Process::myself()), "Levee itself"), (home(Process::new(1)), "PID 1")];
    homes.into_iter().filter_map(|(path, who)| Some((path?, who))).collect()
}

/// Returns the name of a vital process that is in `cgroup` or below it, if there is one.
pub fn vital_within<'a>(vital: &[(PathBuf, &'a str)], cgroup: &Cgroup) -> Option<&'a str> {
    vital.iter().find(|(home, _)| home.starts_with(cgroup.path())).map(|(_, who)| *who)
}

/// Makes any cgroup in the survey that contains a vital process online. Every survey goes through this, so
/// no platform can forget it. A platform calls [`vital_within`] only to give a better message.
pub fn spare_vital(survey: &mut Survey, vital: &[(PathBuf, &str)]) {
    let refusals = &mut survey.refusals;
    let mut is_refused = |cgroup: &Cgroup| {
        let who = vital_within(vital, cgroup);
        refusals
            .extend(who.map(|who| format!("{} holds {who}, and cannot be offline", cgroup.name())));
        who.is_some()
    };
    survey.roots.retain(|root| !is_refused(&root.cgroup));
    for member in &mut survey.members {
        if member.workload.offline.is_some() && is_refused(&member.cgroup) {
            (member.workload.offline, member.terms) = (None, None);
        }
    }
}
