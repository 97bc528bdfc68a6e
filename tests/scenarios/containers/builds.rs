//! Build steps.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use levee_tests::{Load, PROGRAMS, as_mib, expect, kernel, mib};

use super::engine::Engine;
use super::{evictions, guard, host, loading, shell, wait_for_eviction};

/// Runs `task`, and returns its result with the least memory that was available meanwhile.
fn watching_memory<T>(task: impl FnOnce() -> T) -> (T, i64) {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let readings = std::iter::from_fn(|| {
                thread::sleep(Duration::from_millis(3));
                (!is_done.load(Relaxed)).then(kernel::available)
            });
            readings.flatten().min()
        });
        let result = task();
        is_done.store(true, Relaxed);
        (result, watcher.join().ok().flatten().unwrap_or_default())
    })
}

fn ends_a_runaway_step_at_the_reserve(
    start: fn() -> Result<Engine>,
    step_name: &str,
) -> Result<()> {
    let (node, engine) = (host()?, start()?);
    let service = engine.workload("web", "")?;
    service.run(Load::resident(mib(100)))?;
    let node = guard(node, "containers.builds = true")?;

    let step = loading(Load::growing())?;
    let (built, least) = watching_memory(|| engine.build(&step));

    let (built, past) = (built?, node.reserve - least);
    println!("the step went {:.1} MiB past the reserve", as_mib(past));
    expect!(past <= mib(4) && node.kernel_oom_kills()? == 0, "it was not stopped in time");
    assert!(!built.success && past > -mib(48), "{}", built.errors);
    wait_for_eviction(&format!("{}{step_name}", engine.prefix))?;
    let next = engine.build(&loading(Load::resident(mib(100)))?)?;
    assert!(next.success, "{}", next.errors);
    assert_eq!(evictions()?.len(), 1);
    service.run(Load::Free).map(drop)
}

#[test]
fn a_runaway_step_of_buildkit_ends_at_the_reserve() -> Result<()> {
    ends_a_runaway_step_at_the_reserve(Engine::docker, "buildkit-")
}

#[test]
fn a_runaway_step_of_dockers_legacy_builder_ends_at_the_reserve() -> Result<()> {
    let legacy = || {
        let mut docker = Engine::docker()?;
        docker.client.insert_str(0, "env DOCKER_BUILDKIT=0 ");
        Ok(docker)
    };
    ends_a_runaway_step_at_the_reserve(legacy, "")
}

#[test]
fn a_runaway_step_of_podman_ends_at_the_reserve() -> Result<()> {
    ends_a_runaway_step_at_the_reserve(Engine::podman, "buildah-")
}

#[test]
fn a_runaway_step_of_rootless_podman_ends_at_the_reserve() -> Result<()> {
    ends_a_runaway_step_at_the_reserve(Engine::rootless_podman, "buildah-")
}

#[test]
fn a_runaway_step_of_rootless_docker_ends_at_the_reserve() -> Result<()> {
    ends_a_runaway_step_at_the_reserve(Engine::rootless_docker, "buildkit-")
}

/// Nothing can be pulled or compiled here. So the base image is made of Debian's packages, with
/// libelf among them, and the first stage's `cargo` only copies the agent that is under test.
#[test]
fn the_projects_dockerfile_builds_and_runs_with_both_engines() -> Result<()> {
    let _node = host()?;
    shell(&format!(
        r#"mkdir -p /srv/source /srv/rust; cd /srv/source; cp /usr/share/doc/levee/{{Dockerfile,LICENSE-*}} .
        cp /usr/bin/levee prebuilt
        printf '#!/bin/sh\nmkdir -p target/release; cp prebuilt target/release/levee\n' > /srv/rust/cargo
        printf 'FROM debian:bookworm-slim\nCOPY cargo /usr/bin/\n' > /srv/rust/Dockerfile; chmod +x /srv/rust/cargo
        test -e {PROGRAMS}/debian.tar"#
    ))?;
    for start in [Engine::docker, Engine::podman] {
        let engine = start()?;
        engine.call(&format!(
            "import {PROGRAMS}/debian.tar docker.io/library/debian:bookworm-slim"
        ))?;
        engine.call("build --network none -t docker.io/library/rust:1.95-bookworm /srv/rust")?;

        engine.call("build --network none -t levee /srv/source")?;

        let flags = "--privileged --pid host --cgroupns host --network host -v /sys/fs/cgroup:/sys/fs/cgroup";
        let report = engine.call(&format!("run --rm {flags} levee doctor"))?;
        assert!(
            report.contains("ok      memory probe: by") && report.contains("can be protected"),
            "{report}"
        );
    }
    Ok(())
}
