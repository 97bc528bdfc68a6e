//! `cargo xtask bench node`: how much batch work a node gets done beside a service, and at what cost.

mod arm;
mod chart;
mod queue;
mod service;

use std::cmp::Reverse;

use anyhow::{Context, Result};
use levee_tests::{Node, Scorecard, as_mib, kernel, publish, table};

use crate::arm::{Arm, Run};
use crate::queue::{Queue, Sizes};

/// How far the fixed arm's queue may overcommit its limit. The best of these is used.
const OVERCOMMITS: [f64; 3] = [1.0, 1.05, 1.15];

/// A row of the table: its name, and its figure for an arm's runs.
type Row = (&'static str, fn(&[Run]) -> f64);

const ROWS: [Row; 9] = [
    ("Jobs finished", finished),
    ("Jobs lost", |runs| mean(runs, |run| run.lost.into())),
    ("CPU time lost, s", |runs| mean(runs, |run| run.lost_cpu_seconds)),
    ("Mean memory use, %", mean_memory),
    ("Peak memory use, %", |runs| most(runs, |run| run.peak(|level| level.memory))),
    ("Mean CPU use, %", mean_cpu),
    ("Peak CPU use, %", |runs| most(runs, |run| run.peak(|level| level.cpu))),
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

fn run_and_print(arm: Arm, sizes: Sizes, seed: u64) -> Result<Run> {
    let run = arm.run(sizes, seed)?;
    let figures =
        ROWS.map(|(name, figure)| format!("{name}: {:.1}", figure(std::slice::from_ref(&run))));
    println!("{arm:?}: {}", figures.join("; "));
    Ok(run)
}

/// Returns the fixed arm that finishes most jobs and loses none, or else the one that loses fewest.
fn tune_fixed(sizes: Sizes, card: &mut Scorecard) -> Result<Arm> {
    let mut trials = Vec::new();
    for overcommit in OVERCOMMITS {
        let (finished, lost) = Arm::Fixed(overcommit).try_out(sizes)?;
        println!(
            "A fixed limit, overcommitted {overcommit} times: {finished} finished, {lost} lost"
        );
        trials.push((overcommit, finished, lost));
    }
    card.detail("fixed_trials", &trials);
    let best = trials.into_iter().max_by_key(|(_, finished, lost)| (Reverse(*lost), *finished));
    Ok(Arm::Fixed(best.context("there was no trial")?.0))
}

fn main() -> Result<()> {
    let mut card = Scorecard::default();
    let sizes = {
        let _node = Node::new()?;
        kernel::write(kernel::cgroup("batch/cgroup.subtree_control"), "+memory")?;
        Queue::measure_sizes()?
    };
    println!("The jobs' sizes in MiB: {:.0?}", sizes.map(as_mib));
    let fixed = tune_fixed(sizes, &mut card)?;
    let mut arms =
        [Arm::Alone, Arm::Unguarded, fixed, Arm::Earlyoom, Arm::Levee].map(|arm| (arm, Vec::new()));
    // The host's speed drifts, so the arms that the targets compare run again in the reverse order.
    // Those of one round get the same jobs and requests.
    for (arm, runs) in arms.iter_mut().rev() {
        runs.push(run_and_print(*arm, sizes, 1)?);
    }
    for (arm, runs) in &mut arms {
        if ![Arm::Unguarded, Arm::Earlyoom].contains(arm) {
            runs.push(run_and_print(*arm, sizes, 2)?);
        }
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
    card.note("Service p99, against alone", p99(levee) / p99(alone), "times");
    let noise = most(alone, |run| run.p99_ms) / -most(alone, |run| -run.p99_ms);
    card.note("Service p99 alone, its worst run against its best", noise, "times");
    card.finish("node")
}
