//! More alarms, workloads and nesting than there is room for.

use anyhow::Result;
use levee_tests::{Load, Node, Pages, kernel, mib, wait_until};
use nix::sys::signal::Signal;

use super::still_holds_the_line;
use crate::lifecycle::tight_node;

/// Moving a process between cgroups otherwise waits milliseconds for the other CPUs.
fn with_quick_moves(node: Node) -> Result<Node> {
    let remount = |options| format!("busybox mount -o remount{options} none /sys/fs/cgroup");
    node.change(&remount(",favordynmods"), &remount("")).map(|()| node)
}

#[test]
fn a_kill_by_the_probe_is_audited_although_the_ring_buffer_was_full() -> Result<()> {
    let node = tight_node()?.guard("")?;
    let (agent, offender) = (node.agent()?, node.idle("batch/offender")?);
    // Each 8 MiB raises an alarm. These pages are charged without being cleared, which is quick.
    let dir = node.mount("/run/huge", "-t tmpfs -o huge=always tmpfs")?.display().to_string();
    let script = format!(
        "for _ in $(busybox seq 200); do : >{dir}/f; fallocate -l 100M {dir}/f; done; : >{dir}/f"
    );
    agent.signal(Signal::SIGSTOP)?;
    let churn = Load::Exec(["busybox", "sh", "-c", &script].map(Into::into).into());
    node.after("service", churn)?.wait_until_exited()?;

    offender.start(Load::Grow(mib(4096), Pages::Populated))?;
    offender.wait_until_evicted()?;
    agent.signal(Signal::SIGCONT)?;

    assert_eq!(agent.wait_for_record("extreme-kill")?["workload"], "batch/offender");
    assert_eq!(agent.victims()?, ["batch/offender"]);
    assert!(agent.metric("levee_lost_total", &["alarm"])? > 0.0);
    Ok(())
}

#[test]
fn a_workload_past_the_limit_and_the_maps_is_still_guarded() -> Result<()> {
    let node = with_quick_moves(Node::new()?)?.guard("")?;
    let (agent, bystander) = (node.agent()?, node.after("batch/first", Load::resident(mib(20)))?);
    agent.signal(Signal::SIGSTOP)?;
    let crowded = bystander.run(Load::Wander("batch".into(), 4200, true));
    node.adopt_children("batch")?;
    agent.signal(Signal::SIGCONT)?;
    crowded?;
    agent.wait_for_warning("are not measured")?;
    agent.wait_for_warning("some signals went uncounted")?;

    node.start("batch/offender", Load::Grow(mib(4096), Pages::Huge))?.wait_until_evicted()?;

    assert_eq!(agent.wait_for_record("evict")?["workload"], "batch/offender");
    assert!(bystander.is_running() && node.kernel_oom_kills()? == 0);
    Ok(())
}

#[test]
fn a_runaway_nested_too_deep_to_hold_is_evicted_and_reported() -> Result<()> {
    let node = tight_node()?.guard("")?;
    let bystanders = node.bystanders(1, mib(40))?;

    let deep = node.start(&format!("batch/offender{}", "/n".repeat(20)), Load::growing())?;

    deep.wait_until_evicted()?;
    assert_eq!(node.agent()?.victims()?, ["batch/offender"]);
    assert!(bystanders[0].is_running());
    node.agent()?.wait_for_warning("where it cannot be held")
}

/// More than the maps hold, so a count would be lost if entries were not given back.
pub fn come_and_go(workloads: u32) -> Result<()> {
    let node = with_quick_moves(tight_node()?)?.guard("")?;
    let (agent, wanderer) = (node.agent()?, node.idle("batch/wanderer")?);
    let size = || -> Result<[i64; 3]> {
        agent.watch_for(3)?;
        let resident = kernel::figure(format!("/proc/{}/status", agent.pid()), "RssAnon:")?;
        let files = std::fs::read_dir(format!("/proc/{}/fd", agent.pid()))?.count();
        Ok([resident << 10, files as i64, agent.get("/metrics")?.1.lines().count() as i64])
    };
    let thousand = || wanderer.run(Load::Wander("batch".into(), 1000, false));
    thousand()?;
    let before = size()?;

    (1..workloads / 1000).try_for_each(|_| thousand().map(drop))?;

    let after = size()?;
    println!("Heap, open files and lines of metrics went from {before:?} to {after:?}");
    let slack = [mib(2), 4, 20];
    assert!((0..3).all(|it| after[it] <= before[it] + slack[it]));
    assert_eq!(agent.metric("levee_lost_total", &["counter"])?, 0.0);
    // The kernel frees dead cgroups at its leisure.
    kernel::write("/proc/sys/vm/drop_caches", 3)?;
    wait_until("room for a runaway", || Ok(node.headroom()? > mib(60)))?;
    still_holds_the_line(&node)
}

#[test]
fn thousands_of_workloads_come_and_go() -> Result<()> {
    come_and_go(5000)
}
