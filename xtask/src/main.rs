//! `cargo xtask`: sets a machine up, and builds, tests and demonstrates Levee.

mod build;
#[path = "../../ebpf/compile.rs"]
mod compile;
mod guest;
mod setup;
mod shell;
mod tiers;

use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::guest::{Guest, Job};
use crate::setup::Need;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install everything that building and testing need
    Setup,
    /// Compile the probes alone
    BuildEbpf,
    /// Build target/release/levee, with the probes embedded
    Build,
    /// Build the agent and run it on this host, as root
    Run {
        /// For `levee run`, such as --dry-run
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Show Redis beside a runaway batch job in a guest, without Levee and with it
    Demo,
    /// Run the tests
    Test(tiers::Arguments),
    /// Measure Levee against its targets, in a guest
    Bench {
        #[arg(value_enum, default_value_t = Benchmark::Memory)]
        benchmark: Benchmark,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    /// Overshoot, reaction time and needless harm
    Memory,
}

fn main() -> ExitCode {
    let outcome = perform(Task::parse()).inspect_err(|error| eprintln!("xtask: {error:#}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn perform(task: Task) -> Result<()> {
    match task {
        Task::Setup => {
            setup::ensure(&[Need::Build, Need::Lints, Need::Guests])?;
            Guest::prepare().map(drop)
        }
        Task::BuildEbpf => {
            setup::ensure(&[Need::Build])?;
            println!("{}", build::probes()?.display());
            Ok(())
        }
        Task::Build => {
            setup::ensure(&[Need::Build])?;
            println!("{}", build::agent()?.display());
            Ok(())
        }
        Task::Run { arguments } => {
            setup::ensure(&[Need::Build])?;
            Err(shell::as_root(build::agent()?).arg("run").args(arguments).exec().into())
        }
        Task::Demo => show("demo"),
        Task::Test(arguments) => tiers::run(&arguments),
        Task::Bench { benchmark: Benchmark::Memory } => show("bench-memory"),
    }
}

/// Runs one of the `tests` package's programs in a guest, with its output on the terminal.
fn show(program: &str) -> Result<()> {
    setup::ensure(&[Need::Build, Need::Guests])?;
    let programs = build::everything()?;
    Guest::prepare()?.with(&programs)?.show(&Job::program(program))
}
