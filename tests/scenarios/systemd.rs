//! Under real systemd, with `stress-ng` as the batch work.

use std::process::Command;

use anyhow::Result;
use levee_tests::{Node, PROGRAMS, kernel, levee, mib, run, wait_until};
use nix::sys::signal::Signal;

/// Starts a unit that takes `size` and keeps it.
pub fn start(unit: &str, slice: &str, size: &str) -> Result<()> {
    let stress = format!(
        "stress-ng --no-oom-adjust --vm 1 --vm-bytes {size} --vm-populate --vm-hang 0 --vm-keep --vm-method zero-one"
    );
    run(&format!(
        "systemd-run --property=DefaultDependencies=no --unit={unit} --slice={slice} {stress}"
    ))
    .map(drop)
}

pub fn property(unit: &str, name: &str) -> Result<String> {
    Ok(run(&format!("systemctl show --value --property={name} {unit}"))?.trim().into())
}

pub fn start_and_fill(unit: &str, slice: &str, mebibytes: i64) -> Result<()> {
    start(unit, slice, &format!("{mebibytes}m"))?;
    wait_until("the unit to fill", || {
        Ok(property(unit, "MemoryCurrent")?.parse().is_ok_and(|size: i64| size >= mib(mebibytes)))
    })
}

pub fn was_killed(unit: &str) -> Result<()> {
    wait_until("the unit to end", || Ok(property(unit, "ActiveState")? == "failed"))?;
    assert_eq!(property(unit, "Result")?, "signal");
    Ok(())
}

#[test]
fn guards_offline_slice_by_default_although_it_appears_later() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(400))?.guard_with("", "", "")?;
    node.at_end("systemctl stop small web");
    assert_eq!(node.agent()?.status()?["warnings"], serde_json::json!([]));
    start_and_fill("web", "system.slice", 150)?;
    start_and_fill("small", "offline.slice", 20)?;

    start("runaway", "offline.slice", "1200m")?;

    was_killed("runaway")?;
    assert_eq!(node.agent()?.victims()?, ["offline.slice/runaway.service"]);
    assert_eq!([property("web", "ActiveState")?, property("small", "ActiveState")?], ["active"; 2]);
    Ok(())
}

#[test]
fn finds_units_by_pattern_with_their_priority_and_protection() -> Result<()> {
    let config = "
        [[host.offline]]
        unit = 'backup-*.service'
        queue = 'nightly'
        [[host.offline]]
        unit = 'report-*.service'
        priority = 5
        [[host.offline]]
        unit = 'crawl@*.service'
        [[protect.queue]]
        name = 'nightly'
    ";
    let node = Node::new()?.with_headroom(mib(600))?.guard_with("", config, "")?;
    node.at_end("systemctl stop backup-db database");
    start_and_fill("backup-db", "system.slice", 200)?;
    start_and_fill("crawl@1", "work-crawl.slice", 80)?;
    start_and_fill("database", "system.slice", 150)?;

    start("report-sales", "system.slice", "1200m")?;

    was_killed("report-sales")?;
    let victims =
        ["work.slice/work-crawl.slice/crawl@1.service", "system.slice/report-sales.service"];
    assert_eq!(node.agent()?.victims()?, victims);
    assert_eq!(
        [property("backup-db", "ActiveState")?, property("database", "ActiveState")?],
        ["active"; 2]
    );
    Ok(())
}

#[test]
fn exec_starts_a_scope_in_the_slice_and_idle_priority_outlasts_a_daemon_reload() -> Result<()> {
    let node = Node::new()?.guard_with("", "", "")?;
    node.at_end("systemctl stop job.scope");
    let is_idle =
        || Ok(kernel::read(kernel::cgroup("offline.slice/cpu.idle")).is_ok_and(|it| it == "1"));
    assert_eq!(levee("exec -- busybox echo ${HOME}")?, "${HOME}\n");

    let exec = "exec --name job -- busybox sleep 600".split(' ');
    let mut job = Command::new(format!("{PROGRAMS}/levee")).args(exec).spawn()?;
    wait_until("the scope", || {
        Ok(property("job.scope", "ControlGroup")? == "/offline.slice/job.scope")
    })?;
    wait_until("idle priority", is_idle)?;

    run("systemctl set-property --runtime offline.slice CPUWeight=40")?;
    run("systemctl daemon-reload")?;
    node.agent()?.settle()?;
    wait_until("idle priority again", is_idle)?;
    node.agent()?.end(Signal::SIGTERM)?;
    assert_eq!(kernel::read(kernel::cgroup("offline.slice/cpu.weight"))?, "40");
    job.kill()?;
    Ok(job.wait().map(drop)?)
}

#[test]
fn a_unit_and_a_scope_wait_for_room_and_the_unit_then_has_it_kept() -> Result<()> {
    let config = "taints.low_resource.mode = 'off'";
    let node = Node::new()?.with_headroom(mib(600))?.guard_with("", config, "")?;
    node.at_end("systemctl stop first second");
    let admission = |key: &str| anyhow::Ok(node.agent()?.status()?["admission"][key].clone());
    start_and_fill("first", "offline.slice", 350)?;
    let mut second = Command::new("systemd-run");
    second.args([
        "--no-block",
        "--unit=second",
        "--slice=offline.slice",
        "-pDefaultDependencies=no",
    ]);
    second.arg(format!("-pExecStartPre={PROGRAMS}/levee wait --memory 400MiB"));
    assert!(second.args(["sleep", "600"]).status()?.success());
    wait_until("the unit to wait", || {
        Ok(admission("waiting")?[0]["workload"] == "offline.slice/second.service")
    })?;

    run("systemctl stop first")?;

    wait_until("the unit to run", || Ok(property("second", "SubState")? == "running"))?;
    node.agent()?.watch_for(7)?;
    assert!(admission("promised_bytes")?.as_i64() > Some(mib(350)));
    let exec = "exec --memory 400MiB --wait --retry 1 -- busybox true".split(' ');
    let mut scope = Command::new(format!("{PROGRAMS}/levee")).args(exec).spawn()?;
    wait_until("the scope to wait", || Ok(!admission("waiting")?[0].is_null()))?;
    run("systemctl stop second")?;
    assert!(levee_tests::wait_for("the scope to end", || Ok(scope.try_wait()?))?.success());
    Ok(())
}
