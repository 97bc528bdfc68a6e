//! Under real systemd, with `stress-ng` as the batch work.

use anyhow::Result;
use levee_tests::{Node, mib, run, wait_until};

/// Starts a unit that takes `size` and keeps it.
fn start(unit: &str, slice: &str, size: &str) -> Result<()> {
    let stress = format!(
        "stress-ng --no-oom-adjust --vm 1 --vm-bytes {size} --vm-populate --vm-hang 0 --vm-keep --vm-method zero-one"
    );
    run(&format!(
        "systemd-run --property=DefaultDependencies=no --unit={unit} --slice={slice} {stress}"
    ))
    .map(drop)
}

fn property(unit: &str, name: &str) -> Result<String> {
    Ok(run(&format!("systemctl show --value --property={name} {unit}"))?.trim().into())
}

fn start_and_fill(unit: &str, slice: &str, mebibytes: i64) -> Result<()> {
    start(unit, slice, &format!("{mebibytes}m"))?;
    wait_until("the unit to fill", || {
        Ok(property(unit, "MemoryCurrent")?.parse().is_ok_and(|size: i64| size >= mib(mebibytes)))
    })
}

fn was_killed(unit: &str) -> Result<()> {
    wait_until("the unit to end", || Ok(property(unit, "ActiveState")? == "failed"))?;
    assert_eq!(property(unit, "Result")?, "signal");
    Ok(())
}

#[test]
fn guards_offline_slice_by_default_although_it_appears_later() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(400))?.guard_with("", "", "")?;
    node.change("busybox true", "systemctl stop small web")?;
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
    node.change("busybox true", "systemctl stop backup-db database")?;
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
