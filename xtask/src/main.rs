//! `cargo xtask`: sets a machine up, and builds, tests and demonstrates Levee.

mod bench;
mod build;
#[path = "../../ebpf/compile.rs"]
mod compile;
mod debian;
mod guest;
mod kubernetes;
mod matrix;
mod namespace;
mod oci;
mod package;
mod setup;
mod shell;
mod tiers;
mod yarn;

use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::guest::{Boot, Guest, System};
use crate::setup::Need;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install everything that building and the default tests need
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
    /// Write the agent's container image under target/, without Docker
    Package,
    /// Build target/levee-yarn.jar, the plug-in for YARN's NodeManager
    BuildPlugin,
    /// Write deploy/kubernetes again, from the Helm chart
    Manifests,
    /// Show Redis beside a runaway batch job in a guest, without Levee and with it
    Demo,
    /// Run the tests
    Test(tiers::Arguments),
    /// Measure Levee against its targets
    Bench {
        /// [default: all of them]
        #[arg(value_enum)]
        benchmarks: Vec<bench::Benchmark>,
    },
    #[command(hide = true)]
    WithKubernetes(kubernetes::Plan),
    #[command(hide = true)]
    WithHadoop(yarn::Plan),
}

fn main() -> ExitCode {
    let outcome = perform(Task::parse()).inspect_err(|error| eprintln!("xtask: {error:#}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn perform(task: Task) -> Result<()> {
    match task {
        Task::Setup => {
            setup::ensure(&[Need::Build, Need::Lints, Need::Guests])?;
            Guest::prepare(System::HOST).map(drop)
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
        Task::Package => {
            setup::ensure(&[Need::Build])?;
            println!("{}", package::image(&build::agent()?)?.display());
            Ok(())
        }
        Task::BuildPlugin => yarn::plugin().map(|jar| println!("{}", jar.display())),
        Task::Manifests => package::write_manifests(),
        Task::WithKubernetes(plan) => kubernetes::carry_out(&plan),
        Task::WithHadoop(plan) => yarn::carry_out(&plan),
        Task::Demo => bench::show(System::HOST, Boot::BARE, "demo"),
        Task::Test(arguments) => tiers::run(&arguments),
        Task::Bench { benchmarks } => bench::run(&benchmarks),
    }
}
