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
