//! `cargo xtask bench disk`, `cpu`, `network` and `cache`: a service undisturbed, beside batch work, and
//! beside the same work under fixed cgroup settings and under Levee's defaults. Each also scores what the batch work kept.

mod network;
mod tail;

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use levee_tests::{
    Load, Node, SLOW_DISK, SLOW_IOPS, Samples, Scorecard, Task, Workload, as_mib, kernel, mib,
    table, wait_until,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Run {
    Undisturbed,
    Unguarded,
    Fixed,
    Guarded,
}

impl Run {
    const ALL: [Self; 4] = [Self::Undisturbed, Self::Unguarded, Self::Fixed, Self::Guarded];

    /// `fixed` is a file of the batch work's cgroup, and what the fixed run writes to it.
    fn node(self, (file, value): (&str, &str)) -> Result<Node> {
        let node = Node::new()?.quiet();
        if self == Self::Fixed {
            kernel::write(kernel::cgroup("batch").join(file), value)?;
        }
        if self == Self::Guarded { node.guard("") } else { Ok(node) }
    }
}

/// The medians of each figure, for each run. The runs are interleaved, since the host drifts.
fn compare<const N: usize>(
    names: [&str; N],
    repeats: usize,
    fixed: (&str, &str),
    measure: impl Fn(&Node, Run) -> Result<[f64; N]>,
) -> Result<[[f64; N]; 4]> {
    let mut samples = Run::ALL.map(|_| names.map(|_| Samples::default()));
    for _ in 0..repeats {
        for (run, samples) in Run::ALL.into_iter().zip(&mut samples) {
            let figures = measure(&run.node(fixed)?, run)?;
            println!("{run:?}: {figures:.2?}");
            samples.iter_mut().zip(figures).for_each(|(samples, figure)| samples.add(figure));
        }
    }
    let medians = samples.map(|figures| figures.map(|it| it.median()));
    let row = |(index, name): (usize, &str)| {
        let [a, b, c, d] = medians.map(|figures| format!("{:.2}", figures[index]));
        [name.into(), a, b, c, d]
    };
    let header = [&format!("Median of {repeats}"), "Undisturbed", "Unguarded", "Fixed", "Guarded"];
    println!("\n{}", table(header, names.into_iter().enumerate().map(row).collect()));
    Ok(medians)
}

fn main() -> Result<()> {
    let mut card = Scorecard::default();
    let name = std::env::args().nth(1);
    match name.as_deref() {
        Some("disk") => disk(&mut card),
        Some("cpu") => tail::run(&mut card).and_then(|()| cpu(&mut card)),
        Some("network") => network::run(&mut card),
        Some("cache") => cache(&mut card),
        _ => bail!("usage: bench-interference disk|cpu|network|cache"),
    }?;
    card.finish(&name.unwrap_or_default())
}

fn disk(card: &mut Scorecard) -> Result<()> {
    const SECONDS: u64 = 30;
    let names = ["Service p99, ms", "Service IOPS", "Flood IOPS"];
    // The disk's speed is known exactly here, so the limit can leave the service just twice what it needs.
    let limit = format!("{} riops={}", kernel::read("/sys/block/vdb/dev")?, SLOW_IOPS - 100.0);
    let [quiet, unguarded, fixed, guarded] = compare(names, 3, ("io.max", &limit), |node, run| {
        let service = node.disk_service(SLOW_DISK)?;
        sleep(Duration::from_secs(3));
        let flood = node.idle("batch/flood")?;
        let mut iops = 0.0;
        if run != Run::Undisturbed {
            flood.run(Load::flood(Path::new(SLOW_DISK)))?;
            wait_until("the flood", || Ok(flood.disk_figure("rios=").is_ok_and(|it| it > 0)))?;
            sleep(Duration::from_secs(10));
            iops -= flood.disk_figure("rios=")? as f64;
        }
        service.run(Load::Forget)?;
        sleep(Duration::from_secs(SECONDS));
        iops += flood.disk_figure("rios=").unwrap_or(0) as f64;
        ensure!(flood.is_running(), "the flood was evicted");
        let (p99, rounds) = (service.run(Load::Latency(0.99))?, service.run(Load::Rounds)?);
        Ok([p99 as f64 / 1e3, rounds as f64 / SECONDS as f64, iops / SECONDS as f64])
    })?;
    card.note("Unguarded p99, against undisturbed", unguarded[0] / quiet[0], "times");
    card.note("p99 under a fixed io.max, against undisturbed", fixed[0] / quiet[0], "times");
    card.at_most("Guarded p99, from 10 s into the flood", guarded[0] / quiet[0], 3.0, "times");
    card.at_least(
        "Spare IOPS that the flood keeps",
        100.0 * guarded[2] / (SLOW_IOPS - quiet[1]),
        60.0,
        "%",
    );
    Ok(())
}

fn cpu(card: &mut Scorecard) -> Result<()> {
    const SECONDS: u64 = 8;
    // Two threads that rest for a third as long as they work need more than their one core.
    let rest = {
        let node = Node::new()?;
        let service = node.after("service", Load::spinners(1))?;
        sleep(Duration::from_secs(2));
        (service.run(Load::Latency(0.5))? as u64).div_ceil(3000)
    };
    let names = ["Service rounds a second", "Service cores", "Spinners' cores"];
    let [quiet, unguarded, fixed, guarded] = compare(names, 5, ("cpu.idle", "1"), |node, run| {
        let spinners = if run == Run::Undisturbed { 0 } else { 8 };
        let job = node.after("batch/spinners", Load::spinners(spinners))?;
        let service = node.after("service", Load::Repeat(Task::Compute, 2, rest))?;
        sleep(Duration::from_secs(2));
        let totals = || -> Result<[i64; 3]> {
            let used = |it: &Workload| it.figure("cpu.stat", "usage_usec ");
            Ok([service.run(Load::Rounds)? * 1_000_000, used(&service)?, used(&job)?])
        };
        let (before, began) = (totals()?, Instant::now());
        sleep(Duration::from_secs(SECONDS));
        let (after, elapsed) = (totals()?, began.elapsed().as_micros() as f64);
        Ok([0, 1, 2].map(|index| (after[index] - before[index]) as f64 / elapsed))
    })?;
    card.note("Unguarded throughput, against undisturbed", 100.0 * unguarded[0] / quiet[0], "%");
    card.note("Throughput under a fixed cpu.idle", 100.0 * fixed[0] / quiet[0], "%");
    // An emulated core's speed varies by a quarter, and the time that it gives does not.
    card.at_least("Guarded CPU time", 100.0 * guarded[1] / quiet[1], 95.0, "%");
    card.at_least("Guarded throughput", 100.0 * guarded[0] / quiet[0], 95.0, "%");
    card.at_least(
        "Spare CPU that the spinners keep",
        100.0 * guarded[2] / (2.0 - quiet[1]),
        80.0,
        "%",
    );
    Ok(())
}

fn cache(card: &mut Scorecard) -> Result<()> {
    const HOT: i64 = 600;
    const STREAM: i64 = mib(6144);
    let names = ["Service refaults, MiB", "Reader MiB/s"];
    let [_, unguarded, _, guarded] = compare(names, 3, ("memory.high", "200M"), |node, run| {
        let service = node.after("service", Load::bulk(mib(800)))?;
        let hot = node.sparse_file_named("hot", mib(HOT))?;
        service.run(Load::Read(hot.clone(), 2))?;
        service.run(Load::Repeat(Task::Scan(hot), 1, 5))?;
        let (reader, began) = (node.idle("batch/reader")?, Instant::now());
        let streamed = if run == Run::Undisturbed { 0 } else { STREAM };
        reader.run(Load::Read(node.sparse_file(streamed)?, 1))?;
        let speed = as_mib(streamed) / began.elapsed().as_secs_f64();
        // One more pass, in which whatever is still missing is read again.
        service.run(Load::Forget)?;
        wait_until("a pass", || Ok(service.run(Load::Rounds)? > HOT))?;
        Ok([as_mib(service.figure("memory.stat", "workingset_refault_file ")? * 4096), speed])
    })?;
    card.at_least(
        "Unguarded refaults, without which there is nothing to compare",
        unguarded[0],
        100.0,
        "MiB",
    );
    card.at_most(
        "Guarded refaults, against unguarded",
        100.0 * guarded[0] / unguarded[0],
        10.0,
        "%",
    );
    card.at_least("Throughput that the reader keeps", 100.0 * guarded[1] / unguarded[1], 50.0, "%");
    Ok(())
}
