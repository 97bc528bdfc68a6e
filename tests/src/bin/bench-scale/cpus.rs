//! Runaways on a guest with however many CPUs it has, and the length of the reflex's passes there.

use anyhow::{Context, Result};
use levee_tests::{Agent, Load, Node, Pages, Samples, Scorecard, Workload, as_mib, kernel, mib};

const RUNS: usize = 5;
/// With more CPUs than this, the host's few cores make a guest too uneven to measure an overshoot.
const MOST_FOR_OVERSHOOT: usize = 16;

/// Returns the name of the results. `baseline_ms` is the length of a pass on two CPUs.
pub fn measure(card: &mut Scorecard, baseline_ms: Option<f64>) -> Result<String> {
    let cpus = std::thread::available_parallelism()?.get();
    let node = Node::new()?.quiet().with_headroom(mib(400))?.guard("")?;
    let agent = node.agent()?;
    let _bystanders = node.bystanders(5, mib(10))?;

    let before = passes(agent)?;
    let small = overshoot(&node, "small", &[Load::growing()])?;
    let after = passes(agent)?;
    let pass_ms = (after.0 - before.0) / (after.1 - before.1);
    // `xtask` reads this line, to give it to the larger guests.
    println!("A pass takes {pass_ms} ms");
    card.note(&format!("CPU time of a pass, on {cpus} CPUs"), pass_ms, "ms");
    if let Some(baseline_ms) = baseline_ms {
        card.at_most("  against that on 2", pass_ms / baseline_ms, 2.0, "times");
    }
    card.note("From the wake-up to the kill, median", super::reactions(agent, 0)?.median(), "ms");

    if cpus <= MOST_FOR_OVERSHOOT {
        for (kind, past, most) in [
            ("4 KiB pages", small, 0.0),
            ("paced at 200 MiB/s", overshoot(&node, "paced", &[Load::Pace(mib(200))])?, 0.0),
            ("huge pages", overshoot(&node, "huge", &[Load::Grow(mib(4096), Pages::Huge)])?, 4.0),
            ("one for each CPU", overshoot(&node, "each", &vec![Load::growing(); cpus])?, 4.0),
        ] {
            card.at_most(&format!("Worst overshoot of {RUNS}, {kind}"), past.worst(), most, "MiB");
        }
    }
    card.at_most("Kernel OOM kills", node.kernel_oom_kills()? as f64, 0.0, "");
    Ok(format!("cpus-{cpus}"))
}

/// Runs one job with a process for each load, several times, and returns how many MiB its peak was
/// past the headroom that there was before it began.
fn overshoot(node: &Node, name: &str, loads: &[Load]) -> Result<Samples> {
    let one_run = |run: usize| {
        let path = format!("batch/{name}-{run}");
        let processes: Vec<Workload> =
            loads.iter().map(|_| node.idle(&path)).collect::<Result<_>>()?;
        node.agent()?.settle()?;
        let room = node.headroom()? + processes[0].figure("memory.current", "")?;
        processes.iter().zip(loads).try_for_each(|(process, load)| process.start(load.clone()))?;
        processes.iter().try_for_each(Workload::wait_until_exited)?;
        Ok(as_mib(processes[0].peak()? - room))
    };
    (0..RUNS).map(one_run).collect()
}

/// The milliseconds of CPU time that the reflex has used, and the passes that it has made.
fn passes(agent: &Agent) -> Result<(f64, f64)> {
    agent.settle()?;
    let count = agent.status()?["memory"]["passes_total"].as_f64().context("no count of passes")?;
    let thread = kernel::thread_named(agent.pid(), "reflex")?;
    Ok((kernel::figure(thread.join("schedstat"), "")? as f64 / 1e6, count))
}
