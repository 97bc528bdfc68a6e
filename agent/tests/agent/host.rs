//! The host platform's survey, on trees of plain directories.

use std::sync::Arc;

use anyhow::Result;
use levee::cgroup::Cgroup;
use levee::model::config::host::Settings;
use levee::model::survey::Survey;
use levee::platform::host::Host;

use crate::read_config;

fn survey(config: &str, flags: &[&str], cgroups: &[&str]) -> Result<Survey> {
    let tree = tempfile::tempdir()?;
    cgroups.iter().try_for_each(|path| std::fs::create_dir_all(tree.path().join(path)))?;
    let flags: Vec<_> = flags.iter().flat_map(|flag| flag.parse()).collect();
    let mut host = Host::new(&Settings { flags, ..read_config(config)?.host });
    let vital = [("system.slice/levee.service".into(), "Levee itself")];
    Ok(host.survey_sparing(
        &Arc::new(Cgroup::root_at(tree.path())?),
        &["kubepods.slice".into()],
        &vital,
    ))
}

/// Each workload's name, with its priority if it is offline.
fn classes(survey: &Survey) -> Vec<(&str, Option<i32>)> {
    let workloads = survey.members.iter().map(|member| &member.workload);
    let mut classes: Vec<_> = workloads
        .map(|it| (it.name.as_str(), it.offline.as_ref().map(|traits| traits.priority)))
        .collect();
    classes.sort();
    classes
}

#[test]
fn by_default_only_the_children_of_offline_slice_are_offline() {
    let tree = ["offline.slice/a.service/inner", "system.slice/web.service", "offline.slice2"];
    assert_eq!(
        classes(&survey("", &[], &tree).unwrap()),
        [
            ("offline.slice/a.service", Some(0)),
            ("offline.slice2", None),
            ("system.slice/web.service", None)
        ]
    );
}

#[test]
fn a_unit_cannot_make_work_offline_by_naming_a_cgroup_of_its_own() {
    let config = "[[host.offline]]\nunit = 'backup-*.service'\npriority = 3";
    let tree = ["system.slice/backup-db.service", "system.slice/web.service/backup-x.service"];
    assert_eq!(
        classes(&survey(config, &[], &tree).unwrap()),
        [("system.slice/backup-db.service", Some(3)), ("system.slice/web.service", None)]
    );
}

#[test]
fn the_flag_chooses_what_is_offline_and_the_file_still_describes_it() {
    let config = "[[host.offline]]\nchildren_of = 'other'\n\
                  [[host.offline]]\ncgroup = 'batch/dear'\npriority = 7";
    let survey = survey(config, &["batch"], &["batch/dear", "batch/plain", "other/job"]).unwrap();
    assert_eq!(
        classes(&survey),
        [("batch/dear", Some(7)), ("batch/plain", Some(0)), ("other", None)]
    );
}

#[test]
fn a_pattern_never_takes_in_the_agent_or_the_systems_slice() {
    for config in ["[[host.offline]]\nchildren_of = '*'", "[[host.offline]]\nunit = 'l*'"] {
        let survey = survey(config, &[], &["system.slice/levee.service"]).unwrap();
        assert_eq!(classes(&survey), [("system.slice/levee.service", None)]);
        assert!(survey.refusals[0].contains("holds Levee itself"));
    }
}

#[test]
fn a_selector_that_matches_nothing_is_a_warning() {
    let survey = survey("[[host.offline]]\nchildren_of = 'bacth'", &[], &["batch/job"]).unwrap();
    assert_eq!(
        survey.warnings,
        ["the selector for each child of bacth matches nothing at present"]
    );
}

#[test]
fn another_platforms_cgroups_are_left_to_it() {
    let tree = ["kubepods.slice/pod", "system.slice/web.service"];
    let survey = survey("[[host.offline]]\nchildren_of = 'kube*'", &[], &tree).unwrap();
    assert_eq!(classes(&survey), [("system.slice/web.service", None)]);
}

#[test]
fn each_unit_is_a_workload_however_slices_nest_unless_an_entry_names_the_slice() {
    let (slice, deeper) = ("offline.slice/offline-ci.slice", "offline-ci-arm.slice");
    let tree = [format!("{slice}/a.service/inner"), format!("{slice}/{deeper}/b.scope")];
    let tree = tree.each_ref().map(String::as_str);
    assert_eq!(
        classes(&survey("", &[], &tree).unwrap()),
        [(&*format!("{slice}/a.service"), Some(0)), (tree[1], Some(0))]
    );

    let whole = "[[host.offline]]\ncgroup = 'offline-ci.slice'";
    assert_eq!(classes(&survey(whole, &[], &tree).unwrap()), [(slice, Some(0))]);
}

#[test]
fn slices_and_units_are_named_as_systemd_names_them() {
    let job = "ci.slice/ci-jobs.slice/build.service";
    for flag in ["ci-jobs.slice", "ci.slice/ci-jobs.slice", "ci-*.slice"] {
        assert_eq!(classes(&survey("", &[flag], &[job]).unwrap()), [(job, Some(0))], "{flag}");
    }
    for (unit, cgroup) in [("worker", "worker.service"), ("memory.service", "_memory.service")] {
        let (config, path) =
            (format!("[[host.offline]]\nunit = '{unit}'"), format!("system.slice/{cgroup}"));
        assert_eq!(classes(&survey(&config, &[], &[&path]).unwrap()), [(&*path, Some(0))]);
    }
}

#[test]
fn batch_work_that_is_online_by_a_likely_mistake_is_pointed_out_with_the_fix() {
    let (entry, users) =
        ("[[host.offline]]\nunit = 'backup'", "user.slice/user-1000.slice/user@1000.service");
    let [users_job, users_backup] =
        ["offline.slice/job.service", "app.slice/backup.service"].map(|it| format!("{users}/{it}"));
    for (config, flags, cgroup, fix) in [
        (entry, &[][..], "offline.slice/job.service", "children_of = \"offline.slice\"".into()),
        ("", &["batch"], "offline.slice/job.service", "add --offline offline.slice".into()),
        ("", &[], &users_job, format!("children_of = \"{users}/offline.slice\"")),
        (entry, &[], &users_backup, format!("cgroup = \"{users_backup}\"")),
        ("", &["Batch"], "batch.slice/job.service", "did you mean batch.slice?".into()),
    ] {
        let warnings = survey(config, flags, &[cgroup]).unwrap().warnings;
        assert!(warnings.iter().any(|it| it.contains(&fix)), "{fix}: {warnings:?}");
    }
}

#[test]
fn the_named_services_are_the_online_workloads_that_an_entry_matches() {
    let tree = [
        "offline.slice/job",
        "system.slice/db.service",
        "system.slice/ssh.service",
        "web.slice/a",
        "vms/one",
        "vms/two",
    ];
    let named = |config: &str| {
        let survey = survey(config, &[], &tree).unwrap();
        let ids = survey.named_services?;
        let members = survey.members.iter().filter(|member| ids.contains(&member.workload.id));
        let mut names = Vec::from_iter(members.map(|member| member.workload.name.to_string()));
        names.sort();
        Some((names.join(" "), survey.warnings.join("; ")))
    };
    let only = |names: &str| Some((names.to_owned(), String::new()));
    assert_eq!(named(""), None);
    assert_eq!(
        named("host.online = [{ unit = 'db' }, { cgroup = 'vms/one' }]"),
        only("system.slice/db.service vms/one")
    );
    assert_eq!(
        named("host.online = [{ children_of = 'vms' }, { cgroup = 'web.slice' }]"),
        only("vms/one vms/two web.slice/a")
    );
    assert_eq!(
        named("host.online = [{ children_of = 'system.slice' }]"),
        only("system.slice/db.service system.slice/ssh.service")
    );
    for (entry, warning) in
        [("unit = 'redis'", "matches nothing"), ("cgroup = 'offline.slice/job'", "stays offline")]
    {
        let (names, warnings) = named(&format!("[[host.online]]\n{entry}")).unwrap();
        assert!(names.is_empty() && warnings.contains(warning), "{warnings}");
    }
    assert!(read_config("[[host.online]]\nunit = 'db'\npriority = 1").is_err());
}
