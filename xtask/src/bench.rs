//! `cargo xtask bench`

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::guest::{Boot, Guest, Job, System};
use crate::setup::{self, Need};
use crate::shell::{self, Run, target_dir};
use crate::{build, kubernetes};

/// Begins a line that holds a file: then come its name, and its text as a JSON string.
const FILE_MARKER: &str = "LEVEE-FILE ";

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Benchmark {
    /// Batch work done beside Redis on a full node, against fixed cgroup limits and earlyoom
    Node,
    /// How far runaways get past the line, beside earlyoom, oomd and systemd-oomd
    Overshoot,
    /// The smallest reserve that keeps a service from harm, beside the same
    Reserve,
    /// CPU and memory for 200 and 2,000 workloads, beside the same
    Cost,
    /// What work that allocates and frees pays, and what it costs the agent
    Churn,
    /// Kernel memory in maps, on a guest with 255 CPUs
    Maps,
    /// The probes' cost and the start's length on this machine itself, in a dry run as root
    Native,
    /// Reaction time, online growth and needless harm
    Memory,
    /// A service's latency beside a flood of reads
    Disk,
    /// A service's p99 and throughput beside batch work that wants every CPU
    Cpu,
    /// A service's p99 beside uploads and downloads, and how well an allowance is kept
    Network,
    /// A service's refaults beside a streaming reader
    Cache,
    /// A simulated day of overcommit, which needs no guest
    Day,
    /// The agent's memory and API writes on a node with 110 pods
    Kubernetes,
}

pub fn run(benchmarks: &[Benchmark], trace: Option<&Path>) -> Result<()> {
    let chosen = if benchmarks.is_empty() { Benchmark::value_variants() } else { benchmarks };
    let fails =
        |it: &&Benchmark| one(**it, trace).inspect_err(|error| eprintln!("{error:#}")).is_err();
    let failed: Vec<_> = chosen.iter().filter(fails).collect();
    ensure!(failed.is_empty(), "these missed a target, or could not run: {failed:?}");
    Ok(())
}

fn one(benchmark: Benchmark, trace: Option<&Path>) -> Result<()> {
    let name = format!("{benchmark:?}").to_lowercase();
    match benchmark {
        Benchmark::Node => show_with_memory(12, System::BUSY, Boot::BARE, "bench-node"),
        Benchmark::Overshoot | Benchmark::Reserve | Benchmark::Cost => {
            show(System::PEERS, Boot::SYSTEMD, &format!("bench-peers {name}"))
        }
        Benchmark::Churn => show(System::HOST, Boot::BARE, "bench-peers churn"),
        Benchmark::Maps => show(System::HOST, Boot::MANY_CPUS, "bench-peers maps"),
        Benchmark::Native => native(),
        Benchmark::Memory => show(System::HOST, Boot::BARE, "bench-memory"),
        Benchmark::Cpu => show(System::HOST, Boot::POLLING, "bench-interference cpu"),
        Benchmark::Disk | Benchmark::Network | Benchmark::Cache => {
            show(System::HOST, Boot::BARE, &format!("bench-interference {name}"))
        }
        Benchmark::Kubernetes => kubernetes::bench(),
        Benchmark::Day => shell::cargo("bench")
            .args([build::QUICK, "--locked", "--package", "levee-policies", "--bench", "day", "--"])
            .args(trace.map(std::path::absolute).transpose()?)
            .run(),
    }
}

/// Runs one of the `tests` package's programs in a guest, with its output on the terminal.
fn show(system: System, boot: Boot<'_>, command: &str) -> Result<()> {
    show_with_memory(2, system, boot, command)
}

fn show_with_memory(gibibytes: u32, system: System, boot: Boot<'_>, command: &str) -> Result<()> {
    setup::ensure(&[Need::Build, Need::Guests])?;
    let programs = build::for_benchmarks()?;
    let mut guest = Guest::prepare(system)?;
    guest.memory_gib = gibibytes;
    guest.with(&programs)?.show(boot, &Job::program(command), relay)
}

fn native() -> Result<()> {
    setup::ensure(&[Need::Build, Need::Guests])?;
    let (programs, guest) = (build::for_benchmarks()?, Guest::prepare(System::HOST)?);
    let mut bench = shell::as_root(&programs["bench-native"]);
    bench.arg(&programs["levee"]).arg(guest.tree()).each_line(relay)
}

/// Prints a line of a benchmark's output, or saves the file that it holds.
pub fn relay(line: &str) {
    let save = |rest: &str| {
        let (name, text) = rest.split_once(' ').context("a file without text")?;
        let dir = target_dir().join("bench");
        fs::create_dir_all(&dir)?;
        fs::write(dir.join(name), serde_json::from_str::<String>(text)?)?;
        anyhow::Ok(dir.join(name))
    };
    match line.strip_prefix(FILE_MARKER).map(save) {
        None => println!("{line}"),
        Some(Ok(file)) => println!("Wrote {}", file.display()),
        Some(Err(error)) => eprintln!("cannot save a result: {error:#}"),
    }
}
