//! A service that grows beside 30 jobs, and beside 3,000.

use std::time::Instant;

use anyhow::{Context, Result};
use levee_tests::{Agent, Crowd, Load, Node, Samples, Scorecard, Workload, as_mib, mib};

const RUNS: usize = 10;
const FEW: usize = 30;
/// With the one victim of each run, this is the most that a host measures.
const MANY: usize = 2980;
/// The rate at which the service grows when only the small jobs are left to evict.
const SLOWLY: i64 = mib(20);

struct Figures {
    overshoot_mib: Samples,
    mib_per_second: Samples,
    reaction_ms: Samples,
    worst_pass_ms: f64,
}

pub fn measure(card: &mut Scorecard) -> Result<()> {
    let (mut node, mut crowd) = (Node::new()?.quiet(), Crowd::default());
    let (service, ballast) = (node.idle("service")?, node.idle("ballast")?);
    let mut figures = Vec::new();
    for count in [FEW, MANY] {
        println!("A service grows beside {count} jobs");
        ballast.run(Load::Free)?;
        crowd.grow_to(&node, "batch", count)?;
        if let Ok(agent) = node.agent() {
            let began = Instant::now();
            agent.settle()?;
            let what = format!("From the last of {count} starts to the agent's next tick");
            card.at_most(&what, began.elapsed().as_secs_f64(), 10.0, "s");
        }
        ballast.run(Load::GrowUntilAvailable(node.reserve + mib(500)))?;
        node = node.guard("")?;
        figures.push(one_victim_at_a_time(&node, &service, count)?);
    }
    let (few, many) = (&figures[0], &figures[1]);
    let what =
        format!("Past the reserve among {MANY}, at {:.0} MiB/s", many.mib_per_second.median());
    card.at_most(&format!("{what}: worst of {RUNS}"), many.overshoot_mib.worst(), 16.0, "MiB");
    card.note("  median", many.overshoot_mib.median(), "MiB");
    card.note(&format!("  worst among {FEW}"), few.overshoot_mib.worst(), "MiB");
    card.at_most("The worst pass", many.worst_pass_ms, 100.0, "ms");
    card.note(&format!("  among {FEW}"), few.worst_pass_ms, "ms");
    card.note("From the probe's wake-up to the kill, median", many.reaction_ms.median(), "ms");
    let ratio = many.reaction_ms.median() / few.reaction_ms.median();
    card.at_most(&format!("  against that among {FEW}"), ratio, 3.0, "times");
    card.at_most("Small jobs lost", crowd.lost() as f64, 0.0, "");

    println!("It grows by 100 MiB more, when there are only small jobs to evict");
    service.run(Load::GrowUntilAvailable(node.reserve + mib(10)))?;
    let (began, mut least) = (Instant::now(), i64::MAX);
    for step in 1..=110 {
        least = least.min(service.run(Load::GrowWatching(mib(1)))?);
        let due = std::time::Duration::from_secs_f64(mib(step) as f64 / SLOWLY as f64);
        std::thread::sleep(due.saturating_sub(began.elapsed()));
    }
    let rate = 110.0 / began.elapsed().as_secs_f64();
    let what = format!("Past the reserve with only small victims, at {rate:.0} MiB/s");
    card.at_most(&what, as_mib(node.reserve - least), 16.0, "MiB");
    card.note("  victims", crowd.lost() as f64, "");
    card.at_most("  the worst pass", worst_pass_ms(node.agent()?)?, 100.0, "ms");
    card.at_most("Kernel OOM kills", node.kernel_oom_kills()? as f64, 0.0, "");
    Ok(())
}

/// Each run has one job that is large enough to make room by itself.
fn one_victim_at_a_time(node: &Node, service: &Workload, count: usize) -> Result<Figures> {
    let (agent, mut overshoot_mib, mut mib_per_second) =
        (node.agent()?, Samples::default(), Samples::default());
    let earlier_evictions = agent.records(&["evict"])?.len();
    for run in 0..RUNS {
        let large = node.after(&format!("batch/large-{count}-{run}"), Load::resident(mib(300)))?;
        agent.settle()?;
        let (growth, began) = (node.headroom()? + mib(100), Instant::now());
        overshoot_mib.add(as_mib(node.reserve - service.run(Load::GrowWatching(growth))?));
        mib_per_second.add(as_mib(growth) / began.elapsed().as_secs_f64());
        large.wait_until_evicted()?;
        service.run(Load::Free)?;
    }
    agent.settle()?;
    let reaction_ms = super::reactions(agent, earlier_evictions)?;
    Ok(Figures { overshoot_mib, mib_per_second, reaction_ms, worst_pass_ms: worst_pass_ms(agent)? })
}

fn worst_pass_ms(agent: &Agent) -> Result<f64> {
    agent.settle()?;
    let seconds = agent.status()?["memory"]["worst"]["pass_seconds"].as_f64();
    Ok(seconds.context("the status has no worst pass")? * 1e3)
}
