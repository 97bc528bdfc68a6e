//! Among so many jobs that the reflex measures only a shortlist, and most files go unread.

use anyhow::Result;
use levee_tests::{Crowd, Load, Node, Task, kernel, mib, wait_until};
use nix::sys::signal::Signal;

const JOBS: usize = 120;

fn crowded() -> Result<(Node, Crowd)> {
    let (node, mut crowd) = (Node::new()?, Crowd::default());
    crowd.grow_to(&node, "batch", JOBS)?;
    Ok((node, crowd))
}

#[test]
fn a_runaway_goes_alone_whether_it_was_ranked_last_or_is_too_new_to_be_ranked() -> Result<()> {
    let (node, mut crowd) = crowded()?;
    let (large, known) =
        (node.bystanders(10, mib(30))?, node.after("batch/known", Load::resident(mib(1)))?);
    let node = node.with_headroom(mib(100))?.guard("memory.parking.mode = 'off'")?;
    let agent = node.agent()?;
    agent.watch_for(3)?;

    known.start(Load::growing())?;
    known.wait_until_evicted()?;
    agent.watch_for(3)?;
    agent.signal(Signal::SIGSTOP)?;
    let newborn = node.start("batch/newborn", Load::growing())?;
    newborn.wait_until_held()?;
    agent.signal(Signal::SIGCONT)?;
    newborn.wait_until_evicted()?;

    agent.settle()?;
    assert_eq!(agent.victims()?, ["batch/known", "batch/newborn"]);
    assert!(crowd.lost() == 0 && large.iter().all(|job| job.is_running()));
    agent.ensure_replays("evict")
}

#[test]
fn a_growing_service_costs_the_largest_job_and_then_only_as_many_small_ones_as_it_needs()
-> Result<()> {
    let (node, mut crowd) = crowded()?;
    let (large, service) =
        (node.after("batch/large", Load::resident(mib(60)))?, node.idle("service")?);
    let node = node.with_headroom(mib(60))?.guard("")?;
    let agent = node.agent()?;
    agent.watch_for(3)?;

    service.run(Load::GrowUntilAvailable(node.reserve + mib(10)))?;
    service.run(Load::resident(mib(30)))?;
    large.wait_until_evicted()?;
    agent.settle()?;
    assert_eq!(agent.victims()?, ["batch/large"]);

    wait_until("small jobs to go", || {
        service.run(Load::resident(mib(1)))?;
        Ok(crowd.lost() > 0)
    })?;
    agent.watch_for(2)?;
    assert!(crowd.lost() < JOBS && node.kernel_oom_kills()? == 0, "{} were lost", crowd.lost());
    Ok(())
}

#[test]
fn a_quiet_workloads_cpu_time_freed_memory_and_exit_all_show_at_once() -> Result<()> {
    let node = Node::guarded()?;
    let (agent, job) = (node.agent()?, node.after("batch/job", Load::bulk(mib(64)))?);
    job.run(Load::Repeat(Task::Burn(1000), 1, 200))?;
    let shown = |name| agent.metric(name, &["batch/job"]);
    agent.watch_for(3)?;

    let counted = || Ok::<_, anyhow::Error>(job.figure("cpu.stat", "usage_usec")? as f64 / 1e6);
    let (shown_before, before) = (shown("levee_workload_cpu_seconds_total")?, counted()?);
    agent.watch_for(10)?;
    let ratio = (shown("levee_workload_cpu_seconds_total")? - shown_before) / (counted()? - before);
    assert!((0.5..2.0).contains(&ratio), "Levee shows {ratio} times the kernel's CPU time");

    job.run(Load::Free)?;
    agent.watch_for(2)?;
    assert!(shown("levee_workload_memory_bytes")? < mib(16) as f64);

    agent.watch_for(2)?;
    job.signal(Signal::SIGKILL)?;
    job.wait_until_exited()?;
    agent.watch_for(3)?;
    assert_eq!(agent.metric("levee_workloads", &["offline"])?, 0.0);
    Ok(())
}

#[test]
fn the_reflex_never_waits_for_its_code_to_be_read_from_disk() -> Result<()> {
    let (node, _crowd) = crowded()?;
    let _finishing = node.bystanders(3, mib(60))?;
    let (runaway, service) = (node.idle("batch/runaway")?, node.idle("service")?);
    let node = node.with_headroom(mib(60))?.guard("")?;
    let agent = node.agent()?;
    agent.settle()?;
    let reflex = kernel::thread_named(agent.pid(), "reflex")?;
    let major_faults = || {
        Ok::<_, anyhow::Error>(
            kernel::read(reflex.join("stat"))?.split(' ').nth(11).unwrap().to_owned(),
        )
    };
    kernel::write("/proc/sys/vm/drop_caches", 3)?;
    let before = major_faults()?;

    runaway.start(Load::growing())?;
    runaway.wait_until_exited()?;
    service.run(Load::resident(mib(300)))?;

    agent.wait_for_taint("oom", true)?;
    assert_eq!(major_faults()?, before);
    assert!(agent.victims()?.len() > 3 && !agent.records(&["park"])?.is_empty());
    Ok(())
}
