use std::fs;
use std::path::Path;
use std::sync::Arc;

use levee::cgroup::Cgroup;
use levee::model::survey::Survey;
use levee::platform::kubernetes::known::Known;
use levee::platform::kubernetes::layout;
use levee::platform::kubernetes::survey::Surveyor;
use levee_policies::units::Bytes;
use serde_json::json;
use tempfile::TempDir;

use super::{UID, knowing, marked, pod, settings};

fn tree(cgroups: &[&str]) -> (TempDir, Arc<Cgroup>) {
    let dir = tempfile::tempdir().unwrap();
    cgroups.iter().for_each(|path| fs::create_dir_all(dir.path().join(path)).unwrap());
    let root = Arc::new(Cgroup::root_at(dir.path()).unwrap());
    (dir, root)
}

fn survey(surveyor: &mut Surveyor, root: &Arc<Cgroup>, known: &Known) -> Survey {
    surveyor.survey(root, (known, &settings("")), &[])
}

/// Each workload's name, and whether it is offline.
fn classes(survey: &Survey) -> Vec<(&str, bool)> {
    let workloads = survey.members.iter().map(|member| &member.workload);
    let mut classes: Vec<_> =
        workloads.map(|it| (it.name.as_str(), it.offline.is_some())).collect();
    classes.sort_unstable();
    classes
}

#[test]
fn a_pod_is_found_by_its_uid_in_each_layout() {
    let escaped = UID.replace('-', "_");
    let kind = format!(
        "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-besteffort.slice/\
         kubelet-kubepods-besteffort-pod{escaped}.slice"
    );
    for path in [
        format!("kubepods/pod{UID}"),
        format!("kubepods/burstable/pod{UID}"),
        format!("kubepods.slice/kubepods-pod{escaped}.slice"),
        format!("kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{escaped}.slice"),
        format!("system.slice/docker-0f3a.scope/{kind}"),
        kind,
    ] {
        let (_dir, root) = tree(&[&format!("{path}/crio-77.scope"), "system.slice/web.service"]);
        let survey = survey(&mut Surveyor::default(), &root, &knowing([pod(&[marked()])]));
        assert_eq!(classes(&survey), [("team/job", true)], "{path}");
        assert_eq!(survey.members[0].cgroup.path(), Path::new(&path));
        assert_eq!(survey.not_ready, None);
    }
}

#[test]
fn a_static_pod_is_found_by_its_hash_and_is_never_offline() {
    let (_dir, root) =
        tree(&["kubepods/burstable/pod9f86d081884c7d659a2feaa0c55ad015", "kubepods/podunknown"]);
    let mirror = (
        "metadata/annotations",
        json!({"kubernetes.io/config.mirror": "9f86d081884c7d659a2feaa0c55ad015"}),
    );
    let survey = survey(&mut Surveyor::default(), &root, &knowing([pod(&[marked(), mirror])]));
    assert_eq!(classes(&survey), [("kubepods/podunknown", false), ("team/job", false)]);
    assert_eq!(survey.warnings, ["the pod team/job stays online: it is a static pod"]);
}

#[test]
fn a_cgroup_that_is_only_named_like_the_kubelets_makes_nothing_offline() {
    let (_dir, root) = tree(&["kubepods", &format!("system.slice/web.service/kubepods/pod{UID}")]);
    assert_eq!(classes(&survey(&mut Surveyor::default(), &root, &knowing([pod(&[marked()])]))), []);
}

#[test]
fn a_pod_that_is_deleted_by_force_stays_offline_while_its_cgroup_lasts() {
    let ((_dir, root), mut surveyor) =
        (tree(&[&format!("kubepods/pod{UID}")]), Surveyor::default());
    assert!(survey(&mut surveyor, &root, &Known::default()).not_ready.is_some());
    survey(&mut surveyor, &root, &knowing([pod(&[marked()])]));
    assert_eq!(classes(&survey(&mut surveyor, &root, &Known::default())), [("team/job", true)]);
}

#[test]
fn the_kubelets_threshold_is_what_it_keeps_from_the_pods_limit() {
    let (dir, root) = tree(&["kubepods"]);
    fs::write(dir.path().join("kubepods/memory.max"), Bytes::mib(8000).0.to_string()).unwrap();
    for (allocatable, reserve) in [(None, 228), (Some(7250), 878), (Some(4000), 228)] {
        let known = Known { allocatable_memory: allocatable.map(Bytes::mib), ..Known::default() };
        let survey = survey(&mut Surveyor::default(), &root, &known);
        let reserves: Vec<_> = survey.thresholds.iter().map(|(_, it)| it.reserve).collect();
        assert_eq!(reserves, [Bytes::mib(reserve); 2]);
    }
}

#[test]
fn a_kill_spares_the_sandbox_and_cri_os_monitors_but_nothing_that_is_large() {
    let names = ["crio-conmon-a.scope", "crio-conmon-b.scope", "crio-a.scope", "crio-b.scope"];
    let (dir, pod) = tree(&names);
    // Directories are not numbered in the order of their making, as cgroups are.
    let mut by_age = pod.children().unwrap();
    by_age.retain(|(_, name)| !name.to_string_lossy().contains("conmon"));
    by_age.sort();
    let killed = |first_uses: u64, processes: &str| -> Vec<_> {
        let stat = "active_file 0\ninactive_file 0\nslab_reclaimable 0\nshmem 0\nfile_mapped 0\n";
        let size = Bytes::mib(first_uses).0.to_string();
        for (file, text) in
            [("memory.stat", stat), ("memory.current", &size), ("cgroup.procs", processes)]
        {
            fs::write(dir.path().join(&by_age[0].1).join(file), text).unwrap();
        }
        layout::containers(&pod).unwrap().iter().map(Cgroup::id).collect()
    };
    assert_eq!(killed(1, "10\n"), [by_age[1].0]);
    assert_eq!(killed(100, "10\n"), [by_age[0].0, by_age[1].0]);
    assert_eq!(killed(1, "10\n11\n").len(), 2);
}

#[test]
fn a_pod_is_a_named_service_only_if_an_online_entry_matches_it() {
    let (_dir, root) = tree(&[&format!("kubepods/pod{UID}")]);
    let known = knowing([pod(&[("metadata/labels", json!({"app": "shop"}))])]);
    let count_named = |config: &str| {
        let survey = Surveyor::default().survey(&root, (&known, &settings(config)), &[]);
        survey.named_services.map(|named| named.len())
    };
    assert_eq!(count_named(""), None);
    assert_eq!(count_named("[[kubernetes.online]]\nlabels = { app = 'shop' }"), Some(1));
    assert_eq!(count_named("[[kubernetes.online]]\nnamespaces = ['other']"), Some(0));
    assert!(crate::read_config("[[kubernetes.online]]").is_err());
}
