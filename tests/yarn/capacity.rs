//! The node's size and its taints, as the real scheduler sees them.

use std::fs;

use anyhow::Result;
use levee_tests::hadoop::{
    Application, BRISK, CONFIGURED, Container, LEAST, MANAGERS, PREEMPTED, STEADY, YarnNode, order,
};
use levee_tests::{Load, RESERVE, levee, mib, wait_until};
use nix::sys::signal::Signal;
use serde_json::Value;

const CHECKPOINT: &str = "/var/lib/levee/yarn.json";

#[test]
fn an_idle_node_grows_to_its_ceiling_and_pressure_shrinks_it_without_a_kill() -> Result<()> {
    let mut node = YarnNode::new()?;
    // An operator's resize, whose deadline has passed at once and stays in force.
    order("resize 1536 2 0")?;
    node.wait_for_size((1536, 2))?;
    node.guard(mib(4096), &format!("{MANAGERS}{BRISK}"))?;

    node.wait_for_size(node.ceiling()?)?;
    let job = Application::submit("default", 0)?;
    let tasks = (0..6).map(|_| job.task()).collect::<Result<Vec<_>>>()?;
    let allocated = 7 * LEAST.0;
    assert!(allocated > CONFIGURED.0);
    let agent = node.agent()?;
    assert_eq!(agent.status()?["capacity"]["configured"]["memory_bytes"], mib(CONFIGURED.0));
    wait_until("a gain", || Ok(agent.status()?["gain"]["memory_bytes"].as_i64() > Some(0)))?;

    tasks[0].run(Load::GrowUntilAvailable(RESERVE + mib(50)))?;
    wait_until("a node smaller than its containers", || {
        Ok(node.size()?.is_some_and(|it| it.0 < allocated / 2))
    })?;
    agent.watch_for(5)?;
    assert!(tasks.iter().chain([&job.master]).all(Container::is_running));
    assert_eq!(agent.victims()?, [""; 0]);
    Ok(())
}

#[test]
fn a_taint_stops_new_containers_kills_none_and_is_an_attribute() -> Result<()> {
    let mut node = YarnNode::new()?;
    node.guard(mib(4096), &format!("{MANAGERS}{STEADY}node.lifecycle = 'spot instance'"))?;
    let job = Application::submit("default", 0)?;
    let task = job.task()?;

    levee("taint high-disk")?;
    node.wait_for_size(LEAST)?;
    job.ask()?;
    wait_until("the attribute", || Ok(order("node")?["attributes"]["taint-high-disk"] == "true"))?;
    let attributes = &order("node")?["attributes"];
    assert_eq!(
        [&attributes["cpuarch"], &attributes["lifecycle"], &attributes["accepts-offline"]],
        ["x86_64", "spot-instance", "false"]
    );
    for _ in 0..5 {
        node.agent()?.settle()?;
        assert_eq!(job.started()?.len(), 1);
    }
    assert!(task.is_running() && job.master.is_running());

    levee("taint high-disk --clear")?;
    node.wait_for_size(CONFIGURED)?;
    wait_until("the container that had to wait", || Ok(job.started()?.len() == 2))
}

#[test]
fn need_to_stop_drains_blamelessly_and_then_runs_the_stop_command() -> Result<()> {
    let mut node = YarnNode::new()?;
    let stop =
        "taints.need_to_stop = { drain = '4s', stop_command = ['/usr/bin/ls', '/run/containers'] }";
    node.guard(mib(4096), &format!("{MANAGERS}{STEADY}{stop}"))?;
    let job = Application::submit("default", 0)?;
    let task = job.task()?;

    levee("taint need-to-stop")?;
    node.agent()?.wait_for_record("stop-command")?;

    assert!(!task.is_running() && !job.master.is_running());
    let diagnostics =
        || order(&format!("application {}", job.id)).map(|it| it["diagnostics"].to_string());
    wait_until("the master's end to be known", || Ok(diagnostics()?.contains("need-to-stop")))?;
    assert!(diagnostics()?.contains(&format!("exitCode: {PREEMPTED}")), "{}", diagnostics()?);
    Ok(())
}

#[test]
fn the_size_is_set_again_after_a_failover_and_after_the_node_manager_restarts() -> Result<()> {
    let mut node = YarnNode::new()?;
    let job = Application::submit("default", 0)?;
    let task = job.task()?;
    node.guard(mib(150), &format!("{MANAGERS}{STEADY}"))?;
    node.traits(&task)?;

    order("activate 0")?;
    levee("taint high-load")?;
    node.wait_for_warning("cannot resize the node")?;
    task.start(Load::growing())?;
    task.wait_until_dead()?;
    assert_eq!(node.agent()?.victims()?, [task.name()]);

    order("activate 2")?;
    node.wait_for_size(LEAST)?;
    // At that size the NodeManager is allowed to register again.
    order("activate 1")?;
    node.wait_for_size(LEAST)?;

    levee("taint high-load --clear")?;
    node.guard(mib(4096), &format!("{MANAGERS}{BRISK}"))?;
    node.wait_for_size(node.ceiling()?)?;
    let resizes = || -> Result<usize> {
        let records = node.agent()?.records(&["capacity"])?;
        let from = format!("from {} MB", CONFIGURED.0);
        Ok(records.iter().filter(|it| it["summary"].to_string().contains(&from)).count())
    };
    let before = resizes()?;
    node.restart_node_manager()?;
    wait_until("a resize from the configured size", || Ok(resizes()? > before))?;
    node.wait_for_size(node.ceiling()?)?;
    assert_eq!(node.kernel_oom_kills()?, 0);
    Ok(())
}

#[test]
fn the_size_lasts_through_a_restart_and_goes_back_when_levee_is_removed() -> Result<()> {
    let mut node = YarnNode::new()?;
    let (config, ceiling) = (format!("{MANAGERS}{BRISK}"), node.ceiling()?);
    node.guard(mib(4096), &config)?;
    node.wait_for_size(ceiling)?;
    node.agent()?.watch_for(2)?;
    let records = node.agent()?.records(&["capacity"])?.len();

    node.guard(mib(4096), &config)?;
    node.agent()?.watch_for(5)?;
    assert_eq!(
        (node.size()?, node.agent()?.records(&["capacity"])?.len()),
        (Some(ceiling), records)
    );

    // After a week the deadline for killing is put off again, by a step there and back.
    node.agent()?.end(Signal::SIGTERM)?;
    let mut known: Value = serde_json::from_slice(&fs::read(CHECKPOINT)?)?;
    known["resized_at"]["secs_since_epoch"] = 0.into();
    fs::write(CHECKPOINT, known.to_string())?;
    node.guard(mib(4096), &config)?;
    wait_until("the renewal", || Ok(node.agent()?.records(&["capacity"])?.len() == records + 1))?;
    assert_eq!(node.size()?, Some(ceiling));

    node.agent()?.end(Signal::SIGTERM)?;
    assert!(levee("uninstall")?.contains("back at 1280 MB and 2 vcores"));
    assert_eq!(node.size()?, Some(CONFIGURED));

    // So it does if the configuration drops the platform.
    node.guard(mib(4096), &config)?;
    node.wait_for_size(ceiling)?;
    node.guard(mib(4096), "")?;
    node.wait_for_size(CONFIGURED)
}
