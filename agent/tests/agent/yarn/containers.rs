use std::path::{Path, PathBuf};
use std::sync::Arc;

use levee::cgroup::Cgroup;
use levee::model::survey::Survey;
use levee::platform::yarn::Seen;
use levee::platform::yarn::ids::ContainerId;
use levee::platform::yarn::known::Known;
use levee::platform::yarn::node_manager::Container;
use levee::platform::yarn::resource_manager::{Application, Master};
use levee::platform::yarn::survey::{Rules, Surveyor};
use tempfile::TempDir;

use super::ENABLED;
use crate::{read_config, sample};

const APP: &str = "application_17_0001";
const TASK: &str = "container_17_0001_01_000002";

fn tree(cgroups: &[&str]) -> (TempDir, Arc<Cgroup>) {
    let dir = tempfile::tempdir().unwrap();
    cgroups.iter().for_each(|path| std::fs::create_dir_all(dir.path().join(path)).unwrap());
    let root = Cgroup::root_at(dir.path()).unwrap();
    (dir, Arc::new(root))
}

fn survey(surveyor: &mut Surveyor, root: &Arc<Cgroup>, config: &str, seen: &Seen) -> Survey {
    let config = read_config(format!("{ENABLED}{config}")).unwrap();
    let vital = [(PathBuf::from("vital/levee"), "Levee itself")];
    surveyor.survey(root, (&config.yarn, &config.protect), (&Known::default(), seen), &vital)
}

#[test]
fn ids_may_have_an_epoch_and_any_number_of_digits() {
    let id = ContainerId::parse("container_e104_17_123456_112_1000001").unwrap();
    assert_eq!((&*id.application, id.attempt, id.is_first), ("application_17_123456", 112, false));
    for text in [
        "container_",
        "container_e1",
        "container_17_1_1",
        "container_17_+1_1_1",
        "container_17_1_1_1_1",
        "docker",
    ] {
        assert_eq!(ContainerId::parse(text), None, "{text}");
    }
}

#[test]
fn only_containers_are_offline_and_a_pattern_finds_their_parent() {
    let (_dir, root) =
        tree(&[&format!("pod/yarn/{TASK}/docker"), "pod/yarn/nodemanager", "vital/levee"]);
    let found =
        survey(&mut Surveyor::default(), &root, "yarn.cgroup = '/*/yarn'", &Seen::default());
    let mut classes: Vec<_> = found
        .members
        .iter()
        .map(|it| (it.workload.job().as_str(), it.workload.offline.is_some()))
        .collect();
    classes.sort();
    assert_eq!(classes, [(APP, true), ("pod/yarn/nodemanager", false)]);
    assert!(found.not_ready.is_none() && found.roots[0].has_strays);
    assert!((found.roots[0].describe)(Path::new("pod/yarn/newborn")).never_kill);

    let refused =
        survey(&mut Surveyor::default(), &root, "yarn.cgroup = 'vital'", &Seen::default());
    assert!(refused.members.is_empty() && refused.not_ready.unwrap().contains("Levee itself"));
}

#[test]
fn the_master_is_the_container_that_the_resource_manager_names_or_else_the_first() {
    let protected = |master: Option<Master>, is_choosy| {
        let application = |master| Some(Application { queue: "q".into(), priority: 0, master });
        let applications = master.map(|it| (APP.to_owned(), application(it))).into_iter().collect();
        let rules = Rules { applications, protect_masters: true, is_choosy };
        ["01_000001", "01_000002", "02_000001"].map(|it| {
            rules.traits(&ContainerId::parse(&format!("container_17_0001_{it}")).unwrap()).protected
        })
    };
    assert_eq!(protected(Some(Master::In(TASK.into())), true), [false, true, true]);
    assert_eq!(protected(Some(Master::Unmanaged), true), [false; 3]);
    assert_eq!(protected(Some(Master::Hidden), true), [true, false, true]);
    assert_eq!(protected(None, false), [true, false, true]);
    // Its queue might be a protected one.
    assert_eq!(protected(None, true), [true; 3]);
}

#[test]
fn only_a_container_that_lasts_without_a_cgroup_fails_readiness() {
    let ((dir, root), mut surveyor) = (tree(&["hadoop-yarn"]), Surveyor::default());
    let mut is_ready = |round, id: &str| {
        let container = Container {
            id: id.into(),
            user: "u".into(),
            is_running: true,
            size: Default::default(),
        };
        let seen = Seen { containers: vec![container], round, ..Seen::default() };
        survey(&mut surveyor, &root, "", &seen).not_ready.is_none()
    };
    assert!(is_ready(1, "a") && is_ready(2, "b") && is_ready(3, TASK) && is_ready(4, TASK));
    assert!(!is_ready(5, TASK) && !is_ready(6, "c"));
    std::fs::create_dir(dir.path().join("hadoop-yarn").join(TASK)).unwrap();
    assert!(is_ready(7, TASK));
}

#[test]
fn a_checkpoint_of_format_1_opens_whole() {
    let (file, copy) = (sample("format-1/yarn.json"), tempfile::NamedTempFile::new().unwrap());
    let known = Known::load(&file).unwrap();
    assert!(known.resized_through.is_some() && !known.applications.is_empty());
    known.store(copy.path()).unwrap();
    assert_eq!(std::fs::read(copy).unwrap(), std::fs::read(file).unwrap());
}
