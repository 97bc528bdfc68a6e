//! `levee exec`
//!
//! It ends by becoming the command, so signals, input, output and the exit status are the
//! command's own.

use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, ExitCode};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use levee_policies::units::Span;

use super::Location;
use crate::cgroup::Cgroup;
use crate::cgroup::systemd::slice_path;
use crate::model::command::Command;
use crate::model::config::host::PathPattern;
use crate::model::status::Status;
use crate::serve::socket;
use crate::sys::state_dir::StateDir;

/// The exit codes: `EX_TEMPFAIL`, then the shell's for a command that cannot be run or found.
const TAINTED: u8 = 75;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;
const PREFIX: &str = "levee-exec-";
const RETRY: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    location: Location,
    /// If the node is tainted, wait until it is not. Give a limit as in --wait=10m
    #[arg(long, value_name = "DURATION", num_args = 0..=1, require_equals = true)]
    wait: Option<Option<Span>>,
    /// The offline cgroup to run the command under, if the agent has several [default: the first]
    #[arg(long, value_name = "CGROUP")]
    offline: Option<PathPattern>,
    /// The workload's name [default: levee-exec-PID]
    #[arg(long, value_parser = plain_name)]
    name: Option<String>,
    /// The program to run, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

fn plain_name(text: &str) -> Result<String, &'static str> {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "-_".contains(it);
    let valid = !text.is_empty() && text.len() <= 200 && text.chars().all(is_plain);
    valid.then(|| text.into()).ok_or("use up to 200 letters, digits, `-` and `_`")
}

pub fn run(Arguments { location, wait, offline, name, command }: Arguments) -> Result<ExitCode> {
    let status = await_admission(&location.resolve(), wait)?;
    if !status.taints.is_empty() {
        eprintln!("levee: not started, as the node is tainted: {}", taints(&status));
        return Ok(TAINTED.into());
    }
    let roots = &status.offline_roots;
    let root =
        roots.iter().find(|it| offline.as_ref().is_none_or(|chosen| chosen.matches(it.as_ref())));
    let root = root.with_context(|| {
        format!(
            "the agent has no such offline root (`--offline` or `children_of`); it has {roots:?}"
        )
    })?;
    let name = name.unwrap_or(format!("{PREFIX}{}", process::id()));

    let (program, arguments) = command.split_first().context("no command")?;
    let slice = root.rsplit('/').next().filter(|last| last.ends_with(".slice"));
    let error = match slice.filter(|_| Path::new("/run/systemd/system").exists()) {
        Some(slice) => in_scope(root, slice, &name)?.args(&command).exec(),
        None => {
            enter(root, &name).with_context(|| format!("cannot enter the cgroup {root}/{name}"))?;
            process::Command::new(program).args(arguments).exec()
        }
    };
    eprintln!("levee: cannot run {program:?}: {error}");
    Ok(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }.into())
}

fn taints(status: &Status) -> String {
    let taints = status.taints.iter().map(|it| format!("{} ({})", it.taint, it.cause));
    taints.collect::<Vec<_>>().join("; ")
}

/// Returns the first status without a taint, or the last status if the wait runs out.
fn await_admission(dir: &StateDir, wait: Option<Option<Span>>) -> Result<Status> {
    let (began, mut status) = (Instant::now(), socket::ask(dir, &Command::Status)?);
    let may_wait = || wait.is_some_and(|most| most.is_none_or(|most| began.elapsed() < most.0));
    if !status.taints.is_empty() && may_wait() {
        eprintln!("levee: waiting, as the node is tainted: {}", taints(&status));
    }
    while !status.taints.is_empty() && may_wait() {
        sleep(RETRY);
        // The agent may be restarting, and its taints last through that.
        status = socket::ask(dir, &Command::Status).unwrap_or(status);
    }
    Ok(status)
}

/// systemd owns its slices, so it is the one to make the cgroup.
fn in_scope(root: &str, slice: &str, name: &str) -> Result<process::Command> {
    ensure!(
        slice_path(slice).join("/") == root,
        "{root} is not a slice of the system's service manager"
    );
    let help = process::Command::new("systemd-run")
        .arg("--help")
        .output()
        .context("running systemd-run")?;
    // Versions that have the option may otherwise replace a `$` in the arguments.
    let expands = String::from_utf8_lossy(&help.stdout).contains("--expand-environment");
    let mut command = process::Command::new("systemd-run");
    command
        .args(["--scope", "--quiet", "--collect"])
        .args(expands.then_some("--expand-environment=no"));
    command.args([format!("--slice={slice}"), format!("--unit={name}"), "--".into()]);
    Ok(command)
}

fn enter(root: &str, name: &str) -> Result<()> {
    let top = Cgroup::root()?;
    fs::create_dir_all(top.handle_path().join(root))?;
    let root = top.open(root)?;
    // Nothing stays behind to remove a job's cgroup, so the next job does.
    for (_, child) in root.children()? {
        let pid = child.to_str().and_then(|name| name.strip_prefix(PREFIX)?.parse::<u32>().ok());
        if pid.is_some_and(|pid| !Path::new(&format!("/proc/{pid}")).exists()) {
            let _ = fs::remove_dir(root.handle_path().join(child));
        }
    }
    // Not beside other jobs: the controller would miss what they have charged already.
    if root.children()?.is_empty() {
        root.enable("memory")?;
    }
    // A new cgroup, so that no limit or deadline passes on from an earlier job of that name.
    let home = root.handle_path().join(name);
    let _ = fs::remove_dir(&home);
    fs::create_dir(&home).context("a workload of that name may be running")?;
    Ok(root.open(name)?.write("cgroup.procs", &process::id().to_string())?)
}
