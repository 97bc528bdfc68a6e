//! SIGKILL at seeded random moments.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use levee_tests::{Agent, Load, PROBES_OFF, Witness, Workload, levee, mib};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::cpu::BATCH_AND_JOBS;
use crate::lifecycle::{lasting_hold, tight_node};
use crate::line::MARGIN;

const NO_RULES: &str = "cpu.mode = 'off'\nmemory.mode = 'observe'\n";

pub fn every_line_of_the_audit_log_is_whole() -> Result<Vec<Value>> {
    let log = fs::read_to_string("/var/lib/levee/audit.jsonl")?;
    Ok(log.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
}

pub fn kill_at_random(rounds: u32) -> Result<()> {
    let (node, mut random) = (tight_node()?, fastrand::Rng::with_seed(0x1e7ee));
    // On one CPU, which leaves the other for starting agents.
    let (service, spinner) =
        (node.pinned_spinner("service")?, node.pinned_spinner("jobs/spinner")?);
    let (witness, mut left_behind) = (Witness::of(&service)?, [0, 0]);
    for round in 0..rounds {
        let mut agent = Agent::spawn(&mut node.command("", BATCH_AND_JOBS, "")?)?;
        // One in four dies as it starts, and one in four after the kernel has had to act alone.
        if round % 4 != 3 {
            agent = agent.when_ready()?;
        }
        let [before, after] = [(); 2].map(|()| Duration::from_millis(random.u64(..1500)));
        sleep(before);
        if round % 4 == 1 {
            agent.signal(Signal::SIGSTOP)?;
        }
        let runaway = node.start(&format!("batch/runaway-{round}"), Load::resident(mib(400)))?;
        if round % 4 == 1 {
            runaway.wait_until_held()?;
        }
        sleep(after);

        agent.end(Signal::SIGKILL)?;

        left_behind[0] += u32::from(runaway.is_stopped());
        left_behind[1] += u32::from(spinner.ensure_unthrottled().is_err());
        let successor = match random.bool() {
            true => levee("reset").map(|_| None)?,
            false => {
                Some(Agent::start(&mut node.command("", &[NO_RULES, PROBES_OFF].concat(), "")?)?)
            }
        };
        assert!(!runaway.is_stopped() && spinner.is_running(), "round {round}");
        [&runaway, &spinner].into_iter().try_for_each(Workload::ensure_unthrottled)?;
        witness.ensure_untouched()?;
        drop(successor);
        runaway.set("cgroup.kill", 1)?;
        runaway.wait_until_exited()?;
    }
    println!(
        "{rounds} kills left {} holds and {} throttles to undo",
        left_behind[0], left_behind[1]
    );
    assert!(left_behind.iter().all(|count| *count > 0));
    assert!(!every_line_of_the_audit_log_is_whole()?.is_empty());
    witness.finish()
}

#[test]
fn nothing_outlives_a_kill_at_any_moment() -> Result<()> {
    kill_at_random(8)
}

#[test]
fn a_held_runaway_is_not_at_large_while_the_next_agent_starts() -> Result<()> {
    let node = tight_node()?.guard("")?;
    let offender = lasting_hold(&node)?;
    let size = offender.usage()?;
    node.agent()?.end(Signal::SIGKILL)?;

    let _node = node.guard("")?;

    offender.wait_until_evicted()?;
    assert!(offender.peak()? < size + MARGIN);
    Ok(())
}
