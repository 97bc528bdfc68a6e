//! `cargo xtask bench`

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use crate::build::Programs;
use crate::guest::{Boot, Cpus, Guest, Job, System};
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
    /// The reaction to a growing service among 3,000 jobs, against that among 30
    Crowd,
    /// Overshoot on 2 to 16 CPUs, and the reflex's passes on 64 CPUs and 8 NUMA nodes
    Cpus,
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

#[derive(Args)]
pub struct Arguments {
    /// [default: all of them]
    #[arg(value_enum)]
    benchmarks: Vec<Benchmark>,
    /// For `day`: a CSV file of a host's use, which the simulated service follows
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Measure this binary, such as an earlier release's, instead of building the agent as it is
    /// shipped. `day` and `kubernetes` ignore it
    #[arg(long, value_name = "FILE")]
    agent: Option<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let benchmarks = &arguments.benchmarks[..];
    let chosen = if benchmarks.is_empty() { Benchmark::value_variants() } else { benchmarks };
    let fails = |it: &&Benchmark| {
        arguments.measure(**it).inspect_err(|error| eprintln!("{error:#}")).is_err()
    };
    let failed: Vec<_> = chosen.iter().filter(fails).collect();
    ensure!(failed.is_empty(), "these missed a target, or could not run: {failed:?}");
    Ok(())
}

impl Arguments {
    fn measure(&self, benchmark: Benchmark) -> Result<()> {
        let name = format!("{benchmark:?}").to_lowercase();
        let show = |system, boot, command: &str| self.show(2, system, boot, command, relay);
        match benchmark {
            Benchmark::Node => self.show(12, System::BUSY, Boot::BARE, "bench-node", relay),
            Benchmark::Crowd => self.show(4, System::HOST, Boot::BARE, "bench-scale crowd", relay),
            Benchmark::Cpus => self.on_more_and_more_cpus(),
            Benchmark::Overshoot | Benchmark::Reserve | Benchmark::Cost => {
                show(System::PEERS, Boot::SYSTEMD, &format!("bench-peers {name}"))
            }
            Benchmark::Churn => show(System::HOST, Boot::BARE, "bench-peers churn"),
            Benchmark::Maps => show(System::HOST, Boot::MANY_CPUS, "bench-peers maps"),
            Benchmark::Native => self.native(),
            Benchmark::Memory => show(System::HOST, Boot::BARE, "bench-memory"),
            Benchmark::Cpu => show(System::HOST, Boot::POLLING, "bench-interference cpu"),
            Benchmark::Disk | Benchmark::Network | Benchmark::Cache => {
                show(System::HOST, Boot::BARE, &format!("bench-interference {name}"))
            }
            Benchmark::Kubernetes => kubernetes::bench(),
            Benchmark::Day => shell::cargo("bench")
                .args([
                    build::QUICK,
                    "--locked",
                    "--package",
                    "levee-policies",
                    "--bench",
                    "day",
                    "--",
                ])
                .args(self.trace.as_ref().map(std::path::absolute).transpose()?)
                .run(),
        }
    }

    fn on_more_and_more_cpus(&self) -> Result<()> {
        let (mut baseline, mut outcome) = (String::new(), Ok(()));
        for (cpus, nodes) in [(2, 1), (4, 1), (16, 1), (64, 8)] {
            let (name, command) = (format!("{cpus} CPUs"), format!("bench-scale cpus {baseline}"));
            let boot = Boot { cpus: Cpus::Spread { cpus, nodes }, ..Boot::with(&name, "") };
            let note_baseline = |line: &str| {
                let figure =
                    line.strip_prefix("A pass takes ").and_then(|it| it.strip_suffix(" ms"));
                baseline.extend(figure.filter(|_| cpus == 2));
                relay(line);
            };
            outcome =
                outcome.and(self.show(4, System::HOST, boot, command.trim_end(), note_baseline));
        }
        outcome
    }

    /// Runs one of the `tests` package's programs in a guest with this much memory.
    fn show(
        &self,
        gibibytes: u32,
        system: System,
        boot: Boot<'_>,
        command: &str,
        output: impl FnMut(&str),
    ) -> Result<()> {
        let (programs, mut guest) = (self.programs()?, Guest::prepare(system)?);
        guest.memory_gib = gibibytes;
        guest.with(&programs)?.show(boot, &Job::program(command), output)
    }

    fn native(&self) -> Result<()> {
        let (programs, guest) = (self.programs()?, Guest::prepare(System::HOST)?);
        let mut bench = shell::as_root(&programs["bench-native"]);
        bench.arg(&programs["levee"]).arg(guest.tree()).each_line(relay)
    }

    fn programs(&self) -> Result<Programs> {
        setup::ensure(&[Need::Build, Need::Guests])?;
        let Some(agent) = &self.agent else { return build::for_benchmarks() };
        let mut programs = build::everything()?;
        programs.insert("levee".into(), std::path::absolute(agent)?);
        Ok(programs)
    }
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
