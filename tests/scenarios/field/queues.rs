//! A queue of short jobs is treated as one long job would be.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use levee_tests::{Load, Node, SLOW_DISK, Task, Workload, kernel, mib, wait_until};
use nix::sys::signal::Signal;

use crate::cpu::BEYOND_IDLE;
use crate::disk::WELL_MICROSECONDS;

struct Queue<'a> {
    node: &'a Node,
    parent: &'a str,
    started: u32,
}

impl Queue<'_> {
    /// Runs one job for five seconds, and returns what `look` finds at its end.
    fn run<T>(&mut self, load: Load, look: impl FnOnce(&Workload) -> Result<T>) -> Result<T> {
        self.started += 1;
        let job = self.node.after(&format!("{}/job-{}", self.parent, self.started), load)?;
        sleep(Duration::from_secs(5));
        let found = look(&job);
        job.signal(Signal::SIGKILL)?;
        job.wait_until_exited()?;
        fs::remove_dir(kernel::cgroup(&job.name))?;
        found
    }
}

#[test]
fn a_disk_flood_from_short_jobs_is_capped_from_each_ones_birth() -> Result<()> {
    let node = Node::guarded()?;
    let (service, mut queue) =
        (node.disk_service(SLOW_DISK)?, Queue { node: &node, parent: "batch", started: 0 });
    node.agent()?.watch_for(3)?;
    let flood = || Load::Repeat(Task::Seek(SLOW_DISK.into()), 64, 0);

    wait_until("three jobs in a row to leave the service well", || {
        service.run(Load::Forget)?;
        let requests = (0..3)
            .map(|_| queue.run(flood(), |job| job.disk_figure("rios=")))
            .sum::<Result<i64>>()?;
        let latency = service.run(Load::Latency(0.97))?;
        println!("{requests} requests beside a p97 of {latency} microseconds");
        Ok(latency < WELL_MICROSECONDS && requests > 15 * 150)
    })?;

    assert!(node.agent()?.victims()?.is_empty());
    assert_eq!(node.agent()?.wait_for_record("throttle")?["figures"]["inherited"], true);
    node.agent()?.ensure_replays("throttle")
}

#[test]
fn spinners_from_a_queue_have_a_quota_from_birth() -> Result<()> {
    let node = Node::new()?.guard_with("", BEYOND_IDLE, "")?;
    let (_service, mut queue) = (
        node.after("service", Load::spinners(2))?,
        Queue { node: &node, parent: "jobs", started: 0 },
    );

    wait_until("three jobs in a row to get little CPU", || {
        let used = (0..3)
            .map(|_| queue.run(Load::spinners(4), |job| job.figure("cpu.stat", "usage_usec ")));
        let cores = used.sum::<Result<i64>>()? as f64 / 15e6;
        println!("{cores} cores");
        Ok(cores < 0.3)
    })?;

    assert!(node.agent()?.victims()?.is_empty());
    Ok(())
}

#[test]
fn readers_from_a_queue_have_their_cache_capped_from_birth() -> Result<()> {
    let node = Node::new()?.guard("cache.look_ahead = '0s'")?;
    let service = node.after("service", Load::bulk(mib(1200)))?;
    let hot = node.sparse_file_named("hot", mib(300))?;
    service.run(Load::Read(hot.clone(), 1))?;
    service.run(Load::Repeat(Task::Scan(hot), 1, 10))?;
    let mut queue = Queue { node: &node, parent: "batch", started: 0 };
    let refaults = || service.figure("memory.stat", "workingset_refault_file ");

    wait_until("three jobs in a row to keep to their allowance", || {
        let (before, mut largest) = (refaults()?, 0);
        for _ in 0..3 {
            let input = node.sparse_file_named(&format!("input-{}", queue.started), mib(6144))?;
            largest =
                largest.max(queue.run(Load::Repeat(Task::Scan(input), 1, 0), Workload::peak)?);
        }
        let refaulted = (refaults()? - before) * 4096;
        println!("a peak of {} MiB, and {} MiB refaulted", largest >> 20, refaulted >> 20);
        Ok(largest < mib(150) && refaulted < mib(30))
    })?;

    assert!(!node.agent()?.throttled()?.is_empty() && node.agent()?.victims()?.is_empty());
    Ok(())
}
