//! Containers' cgroups, the engines' files, and the selectors.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use levee::model::config::containers::Container;
use levee::platform::containers::engines::{Engine, Places};
use levee::platform::containers::layout::Kind;
use serde_json::json;

use crate::read_config;

const ID: &str = "b6ec99cfaba21744b40642a1fbfe468ba373fe9758c9a07cfeba387c3da35e2b";
const STEP: &str = "azp83czq3cxmoa6cekkyk7xth";

#[test]
fn containers_and_steps_are_known_by_their_cgroups_under_either_driver() {
    let kind = |path: &str| Kind::of(Path::new(&path.replace("ID", ID).replace("STEP", STEP)));
    for (engine, paths) in [
        (
            Engine::Docker,
            &["system.slice/docker-ID.scope", "docker/ID", "system.slice/system.slice:docker:ID"][..],
        ),
        (
            Engine::Podman,
            &[
                "machine.slice/libpod-ID.scope",
                "libpod_parent/libpod-ID",
                "a.service/libpod-payload-ID",
            ],
        ),
    ] {
        for path in paths {
            assert_eq!(kind(path), Some(Kind::Container { engine, id: ID.into() }), "{path}");
        }
    }
    for path in [
        "system.slice/system.slice:docker:STEP",
        "docker/buildkit/STEP",
        "buildkit/STEP",
        "docker/buildx/ID/buildkit/STEP",
        "user.slice/user-1.slice/user@1.service/app.slice/STEP",
        "system.slice/crun-buildah-buildah34.scope",
        "buildah-buildah34",
    ] {
        assert!(matches!(kind(path), Some(Kind::BuildStep(_))), "{path}");
    }
    for path in [
        "system.slice/docker.service",
        "machine.slice/libpod-conmon-ID.scope",
        "system.slice/cri-containerd-ID.scope",
        "system.slice/STEP",
        "user.slice/user-1.slice/user@1.service/app.slice/STEP.scope",
        "system.slice/buildah-cache.service",
    ] {
        assert_eq!(kind(path), None, "{path}");
    }
}

#[test]
fn dockers_files_give_only_the_wanted_labels_and_tell_a_legacy_step_from_a_service() {
    let root = tempfile::tempdir().unwrap();
    let (dir, keys) =
        (root.path().join("containers").join(ID), BTreeSet::from(["team".to_owned()]));
    fs::create_dir_all(&dir).unwrap();
    let places = Places {
        engine: Engine::Docker,
        directories: vec!["/nowhere".into(), root.path().into()],
        socket: "".into(),
    };
    assert_eq!(places.read(ID, &keys), None);
    let read = |image: &str, log: &str, restart: &str| {
        let config = json!({"Image": image, "Healthcheck": {"Test": ["NONE"]}, "Labels": {"team": "data", "password": "x"}});
        fs::write(
            dir.join("config.v2.json"),
            json!({"Name": "/web", "Config": config}).to_string(),
        )
        .unwrap();
        let host = json!({"LogConfig": {"Type": log}, "RestartPolicy": {"Name": restart}});
        fs::write(dir.join("hostconfig.json"), host.to_string()).unwrap();
        places.read(ID, &keys).unwrap()
    };
    let labels = [("team".into(), "data".into())].into();
    assert_eq!(
        read("base", "none", "no"),
        Container { name: "web".into(), image: "base".into(), labels, is_build_step: false }
    );
    let steps = [("none", "no"), ("json-file", "no"), ("none", "always")];
    assert_eq!(
        steps.map(|(log, restart)| read("sha256:9f", log, restart).is_build_step),
        [true, false, false]
    );
}

#[test]
fn an_image_matches_with_or_without_its_registry_and_tag() {
    let matches = |pattern: &str, image: &str| {
        let config = read_config(format!(
            "containers = {{ enabled = true, offline = [{{ image = '{pattern}' }}] }}"
        ));
        config
            .unwrap()
            .containers
            .classify(&Container { image: image.into(), ..Container::default() })
            .is_some()
    };
    for (pattern, image) in [
        ("python", "docker.io/library/python:3"),
        ("docker.io/library/python:3", "python:3"),
        ("python:latest", "python"),
        ("host:5000/batch/*", "host:5000/batch/crawl@sha256:9f"),
    ] {
        assert!(matches(pattern, image), "{pattern} {image}");
    }
    assert!(
        !matches("python", "python-api:3")
            && !matches("python:3", "python:2")
            && !matches("host", "host:5000/web")
    );
}

#[test]
fn each_switch_makes_only_its_own_work_offline() {
    let labelled = Container {
        labels: [("levee.sh/class".into(), " Offline".into())].into(),
        ..Container::default()
    };
    let step = Container { is_build_step: true, ..Container::default() };
    let classes = |config: &str| {
        let settings = read_config(config).unwrap().containers;
        [&labelled, &step, &Container::default()]
            .map(|container| settings.classify(container).is_some())
    };
    assert_eq!(classes("containers.enabled = true"), [true, false, false]);
    assert_eq!(classes("containers.builds = true"), [false, true, false]);
    let labels = [("levee.sh/class".into(), "online".into())].into();
    let only_like_a_step = Container { labels, ..step.clone() };
    let builds = read_config("containers.builds = true").unwrap().containers;
    assert!(builds.classify(&only_like_a_step).is_none());
    for (config, cause) in [
        ("containers.offline = [{ name = 'ci-*' }]", "enabled = true"),
        ("containers = { enabled = true, offline = [{ priority = 1 }] }", "at least one of"),
        ("notify.command = 'cat | mail root'", "needs a shell"),
        ("notify.actions = ['evicted']", "is not one of evict"),
        ("notify.webhook = 'example.com/hook'", "https://"),
    ] {
        let error = read_config(config).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
