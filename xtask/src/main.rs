//! `cargo xtask`: sets a machine up, and builds, tests and demonstrates Levee.

mod bench;
mod build;
#[path = "../../ebpf/compile.rs"]
mod compile;
mod debian;
mod guest;
mod imports;
mod java;
mod kubernetes;
mod matrix;
mod namespace;
mod oci;
mod package;
mod setup;
mod shell;
mod tiers;
mod turns;
mod yarn;

use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::guest::{Boot, Guest, Job, System};
use crate::setup::Need;
use crate::shell::Run;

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
    /// Write Debian packages, tarballs and the container image under target/
    Package {
        /// Only these packages and tarballs
        #[arg(long, value_enum, default_values = ["amd64", "arm64"])]
        arch: Vec<debian::Arch>,
    },
    /// Write the generated parts of the configuration and metrics references again
    Docs,
    /// Build target/levee-yarn.jar, the plug-in for YARN's NodeManager
    BuildPlugin,
    /// Write deploy/kubernetes again, from the Helm chart
    Manifests,
    /// Show Redis beside a runaway batch job in a guest, without Levee and with it
    Demo,
    /// Run the tests
    Test(tiers::Arguments),
    /// Measure Levee against its targets
    Bench(bench::Arguments),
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
        Task::Package { arch } => package::all(&arch),
        Task::Docs => {
            setup::ensure(&[Need::Build])?;
            let tests =
                [build::QUICK, "--locked", "--workspace", "--test", "agent", "references::"];
            shell::cargo("test").args(tests).env("LEVEE_WRITE_DOCS", "1").run()
        }
        Task::BuildPlugin => yarn::plugin().map(|jar| println!("{}", jar.display())),
        Task::Manifests => kubernetes::manifests::write(),
        Task::WithKubernetes(plan) => kubernetes::carry_out(&plan),
        Task::WithHadoop(plan) => yarn::carry_out(&plan),
        Task::Demo => {
            setup::ensure(&[Need::Build, Need::Guests])?;
            let guest = Guest::prepare(System::HOST)?.with(&build::everything()?)?;
            guest.show(Boot::BARE, &Job::program("demo"), |line| println!("{line}"))
        }
        Task::Test(arguments) => tiers::run(&arguments),
        Task::Bench(arguments) => bench::run(&arguments),
    }
}
