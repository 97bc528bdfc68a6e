//! The command line.

mod attributes;
mod audit;
mod change;
mod check;
mod doctor;
mod exec;
mod explain;
mod forecast;
mod notice;
mod replay;
mod report;
mod retry;
mod run;
mod status;
pub(crate) mod top;
mod uninstall;
mod wait;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use crate::model::config::{Config, DEFAULT_FILE};
use crate::platform::containers::helper;
use crate::sys::state_dir::StateDir;

const FILES: &str = "The configuration is /etc/levee/levee.toml, the audit log and recordings are in \
                     /var/lib/levee, and a package's manual is in /usr/share/doc/levee.";

/// Guards online services against the batch work that shares their host.
///
/// Levee calls batch work "offline". With no command it runs the agent, which by default treats
/// everything in `offline.slice` as batch work, and touches nothing else.
#[derive(Parser)]
#[command(name = "levee", version, after_long_help = FILES)]
pub struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Run the agent
    Run(run::Arguments),
    /// Check a configuration file, and show what it would do on this host
    Check(check::Arguments),
    /// Check that this host has what Levee needs, without changing it. Fails if it cannot be protected
    Doctor(doctor::Arguments),
    /// Show memory, workloads and limits as the running agent sees them. Exits with 3 while the
    /// node is tainted (closed to new batch work)
    Status(status::Arguments),
    /// Watch spare memory, workloads and Levee's actions, live
    Top(top::Arguments),
    /// List what Levee has done on this host, and why
    Audit(audit::Arguments),
    /// Sum up a period: the batch work that was done, what was parked and evicted, and how long
    /// services were delayed
    Report(report::Arguments),
    /// Explain one action: its rule, the measurements, and why each workload was chosen or spared
    Explain(explain::Arguments),
    /// Run a recorded incident through a configuration, and show which decisions would differ
    Replay(replay::Arguments),
    /// Show what each capacity model would have offered, given a CSV file of a host's past use
    Forecast(forecast::Arguments),
    /// Run a command as offline (batch) work. Exits with 75, and runs nothing, if the node is tainted
    /// or has no room for --memory
    Exec(exec::Arguments),
    /// Wait until the node has room for a job, as in a unit's ExecStartPre=
    Wait(wait::Arguments),
    /// Set or clear a taint, which keeps new offline work off the node
    Taint(change::TaintArguments),
    /// Tell an agent that runs with --scope how much CPU and memory its scope may use
    Allow(change::AllowArguments),
    /// Print the node's attributes and taints, as a YARN NodeManager's attribute script
    Attributes(attributes::Arguments),
    /// Stop holding, throttling and evicting until `levee resume`, even across restarts
    Pause(Location),
    /// Start enforcing again after `levee pause`
    Resume(Location),
    /// Resume and unthrottle any work that an agent has left held or throttled
    Reset(change::ResetArguments),
    /// Remove Levee's state from this host, or from a cluster's nodes. Stop the agents first
    Uninstall(uninstall::Arguments),
    /// The agent runs this to read containers' names and labels
    #[command(name = helper::COMMAND, hide = true)]
    LookUpContainers { query: String },
}

#[derive(Args)]
struct Location {
    /// The agent's state directory. Needed only if the agent was started with --state-dir
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

impl Location {
    /// Uses the flag, or else the default configuration file's setting. These commands must work in
    /// an emergency, so a broken file is no error: the default directory is used.
    fn resolve(self) -> StateDir {
        let configured = || Config::read(Path::new(DEFAULT_FILE)).ok()?.state_dir;
        StateDir::new(self.state_dir.or_else(configured).as_deref())
    }
}

fn block_on<T>(task: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(task);
    // A name server or a KDC that hangs must not keep the process.
    runtime.shutdown_background();
    outcome
}

pub fn main() -> ExitCode {
    match dispatch(Cli::parse()) {
        Ok(code) => code,
        // As in `levee audit | head`.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|it| it.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("levee: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn dispatch(cli: Cli) -> Result<ExitCode> {
    let out = &mut io::stdout().lock();
    match cli.command.unwrap_or(Command::Run(run::Arguments::default())) {
        Command::Status(arguments) => return status::run(arguments, out),
        Command::Exec(arguments) => return exec::run(arguments),
        Command::Wait(arguments) => return wait::run(arguments),
        Command::Doctor(arguments) => return doctor::run(arguments, out),
        Command::Allow(arguments) => change::allow(arguments, out),
        Command::Attributes(arguments) => attributes::run(arguments, out),
        Command::Run(arguments) => run::run(arguments),
        Command::Check(arguments) => check::run(arguments, out),
        Command::Audit(arguments) => audit::run(arguments, out),
        Command::Report(arguments) => report::run(arguments, out),
        Command::Top(arguments) => top::run(arguments, out),
        Command::Explain(arguments) => explain::run(arguments, out),
        Command::Replay(arguments) => replay::run(arguments, out),
        Command::Forecast(arguments) => forecast::run(arguments, out),
        Command::Taint(arguments) => change::taint(arguments, out),
        Command::Pause(location) => change::pause(location, true, out),
        Command::Resume(location) => change::pause(location, false, out),
        Command::Reset(arguments) => change::reset(arguments, out),
        Command::Uninstall(arguments) => uninstall::run(arguments, out),
        Command::LookUpContainers { query } => block_on(helper::answer(&query, out)),
    }
    .map(|()| ExitCode::SUCCESS)
}
