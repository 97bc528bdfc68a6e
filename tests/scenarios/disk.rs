//! Offline IO on the disk that online work uses.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use levee_tests::{Load, Node, SLOW_DISK, Task, Workload, kernel, mib, wait_until};

/// Far above an undisturbed read, and far below one that queues behind a flood.
pub const WELL_MICROSECONDS: i64 = 20_000;

pub fn wait_until_well(service: &Workload) -> Result<()> {
    wait_until("the service to be well", || {
        service.run(Load::Forget)?;
        sleep(Duration::from_secs(2));
        Ok(service.run(Load::Rounds)? >= 30 && service.run(Load::Latency(0.9))? < WELL_MICROSECONDS)
    })
}

pub fn wait_until_capped(job: &Workload, key: &str) -> Result<()> {
    wait_until("a cap", || Ok(job.figure("io.max", key).is_ok()))
}

#[test]
fn throttles_only_the_flood_through_device_mapper_and_a_partition() -> Result<()> {
    let node = Node::new()?.guard("disk.lift_after = '5s'")?;
    let (agent, volume) = (node.agent()?, node.mapped_volume()?);
    let service = node.disk_service(&volume)?;
    let spinner = node.after("batch/spinner", Load::spinners(1))?;
    agent.watch_for(3)?;

    let flood = node.after("batch/flood", Load::flood(&volume))?;

    wait_until_capped(&flood, "rbps=")?;
    wait_until_well(&service)?;
    assert!(flood.disk_rate("rbytes=")? > 100.0 * 4096.0, "the flood was starved");
    service.run(Load::Rest)?;
    wait_until("the cap to be lifted", || Ok(flood.get("io.max")?.is_empty()))?;
    assert_eq!(agent.throttled()?, ["batch/flood"]);
    assert!(agent.victims()?.is_empty() && spinner.is_running());
    node.agent()?.ensure_replays("throttle")
}

#[test]
fn throttles_buffered_writes() -> Result<()> {
    let node = Node::guarded()?;
    let dir = node.slow_filesystem("defaults")?;
    little_dirty_memory(&node)?;
    let service = node.disk_service(SLOW_DISK)?;
    node.agent()?.watch_for(3)?;

    let writer =
        node.after("batch/writer", Load::Repeat(Task::Append(dir.join("log"), mib(1)), 1, 0))?;

    wait_until_capped(&writer, "wbps=")?;
    wait_until_well(&service)?;
    assert!(writer.disk_rate("wbytes=")? > 1e6, "the writer was starved");
    assert!(node.agent()?.victims()?.is_empty());
    Ok(())
}

/// Lets writeback begin within seconds, and leaves little of it for the clean-up.
fn little_dirty_memory(node: &Node) -> Result<()> {
    let sysctl = |setting: &str| format!("busybox sysctl vm.{setting}");
    node.change(&sysctl("dirty_bytes=33554432"), &sysctl("dirty_ratio=20"))
}

#[test]
fn a_trial_finds_the_baseline_when_the_flood_came_first() -> Result<()> {
    let node = Node::new()?;
    let flood = node.after("batch/flood", Load::Repeat(Task::Seek(SLOW_DISK.into()), 64, 0))?;
    let service = node.disk_service(SLOW_DISK)?;

    let node = node.guard("")?;

    assert!(node.agent()?.wait_for_record("throttle")?["figures"]["baseline_seconds"].is_null());
    wait_until_well(&service)?;
    wait_until("the flood to get most of the disk", || Ok(flood.disk_rate("rios=")? > 250.0))?;
    assert!(node.agent()?.records(&["unthrottle"])?.is_empty());
    Ok(())
}

#[test]
fn leaves_a_flood_on_another_disk_alone_but_taints_for_its_saturation() -> Result<()> {
    let node =
        Node::new()?.guard("taints.high_disk = { saturated_for = '4s', clear_after = '1s' }")?;
    let (agent, service) = (node.agent()?, node.disk_service("/dev/vda")?);
    agent.watch_for(2)?;

    let flood = node.after("batch/flood", Load::Repeat(Task::Seek(SLOW_DISK.into()), 64, 0))?;
    // Its own limit gives the service IO pressure on a disk that is idle.
    service.set("io.max", format!("{} riops=5", kernel::read("/sys/block/vda/dev")?))?;

    agent.wait_for_taint("high-disk", true)?;
    agent.watch_for(2)?;
    assert!(service.figure("io.pressure", "total=")? > 1_000_000);
    agent.ensure_no_action()?;
    flood.run(Load::Rest)?;
    agent.wait_for_taint("high-disk", false)
}

#[test]
fn withdraws_a_throttle_that_stalls_the_journal() -> Result<()> {
    let node = Node::guarded()?;
    let (agent, dir) = (node.agent()?, node.slow_filesystem("data=ordered,dioread_lock")?);
    little_dirty_memory(&node)?;
    let service = node.after("service", Load::Repeat(Task::Commit(dir.join("wal")), 1, 20))?;
    agent.watch_for(3)?;
    let writer =
        node.after("batch/writer", Load::Repeat(Task::Append(dir.join("log"), mib(1)), 1, 0))?;

    let withdrawal = agent.wait_for_record("unthrottle")?;

    assert!(withdrawal["summary"].to_string().contains("delays online writes"), "{withdrawal}");
    agent.watch_for(5)?;
    assert_eq!(writer.get("io.max")?, "");
    assert!(agent.victims()?.is_empty() && service.is_running());
    Ok(())
}
