//! Engines that fail, restart containers and pause them.

use anyhow::Result;
use levee_tests::{Load, expect, kernel, levee, levee_json, mib, wait_for, wait_until};

use super::engine::Engine;
use super::{OFFLINE, ON, evictions, guard, host, policy_of, shell, wait_for_eviction};

#[test]
fn guards_while_docker_is_hung_or_down_and_through_restarts_of_both() -> Result<()> {
    let (node, docker) = (host()?, Engine::docker()?);
    let names = ["while-hung", "while-down", "afterwards"];
    let mut starters = Vec::new();
    for name in names {
        let script = format!(
            "until [ -e /go/{name} ]; do busybox sleep 0.2; done; {}",
            super::loading(Load::growing())?
        );
        docker.call(&format!(
            "run -d --network none --name {name} {OFFLINE} -v /run/go:/go base busybox sh -c {}",
            shlex::try_quote(&script)?
        ))?;
        starters.push(move || {
            shell(&format!("touch /run/go/{name}")).and_then(|_| wait_for_eviction(name))
        });
    }
    node.at_end("rm -r /run/go");

    shell("systemctl kill --kill-whom=main --signal=STOP docker containerd")?;
    let node = guard(node, ON)?;
    let while_hung = starters[0]();
    shell("systemctl kill --kill-whom=main --signal=CONT docker containerd")?;
    while_hung?;

    shell(
        "systemctl stop docker.socket docker; systemctl kill --signal=KILL levee; systemctl restart levee",
    )?;
    let while_down = starters[1]();
    assert_eq!(shell("systemctl show --value -p ActiveState docker")?, "inactive");
    shell("systemctl start docker.socket docker")?;
    while_down?;

    starters[2]()?;
    expect!(node.kernel_oom_kills()? == 0, "the kernel's OOM killer ran");
    Ok(())
}

fn backs_off_and_can_be_stopped(start: fn() -> Result<Engine>) -> Result<()> {
    let (node, engine) = (host()?, start()?);
    let node = guard(node, ON)?;

    engine.runaway("leaky", &format!("--detach --restart always {OFFLINE}"))?;

    let waiting = wait_for("a long back-off", || {
        let waiting = levee_json("status")?["memory"]["backing_off"][0].clone();
        Ok((waiting["seconds_left"].as_f64() > Some(6.0)).then_some(waiting))
    })?;
    assert_eq!(waiting["workload"], "leaky");
    assert!(kernel::is_frozen(&engine.cgroup("leaky")?));
    // No start has failed for being frozen.
    assert_eq!(engine.inspect("leaky", ".RestartCount")?, evictions()?.len().to_string());
    engine.call("stop -t 1 leaky")?;
    assert_eq!(engine.inspect("leaky", ".State.Running")?, "false");
    expect!(node.kernel_oom_kills()? == 0, "the kernel's OOM killer ran");
    Ok(())
}

#[test]
fn dockers_restart_policy_meets_the_back_off() -> Result<()> {
    backs_off_and_can_be_stopped(Engine::docker)
}

#[test]
fn podmans_restart_policy_meets_the_back_off() -> Result<()> {
    backs_off_and_can_be_stopped(Engine::podman)
}

#[test]
fn a_paused_container_stays_paused_through_a_shortage_a_crash_and_a_reset() -> Result<()> {
    let (node, docker) = (host()?, Engine::docker()?);
    let paused = docker.workload("paused", OFFLINE)?;
    paused.run(Load::resident(mib(10)))?;
    let _node = guard(node, ON)?;
    expect!(!policy_of("paused")?.is_null(), "it is online");
    let cgroup = docker.cgroup("paused")?;
    docker.call("pause paused")?;

    docker.runaway("runaway", OFFLINE)?;
    wait_for_eviction("runaway")?;
    shell("systemctl kill --signal=KILL levee; systemctl restart levee")?;
    for command in ["pause", "resume", "reset"] {
        levee(command)?;
    }

    assert!(kernel::is_frozen(&cgroup) && evictions()?.len() == 1);
    docker.call("unpause paused")?;
    wait_until("the container to run", || Ok(!kernel::is_frozen(&cgroup)))?;
    paused.run(Load::Free).map(drop)
}
