//! `cargo xtask bench node`: how much batch work a node gets done beside a service, and at what cost.

mod arm;
mod chart;
mod queue;
mod service;

use anyhow::{Context, Result};
use levee_tests::{Load, Node, Scorecard, as_mib, kernel, mib, publish, table};

use crate::arm::{Arm, Run};
use crate::queue::{Queue, Sizes};

/// Every run gets the same jobs and requests.
const SEED: u64 = 1;
/// The host's speed drifts, so the arms that the targets compare run again in the reverse order.
const ORDER: [Arm; 8] = [
    Arm::Alone,
    Arm::Levee,
    Arm::Fixed,
    Arm::Earlyoom,
    Arm::Unguarded,
    Arm::Fixed,
    Arm::Levee,
    Arm::Alone,
];

/// A row of the table: its name, and its figure for an arm's runs.
type Row = (&'static str, fn(&[Run]) -> f64);

const ROWS: [Row; 11] = [
    ("Jobs finished", finished),
    ("Jobs lost", |runs| mean(runs, |run| run.lost.into())),
    ("CPU time lost, s", |runs| mean(runs, |run| run.lost_cpu_seconds)),
    ("Mean memory use, %", mean_memory),
    ("Peak memory use, %", |runs| most(runs, |run| run.peak(|level| level.memory))),
    ("Mean CPU use, %", mean_cpu),
    ("Peak CPU use, %", |runs| most(runs, |run| run.peak(|level| level.cpu))),
    ("CPU used by jobs, % of a core", |runs| mean(runs, |run| 100.0 * run.batch_cores)),
    ("CPU used by Levee, % of a core", |runs| mean(runs, |run| 100.0 * run.agent_cores)),
    ("Kernel OOM kills", kernel_oom_kills),
    ("Service p99, ms", p99),
];

fn mean(runs: &[Run], figure: fn(&Run) -> f64) -> f64 {
    runs.iter().map(figure).sum::<f64>() / runs.len() as f64
}

fn most(runs: &[Run], figure: fn(&Run) -> f64) -> f64 {
    runs.iter().map(figure).fold(f64::NAN, f64::max)
}

fn finished(runs: &[Run]) -> f64 {
    mean(runs, |run| run.finished.into())
}

fn mean_memory(runs: &[Run]) -> f64 {
    mean(runs, |run| run.mean(|level| level.memory))
}

fn mean_cpu(runs: &[Run]) -> f64 {
    mean(runs, |run| run.mean(|level| level.cpu))
}

fn kernel_oom_kills(runs: &[Run]) -> f64 {
    mean(runs, |run| run.kernel_oom_kills as f64)
}

fn p99(runs: &[Run]) -> f64 {
    mean(runs, |run| run.p99_ms)
}

fn run_and_print(arm: Arm, sizes: Sizes) -> Result<Run> {
    let run = arm.run(sizes, SEED)?;
    let figures =
        ROWS.map(|(name, figure)| format!("{name}: {:.1}", figure(std::slice::from_ref(&run))));
    println!("{arm:?}: {}", figures.join("; "));
    Ok(run)
}

/// The host backs a guest's page when it is first used, which would slow the first arm.
fn touch_all_memory() -> Result<()> {
    Node::new()?.after("batch", Load::bulk(kernel::available()? - mib(256))).map(drop)
}

fn main() -> Result<()> {
    let mut card = Scorecard::default();
    touch_all_memory()?;
    let sizes = {
        let _node = Node::new()?;
        kernel::write(kernel::cgroup("batch/cgroup.subtree_control"), "+memory")?;
        Queue::measure_sizes()?
    };
    println!("The jobs' sizes in MiB: {:.0?}", sizes.map(as_mib));
    let mut arms = [Arm::Alone, Arm::Unguarded, Arm::Fixed, Arm::Earlyoom, Arm::Levee]
        .map(|arm| (arm, Vec::new()));
    for next in ORDER {
        let run = run_and_print(next, sizes)?;
        arms.iter_mut().find(|(arm, _)| *arm == next).context("no such arm")?.1.push(run);
    }

    let header =
        ["In one cycle".to_owned()].into_iter().chain(arms.iter().map(|(arm, _)| arm.to_string()));
    let row = |(name, figure): Row| {
        Vec::from_iter(
            [name.into()]
                .into_iter()
                .chain(arms.iter().map(|(_, runs)| format!("{:.1}", figure(runs)))),
        )
    };
    println!("\n{}", table(Vec::from_iter(header), ROWS.map(row).into()));
    publish("node.svg", &chart::memory_over_time(&arms)?);
    arms.iter().for_each(|(arm, runs)| card.detail(&arm.to_string(), runs));

    let [(_, alone), _, (_, fixed), _, (_, levee)] = &arms;
    card.at_least(
        "Jobs finished, against the best fixed settings",
        finished(levee) / finished(fixed),
        1.3,
        "times",
    );
    card.at_least("Mean memory use", mean_memory(levee), 95.0, "%");
    card.at_least("Mean CPU use", mean_cpu(levee), 80.0, "%");
    card.at_most("Kernel OOM kills", kernel_oom_kills(levee), 0.0, "");
    card.at_most(
        "Jobs evicted while the service swelled",
        mean(levee, |run| run.lost_in_swell.into()),
        0.0,
        "",
    );
    card.at_most("Service p99, against alone", p99(levee) / p99(alone), 1.05, "times");
    let noise = most(alone, |run| run.p99_ms) / -most(alone, |run| -run.p99_ms);
    card.note("Service p99 alone, its worst run against its best", noise, "times");
    card.finish("node")
}
