//! What work that allocates and frees pays for the probes, and what it costs the agent.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use levee_tests::{Agent, Load, Node, RESERVE, Samples, Scorecard, Task, Workload, kernel, mib};

const PAIRS: usize = 40;
const ROUNDS: usize = 50;
const WINDOWS: usize = 5;

pub fn measure(card: &mut Scorecard) -> Result<()> {
    let node = Node::new()?.quiet();
    let (job, uncharged) = (node.idle("batch/job")?, Workload::spawn("")?);
    let start = || Agent::start(&mut node.command("", "", "--offline batch")?);
    // On one CPU, so that both meet the same speed of the host.
    [&job, &uncharged].iter().try_for_each(|it| it.run(Load::Spin(0, 0)).map(drop))?;

    println!("A loop of page faults, with the agent and without, {PAIRS} times");
    let mut slowdown = Samples::default();
    for _ in 0..PAIRS {
        let bare = relative_time(&job, &uncharged)?;
        let _agent = start()?;
        slowdown.add((relative_time(&job, &uncharged)? / bare - 1.0) * 100.0);
    }
    let (mean, within) = slowdown.mean_within();
    card.at_most("Slow-down of a page-fault loop", mean, 2.0, "%");
    card.note("  95% confidence: plus or minus", within, "%");

    println!("The same loop 20 MiB from the line");
    let agent = start()?;
    let _service = node.after("service", Load::GrowUntilAvailable(RESERVE + mib(20)))?;
    job.run(Load::Repeat(Task::Fault(mib(8)), 1, 0))?;
    agent.watch_for(3)?;
    let share = |_| {
        let (before, began) = (kernel::cpu_seconds(agent.pid())?, Instant::now());
        sleep(Duration::from_secs(5));
        Ok((kernel::cpu_seconds(agent.pid())? - before) / began.elapsed().as_secs_f64() * 100.0)
    };
    let shares: Samples = (0..WINDOWS).map(share).collect::<Result<_>>()?;
    card.at_most("Agent's CPU while work churns at the line", shares.median(), 3.0, "% of a core");
    card.note("  worst", shares.worst(), "% of a core");
    card.note("  churned", 8e6 / job.run(Load::Latency(0.5))? as f64, "MiB/s");
    agent.ensure_no_action().context("the churn was disturbed")
}

/// The time of a round against that of one in the root cgroup, which no charge and so no probe
/// slows. They take turns, since an emulated CPU's speed drifts by far more than the probe costs.
fn relative_time(job: &Workload, uncharged: &Workload) -> Result<f64> {
    let round = |workload: &Workload| {
        let began = Instant::now();
        workload.run(Load::Churn(mib(4), 1)).map(|_| began.elapsed().as_secs_f64())
    };
    let ratios = (0..ROUNDS).map(|_| Ok(round(job)? / round(uncharged)?));
    Ok(ratios.collect::<Result<Samples>>()?.median())
}
