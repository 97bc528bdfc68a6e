//! A calm node is measured seldom, and that hides nothing.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use levee_tests::{Agent, Load, Node, SLOW_DISK, Task, levee, mib, wait_until};

use crate::cpu::BEYOND_IDLE;

/// In six seconds during which nobody asks the agent anything. The last is the scrape's own.
fn ticks(agent: &Agent) -> Result<f64> {
    let before = agent.metric("levee_ticks_total", &[])?;
    sleep(Duration::from_secs(6));
    Ok(agent.metric("levee_ticks_total", &[])? - before)
}

fn wait_until_resting(agent: &Agent) -> Result<()> {
    wait_until("the agent to rest", || Ok(ticks(agent)? <= 2.0))
}

#[test]
fn a_scrape_of_a_resting_agent_is_current_and_offline_io_ends_the_rest() -> Result<()> {
    let node = Node::guarded()?;
    let (agent, service, job) = (node.agent()?, node.idle("service")?, node.idle("batch/job")?);
    levee("taint high-load")?;
    wait_until_resting(agent)?;

    service.run(Load::bulk(mib(64)))?;
    sleep(Duration::from_secs(2));

    assert!(agent.metric("levee_workload_memory_bytes", &["service"])? >= mib(64) as f64);
    job.run(Load::Repeat(Task::Seek(SLOW_DISK.into()), 1, 200))?;
    wait_until("a tick each second", || Ok(ticks(agent)? >= 5.0))
}

#[test]
fn a_short_peak_after_a_long_rest_is_not_lasting_but_a_long_one_is() -> Result<()> {
    let config = format!("cpu = {{ pool = false, above = '2%', lasting = '5s' }}\n{BEYOND_IDLE}");
    let node = Node::new()?.guard_with("", &config, "")?;
    let (agent, service, job) = (node.agent()?, node.idle("service")?, node.idle("jobs/job")?);
    wait_until_resting(agent)?;
    sleep(Duration::from_secs(6));

    job.start(Load::Spin(0, 1500))?;
    service.run(Load::Spin(0, 1500))?;

    job.outcome()?;
    agent.watch_for(2)?;
    agent.ensure_no_action()?;
    job.start(Load::Spin(0, 600_000))?;
    service.start(Load::Spin(0, 600_000))?;
    wait_until("a quota", || job.has_quota())?;
    agent.ensure_replays("throttle")
}
