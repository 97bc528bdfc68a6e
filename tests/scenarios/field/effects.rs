//! Rules learn whether their limits took, and setting one stalls nothing else.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;
use levee_tests::{Load, Node, SLOW_DISK, Task, Workload, kernel, mib, try_levee, wait_until};
use nix::sys::signal::Signal;

use crate::cpu::BEYOND_IDLE;

/// A short way from a limit at its floor to an eviction.
pub const HASTY: &str = "cpu = { floor = '1.5 cores', lasting = '1s' }\neviction.breaches = 2\n";

pub fn is_reported_and_spared(node: &Node, job: &Workload, taint: &str) -> Result<()> {
    let agent = node.agent()?;
    assert_eq!(agent.wait_for_record("not-throttled")?["workload"], job.name);
    agent.wait_for_taint(taint, true)?;
    agent.watch_for(8)?;
    assert!(agent.victims()?.is_empty() && job.is_running());
    Ok(())
}

#[test]
fn a_quota_that_cannot_be_written_is_neither_audited_as_made_nor_grounds_for_eviction() -> Result<()>
{
    let node = Node::new()?;
    let _service = node.after("service", Load::spinners(2))?;
    node.cgroup("jobs")?;
    node.bare_cgroup(&kernel::cgroup("jobs/spinner"))?;
    let node =
        node.guard_with("", &format!("enable_controllers = false\n{HASTY}{BEYOND_IDLE}"), "")?;

    let job = Workload::spawn("jobs/spinner")?;
    job.run(Load::spinners(4))?;

    is_reported_and_spared(&node, &job, "high-load")?;
    assert!(node.agent()?.throttled()?.is_empty());
    assert_eq!(node.agent()?.metric("levee_throttles_total", &[])?, 0.0);
    Ok(())
}

#[test]
fn a_disk_cap_that_has_no_effect_is_no_grounds_for_eviction() -> Result<()> {
    let node = Node::new()?.guard("disk.floor = '20%'\neviction.breaches = 2")?;
    let (_service, flood) = (node.disk_service(SLOW_DISK)?, node.idle("batch/flood")?);
    // It stands for a stack of devices that takes a cap and ignores it.
    let file = kernel::cgroup("batch/flood/io.max").display().to_string();
    node.change(
        &format!("busybox mount --bind /dev/null {file}"),
        &format!("busybox umount {file}"),
    )?;
    node.agent()?.watch_for(3)?;

    flood.run(Load::Repeat(Task::Seek(SLOW_DISK.into()), 64, 0))?;

    is_reported_and_spared(&node, &flood, "high-disk")
}

#[test]
fn a_job_that_ends_while_its_cache_is_being_cut_stalls_no_cgroup_operation() -> Result<()> {
    let node = Node::new()?;
    let dir = node.slow_filesystem("defaults")?;
    node.sysctl("vm.dirty_ratio", 90)?;
    node.sysctl("vm.dirty_background_ratio", 80)?;
    node.sysctl("vm.dirty_writeback_centisecs", 0)?;
    let service = node.after("service", Load::bulk(mib(700)))?;
    service.run(Load::Read(node.sparse_file_named("hot", mib(300))?, 1))?;
    // Dirty pages for the slow disk, which take ten seconds to write.
    let job = node.after("batch/job", Load::Write(dir.join("dirty"), mib(200)))?;
    job.run(Load::Read(node.sparse_file_named("read", mib(200))?, 1))?;
    let stream = node.sparse_file(mib(6144))?;
    service.run(Load::Repeat(Task::Scan(node.sparse_file_named("warm", mib(300))?), 1, 5))?;
    let _node = node.guard("cache.look_ahead = '0s'\ndisk.mode = 'off'")?;
    job.run(Load::Repeat(Task::Scan(stream), 1, 0))?;
    wait_until("the cut to begin", || Ok(job.get("memory.high")? != "max"))?;

    job.signal(Signal::SIGKILL)?;
    job.wait_until_exited()?;
    let began = Instant::now();
    fs::remove_dir(kernel::cgroup("batch/job"))?;
    kernel::read("/proc/1/cgroup")?;

    println!("it took {:?}", began.elapsed());
    assert!(began.elapsed() < Duration::from_secs(1));
    Ok(fs::remove_file(dir.join("dirty"))?)
}

#[test]
fn a_pause_fails_while_a_limit_cannot_be_lifted() -> Result<()> {
    let node = Node::guarded()?;
    let file = kernel::cgroup("batch/cpu.idle").display().to_string();
    wait_until("idle priority", || Ok(kernel::read(&file)? == "1"))?;
    node.change(&format!("mount --bind -o ro {file} {file}"), &format!("umount {file}"))?;

    let paused = try_levee("pause")?;

    assert!(!paused.success && paused.errors.contains("has yet to lift"), "{}", paused.errors);
    levee_tests::run(&format!("umount {file}"))?;
    wait_until("the limit to be lifted", || Ok(kernel::read(&file)? == "0"))
}
