//! The two defences that hold when Levee's picture of memory is wrong.

use anyhow::Result;
use levee_tests::{Holding, Load, Node, Workload, kernel, levee, mib, wait_until};
use nix::sys::signal::Signal;

fn oom_score(workload: &Workload) -> Result<i64> {
    kernel::figure(format!("/proc/{}/oom_score_adj", workload.pid()), "")
}

#[test]
fn a_grower_goes_when_reclaim_fails_although_there_seems_to_be_headroom() -> Result<()> {
    let node = Node::guarded()?;
    let service = node.after("service", Load::bulk(mib(700)))?;
    service.run(Load::Hold(Holding::SplicedCache(node.sparse_file(mib(600))?), mib(600)))?;
    let bystander = node.after("batch/bystander", Load::bulk(mib(300)))?;
    node.agent()?.watch_for(2)?;

    node.start("batch/offender", Load::growing())?.wait_until_evicted()?;

    let record = node.agent()?.wait_for_record("evict")?;
    assert!(
        ["reclaim", "stall"].contains(&record["rule"].as_str().unwrap_or_default()),
        "{record}"
    );
    assert!(service.is_running() && bystander.is_running());
    assert_eq!(node.kernel_oom_kills()?, 0);
    node.agent()?.ensure_replays("evict")
}

#[test]
fn the_kernels_oom_killer_picks_offline_work_20_times_in_20_with_the_agent_stopped() -> Result<()> {
    let node = Node::guarded()?;
    let service = node.after("service", Load::bulk(mib(900)))?;
    // The kernel may kill a second job before the first one's memory is back.
    let jobs = node.bystanders(24, mib(16))?;
    wait_until("the scores", || {
        Ok(jobs.iter().all(|job| oom_score(job).is_ok_and(|it| it == 1000)))
    })?;
    node.agent()?.signal(Signal::SIGSTOP)?;

    while node.kernel_oom_kills()? < 20 {
        service.run(Load::bulk(mib(16)))?;
    }

    assert!(service.is_running());
    assert_eq!(
        jobs.iter().map(|job| job.oom_kills()).sum::<Result<i64>>()?,
        node.kernel_oom_kills()?
    );
    Ok(())
}

#[test]
fn oom_priority_follows_each_offline_process_and_is_undone() -> Result<()> {
    let node = Node::new()?;
    let (service, early, vital) =
        (node.idle("service")?, node.idle("batch/early")?, node.idle("batch/vital")?);
    kernel::write(format!("/proc/{}/oom_score_adj", early.pid()), 200)?;
    let config = "[[host.offline]]\ncgroup = 'batch/vital'\nnever_kill = true";
    let node = node.guard(config)?;
    let becomes = |job: &Workload, score| {
        wait_until(&format!("a score of {score}"), || Ok(oom_score(job)? == score))
    };
    becomes(&early, 1000)?;

    let joiner = node.after("batch/early", Load::resident(mib(5)))?;
    becomes(&joiner, 1000)?;
    kernel::write(format!("/proc/{}/oom_score_adj", joiner.pid()), -500)?;
    joiner.run(Load::resident(mib(5)))?;
    becomes(&joiner, 1000)?;
    assert_eq!([oom_score(&service)?, oom_score(&vital)?], [0, 0]);

    levee("pause")?;
    becomes(&early, 200)?;
    levee("resume")?;
    becomes(&early, 1000)?;
    node.agent()?.end(Signal::SIGKILL)?;
    assert_eq!(oom_score(&early)?, 1000);
    levee("reset")?;
    assert_eq!(oom_score(&early)?, 200);
    let node = node.guard(config)?;
    becomes(&early, 1000)?;
    node.agent()?.end(Signal::SIGTERM)?;
    assert_eq!(oom_score(&early)?, 200);
    Ok(())
}
