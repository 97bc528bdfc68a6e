//! Pointing out batch work that is online by a likely mistake.

use std::path::{Path, PathBuf};

use levee_policies::units::Name;

use super::rules::{DEFAULT_ROOT, Rules};
use crate::cgroup::Cgroup;
use crate::cgroup::systemd::{is_slice, is_user_manager};
use crate::model::config::host::Target;
use crate::model::survey::Survey;

/// The most cgroups that are searched below one user's service manager.
const MAX_USER_CGROUPS: usize = 256;

/// A warning for each cgroup whose name says that its work was meant to be offline.
pub fn unguarded_work(rules: &Rules, survey: &Survey) -> Vec<String> {
    let is_meant = |cgroup: &Cgroup| {
        cgroup.path().file_name().is_some_and(|name| name.eq_ignore_ascii_case(DEFAULT_ROOT))
    };
    let has_online_work = |slice: &Cgroup| {
        let mut online = survey.members.iter().filter(|member| member.workload.offline.is_none());
        online.any(|member| member.cgroup.path().starts_with(slice.path()))
    };
    let slices = survey.branches.iter().filter(|it| is_meant(it) && has_online_work(it));
    let mut warnings: Vec<_> = slices.map(|slice| slice_warning(rules, slice.path())).collect();

    let managers = survey.members.iter().filter(|member| {
        member.workload.offline.is_none()
            && member.cgroup.path().file_name().is_some_and(is_user_manager)
    });
    for cgroup in managers.flat_map(|manager| units_and_slices(&manager.cgroup)) {
        let name = Path::new(cgroup.path().file_name().unwrap_or_default());
        let is_named = |target: &Target| matches!(target, Target::Unit(_)) && target.names(name);
        if is_meant(&cgroup) && cgroup.children().is_ok_and(|children| !children.is_empty()) {
            warnings.push(slice_warning(rules, cgroup.path()));
        } else if rules.declared().iter().any(is_named) {
            warnings.push(format!(
                "{} is online, since `unit` selects only the system's units: add [[host.offline]] \
                 with cgroup = {:?}",
                cgroup.name(),
                cgroup.name().as_str()
            ));
        }
    }
    warnings
}

fn slice_warning(rules: &Rules, slice: &Path) -> String {
    let name = Name::new(&slice.to_string_lossy());
    let fix = match rules.is_from_flags() {
        true => format!("add --offline {name}"),
        false if rules.is_default() => format!(
            "add [[host.offline]] with children_of = {:?}, and another with children_of = \
             {DEFAULT_ROOT:?} to keep the default",
            name.as_str()
        ),
        false => format!("add [[host.offline]] with children_of = {:?}", name.as_str()),
    };
    format!("the jobs in {name} are online, since no selector names that slice: {fix}")
}

/// Returns the units and slices below a user's service manager.
fn units_and_slices(manager: &Cgroup) -> Vec<Cgroup> {
    let (mut found, mut visited) = (Vec::from_iter(manager.open_children()), 0);
    while visited < found.len().min(MAX_USER_CGROUPS) {
        if found[visited].path().file_name().is_some_and(is_slice) {
            found.extend(Vec::from_iter(found[visited].open_children()));
        }
        visited += 1;
    }
    found
}

/// Suggests a cgroup for a selector that matches nothing. It looks for a name that differs only in
/// its location, letter case or suffix.
pub fn near_miss(target: &Target, survey: &Survey) -> Option<String> {
    let stem = |path: &Path| Some(path.file_stem()?.to_string_lossy().to_lowercase());
    let wanted = stem(&PathBuf::from(target.to_string().rsplit(' ').next()?))?;
    let workloads = survey.members.iter().map(|member| &member.cgroup);
    let found = survey
        .branches
        .iter()
        .chain(workloads)
        .find(|it| stem(it.path()).as_ref() == Some(&wanted))?;
    Some(format!(": did you mean {}?", found.name()))
}
