//! Which containers are offline.

use std::fs;

use anyhow::Result;
use levee_tests::{Load, expect, levee, levee_json, mib, unless_unguarded, wait_until};
use serde_json::json;

use super::engine::Engine;
use super::{
    CONFIGURATION, OFFLINE, ON, evictions, guard, host, policy_of, shell, wait_for_eviction,
};

fn evicts_a_labelled_runaway_and_nothing_else(start: fn() -> Result<Engine>) -> Result<()> {
    let (node, engine) = (host()?, start()?);
    let web = engine.workload("web", "")?;
    web.run(Load::resident(mib(100)))?;
    let node = guard(node, ON)?;

    let ended = engine.runaway("report", OFFLINE)?;

    expect!(node.kernel_oom_kills()? == 0, "the kernel's OOM killer ran");
    assert_eq!(ended.code, Some(137), "{}", ended.errors);
    wait_for_eviction(&format!("{}report", engine.prefix))?;
    assert_eq!(evictions()?.len(), 1);
    assert!(policy_of(&format!("{}web", engine.prefix))?.is_null());
    assert_eq!(levee_json("status")?["warnings"], json!([]));
    web.run(Load::Free).map(drop)
}

#[test]
fn docker_evicts_a_labelled_runaway() -> Result<()> {
    evicts_a_labelled_runaway_and_nothing_else(Engine::docker)
}

#[test]
fn podman_evicts_a_labelled_runaway() -> Result<()> {
    evicts_a_labelled_runaway_and_nothing_else(Engine::podman)
}

#[test]
fn rootless_docker_evicts_a_labelled_runaway() -> Result<()> {
    evicts_a_labelled_runaway_and_nothing_else(Engine::rootless_docker)
}

#[test]
fn rootless_podman_evicts_a_labelled_runaway() -> Result<()> {
    evicts_a_labelled_runaway_and_nothing_else(Engine::rootless_podman)
}

#[test]
fn compose_and_selectors_choose_by_label_name_and_image_and_a_reload_changes_that() -> Result<()> {
    let (node, docker) = (host()?, Engine::docker()?);
    let selectors = "
        [[containers.offline]]
        name = 'ci-*'
        priority = -5
        [[containers.offline]]
        image = 'docker.io/library/crawler'
        [[containers.online]]
        name = 'shop-web-*'
    ";
    let _node = guard(node, &format!("{ON}{selectors}"))?;
    let service = "image: base, command: [busybox, sleep, 1d], network_mode: none";
    let compose = format!(
        "services:\n  web: {{{service}, labels: {{team: data}}}}\n  worker: {{{service}, labels: [levee.sh/class=offline]}}\n"
    );
    fs::write("/srv/compose.yaml", compose)?;
    docker.call("compose -p shop -f /srv/compose.yaml up -d")?;
    docker.call("tag base crawler:v2")?;
    docker.sleeper("ci-1", "")?;
    docker.sleeper("ci-cache", "--label levee.sh/class=online")?;
    docker.sleeper("spider", "crawler:v2")?;
    docker.sleeper("typo", "--label levee.sh/class=ofline")?;

    for (name, priority) in [("shop-worker-1", 0), ("ci-1", -5), ("spider", 0)] {
        assert_eq!(policy_of(name)?["priority"], priority, "{name}");
        assert!(levee("check")?.contains(&format!("on this host now: {name}")));
    }
    for name in ["shop-web-1", "ci-cache", "typo"] {
        assert!(policy_of(name)?.is_null(), "{name}");
    }
    let status = levee("status")?;
    assert!(status.contains("the container typo is online, since its label"), "{status}");
    assert!(
        status.lines().any(|line| line.contains("shop-web-1") && line.contains("a named service"))
    );

    let by_team = format!("{ON}[[containers.offline]]\nlabels = {{ team = 'data' }}");
    fs::write(CONFIGURATION, unless_unguarded(&by_team))?;
    shell("systemctl reload levee")?;
    wait_until("the new classes", || {
        Ok(!policy_of("shop-web-1")?.is_null() && policy_of("ci-1")?.is_null())
    })
}

#[test]
fn podmans_pods_and_units_are_found_and_a_container_in_the_slice_stays_the_hosts() -> Result<()> {
    let (node, podman) = (host()?, Engine::podman()?);
    let node = guard(node, ON)?;
    node.at_end("podman pod rm -af");
    podman.call("pod create --infra=false --name batch")?;
    podman.sleeper("in-pod", &format!("--pod batch {OFFLINE}"))?;
    podman.sleeper("in-slice", "--cgroup-parent offline.slice")?;
    // This is how Quadlet's units run a container.
    shell(&format!(
        "systemd-run --collect --unit quadlet -p Delegate=yes podman run --cgroups=split --network none \
         --name in-unit {OFFLINE} base busybox sleep 1d"
    ))?;

    for name in ["in-pod", "in-unit", &podman.cgroup("in-slice")?] {
        expect!(!policy_of(name)?.is_null(), "{name} is online");
    }
    assert_eq!(levee_json("status")?["warnings"], json!([]));
    Ok(())
}

#[test]
fn an_engine_whose_files_are_elsewhere_is_asked_through_its_socket() -> Result<()> {
    let node = host()?;
    shell("mkdir -p /run/systemd/system/docker.service.d
           printf '[Service]\nEnvironment=DOCKER_OPTS=--data-root=/srv/docker\n' > /run/systemd/system/docker.service.d/root.conf
           systemctl daemon-reload")?;
    node.at_end("systemctl daemon-reload");
    node.at_end("rm -r /run/systemd/system/docker.service.d");
    let docker = Engine::docker()?;
    assert_eq!(docker.call("info --format '{{.DockerRootDir}}'")?, "/srv/docker");
    let _node = guard(node, ON)?;

    docker.sleeper("elsewhere", OFFLINE)?;

    expect!(!policy_of("elsewhere")?.is_null(), "it is online");
    Ok(())
}

#[test]
fn the_readmes_commands_guard_a_docker_host() -> Result<()> {
    let (node, docker) = (host()?, Engine::docker()?);
    shell(&format!("cp /srv/shipped.toml {CONFIGURATION}; systemctl start levee"))?;
    assert!(levee("doctor")?.contains("Docker or Podman is installed"));
    let readme = include_str!("../../../README.md");
    let commands = readme.lines().filter_map(|line| line.strip_prefix("sudo "));
    for command in commands.filter(|it| it.starts_with("sed") || it.starts_with("systemctl reload"))
    {
        shell(if unless_unguarded("").is_empty() { command } else { "true" })?;
    }
    let service = node.after("service", Load::GrowUntilAvailable(mib(600)))?;

    assert_eq!(docker.runaway("job", OFFLINE)?.code, Some(137));

    expect!(service.is_running() && node.kernel_oom_kills()? == 0, "the kernel's OOM killer ran");
    wait_for_eviction("job").map(drop)
}
