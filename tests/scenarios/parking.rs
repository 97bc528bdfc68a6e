//! What comes before an eviction: reclaiming cache, parking a job that grows, and paging one out.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use levee_tests::{
    Agent, Load, Node, PROBES_OFF, SLOW_DISK, Workload, expect, kernel, levee, mib, run, text,
    wait_until,
};
use nix::sys::signal::Signal;

use crate::admission::{exec, exit_code, holding, node_with_headroom};

/// A node that an old job has filled but for 80 MiB, some of which the agent then takes.
fn nearly_full(node: Node, config: &str) -> Result<(Node, Workload)> {
    let old = node.after("batch/old", Load::resident(mib(500)))?;
    Ok((node.with_headroom(mib(80))?.guard(config)?, old))
}

fn wait_until_parked(node: &Node, job: &Workload) -> Result<()> {
    wait_until(&format!("{} to be parked", job.name), || {
        expect!(!job.is_dead(), "it died instead");
        Ok(node.agent()?.status()?["memory"]["parked"][0]["workload"] == *job.name)
    })
}

#[test]
fn six_jobs_that_peak_at_once_and_need_more_than_there_is_all_finish() -> Result<()> {
    let node = node_with_headroom(900)?;
    let script = format!("sleep 2; {}", holding(195, 4));
    let start = |number| exec(&node, &format!("job{number}"), "", &script);
    let mut jobs = (0..6).map(start).collect::<Result<Vec<_>>>()?;

    for job in &mut jobs {
        expect!(exit_code(job)? == Some(0), "a job failed");
    }

    let agent = node.agent()?;
    expect!(
        agent.victims()?.is_empty() && agent.metric("levee_parks_total", &[])? > 0.0,
        "no job waited"
    );
    Ok(())
}

#[test]
fn a_newcomer_waits_until_an_old_job_ends_and_nobody_is_evicted() -> Result<()> {
    let (node, old) = nearly_full(Node::new()?, "")?;
    let newcomer = node.start("batch/newcomer", Load::resident(mib(150)))?;

    wait_until_parked(&node, &newcomer)?;
    assert!(old.is_running() && newcomer.is_frozen() && node.headroom()? > -mib(4));
    assert!(levee("status")?.contains("Parked:  batch/newcomer"));
    old.start(Load::Exit)?;

    assert!(newcomer.outcome()?.is_some() && node.agent()?.victims()?.is_empty());
    assert!(text(&node.agent()?.wait_for_record("unpark")?["summary"]).contains("there is room"));
    Ok(())
}

#[test]
fn a_runaway_ends_when_its_wait_is_up_and_one_that_may_not_be_held_does_not_wait() -> Result<()> {
    let config = "memory.parking.max_wait = '3s'\nhost.offline = [{ cgroup = 'batch/locker', never_hold = true }]";
    let (node, old) = nearly_full(Node::new()?, config)?;
    node.start("batch/locker", Load::Pace(mib(50)))?.wait_until_evicted()?;
    assert!(node.agent()?.records(&["park"])?.is_empty());

    node.start("batch/runaway", Load::growing())?.wait_until_evicted()?;

    assert_eq!(node.agent()?.victims()?, ["batch/locker", "batch/runaway"]);
    assert!(
        text(&node.agent()?.wait_for_record("unpark")?["summary"]).contains("as long as it may")
    );
    assert!(old.is_running());
    Ok(())
}

#[test]
fn a_parked_job_is_resumed_for_a_signal_that_it_handles_and_by_a_pause() -> Result<()> {
    let (node, _old) = nearly_full(Node::new()?, "memory.parking.max_wait = '1h'")?;
    let script = format!(
        "trap 'exit 9' TERM; for i in $(seq 70); do sleep 600 & done; {} & wait",
        holding(200, 600)
    );
    let mut job = exec(&node, "polite", "", &script)?;
    node.agent()?.wait_for_record("park")?;
    run(&format!("busybox kill -TERM {}", job.id()))?;
    exit_code(&mut job)?;
    assert!(text(&node.agent()?.wait_for_record("unpark")?["summary"]).contains("supervisor"));
    kernel::write(kernel::cgroup("batch/polite/cgroup.kill"), 1)?;

    let newcomer = node.start("batch/newcomer", Load::resident(mib(150)))?;
    wait_until_parked(&node, &newcomer)?;
    levee("pause")?;
    assert!(newcomer.outcome()?.is_some());
    levee("resume").map(drop)
}

#[test]
fn a_job_is_paged_out_for_a_growing_service_and_goes_on_when_that_has_shrunk() -> Result<()> {
    let node = Node::new()?;
    run("fallocate --length 1G /scratch/swap")?;
    node.swap_to("/scratch/swap")?;
    is_paged_out_and_back(node, 400, 15)
}

#[test]
fn a_slow_swap_disk_is_enough_for_a_service_that_grows_more_slowly() -> Result<()> {
    let node = Node::new()?;
    node.swap_to(SLOW_DISK)?;
    is_paged_out_and_back(node, 180, 10)
}

/// A service grows into a full node by this many MiB, at this many a second, and shrinks again.
fn is_paged_out_and_back(node: Node, growth: i64, rate: u32) -> Result<()> {
    let service = node.idle("service")?;
    let (node, job) = nearly_full(node, "")?;

    for _ in 0..growth / 2 {
        service.run(Load::resident(mib(2)))?;
        sleep(Duration::from_secs(2) / rate);
    }

    wait_until_parked(&node, &job)?;
    assert!(
        job.figure("memory.swap.current", "")? > mib(growth - 100) && node.headroom()? > -mib(50)
    );
    assert_eq!(service.figure("memory.swap.current", "")?, 0);
    service.run(Load::Free)?;
    wait_until("the job to be resumed", || Ok(job.is_running()))?;
    assert_eq!(node.agent()?.records(&["park"])?.len(), 1, "it was resumed too soon");
    job.start(Load::Sweep)?;
    wait_until("its memory to be back", || Ok(job.usage()? > mib(490)))?;
    assert!(node.agent()?.victims()?.is_empty());
    Ok(())
}

#[test]
fn a_job_that_may_not_swap_is_evicted_and_no_other_is_frozen_for_nothing() -> Result<()> {
    let node = Node::new()?;
    run("fallocate --length 1G /scratch/swap")?;
    node.swap_to("/scratch/swap")?;
    kernel::write(kernel::cgroup("batch/memory.swap.max"), 0)?;
    let _others = node.bystanders(3, mib(20))?;
    let (node, job) = nearly_full(node, "memory.victim_order = 'largest'")?;

    let _service = node.start("service", Load::Pace(mib(15)))?;

    job.wait_until_evicted()?;
    assert_eq!(node.agent()?.records(&["park"])?.len(), 1);
    Ok(())
}

#[test]
fn paging_to_zram_goes_on_only_for_a_job_whose_pages_compress() -> Result<()> {
    for (load, compresses) in [(Load::resident(mib(250)), true), (Load::Noise(mib(250)), false)] {
        let node = Node::new()?;
        node.swap_to_zram()?;
        let (job, service) = (node.after("batch/job", load)?, node.idle("service")?);
        let node = node.with_headroom(mib(50))?.guard("")?;

        for _ in 0..130 / 2 {
            service.run(Load::resident(mib(2)))?;
            sleep(Duration::from_millis(100));
        }

        if compresses {
            wait_until_parked(&node, &job)?;
        } else {
            job.wait_until_evicted()?;
            assert!(
                text(&node.agent()?.wait_for_record("unpark")?["summary"])
                    .contains("freed no memory")
            );
        }
    }
    Ok(())
}

#[test]
fn a_jobs_cache_is_reclaimed_before_a_service_has_to_reclaim_it() -> Result<()> {
    let node = Node::new()?.guard("cache.mode = 'off'")?;
    let service = node.idle("service")?;
    let reader = node.after("batch/reader", Load::Read(node.sparse_file(mib(2500))?, 1))?;

    wait_until(
        "free memory",
        || Ok(kernel::figure("/proc/meminfo", "MemFree:")? << 10 > mib(130)),
    )?;
    service.run(Load::bulk(mib(80)))?;

    assert_eq!(service.figure("memory.stat", "pgscan_direct ")?, 0);
    node.agent()?.wait_for_record("reclaim-cache")?;
    assert!(reader.usage()? > mib(1200), "it lost more cache than was needed");
    node.agent()?.ensure_no_action()
}

/// Kills the agent at seeded moments, while a job is being parked or is parked already.
pub fn kill_while_parking(rounds: u32) -> Result<()> {
    let node = Node::new()?.quiet();
    let old = node.after("batch/old", Load::resident(mib(400)))?;
    let (node, mut random) = (node.with_headroom(mib(80))?, fastrand::Rng::with_seed(0x9a7c));
    let mut left_frozen = 0;
    for round in 0..rounds {
        let agent = Agent::start(&mut node.command("", "", "--offline batch")?)?;
        let job = node.start(&format!("batch/job-{round}"), Load::resident(mib(150)))?;
        if round % 2 == 0 {
            job.wait_until_held()?;
        }
        sleep(Duration::from_millis(random.u64(..400)));

        agent.end(Signal::SIGKILL)?;

        left_frozen += u32::from(job.is_frozen());
        let observer = "memory.mode = 'observe'";
        let successor = match random.bool() {
            true => levee("reset").map(|_| None)?,
            false => Some(Agent::start(&mut node.command(
                "",
                &[observer, PROBES_OFF].join("\n"),
                "--offline batch",
            )?)?),
        };
        assert!(job.outcome()?.is_some() && old.is_running(), "round {round}");
        drop(successor);
        job.start(Load::Exit)?;
        job.wait_until_exited()?;
    }
    println!("{rounds} kills left {left_frozen} jobs frozen for the next agent to resume");
    assert!(left_frozen >= rounds / 2);
    Ok(())
}

#[test]
fn nothing_stays_parked_after_the_agent_is_killed() -> Result<()> {
    kill_while_parking(4)
}
