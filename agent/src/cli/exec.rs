//! `levee exec`
//!
//! It ends by becoming the command, so signals, input, output and the exit status are the
//! command's own. With `--retry` it is a child of `levee exec` that does so.

use std::ffi::OsString;
use std::fs;
use std::hash::BuildHasher;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use levee_policies::units::Span;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use rustc_hash::FxBuildHasher;

use super::wait::{NOT_STARTED, Needs, await_admission, describe_taints};
use super::{Location, retry};
use crate::cgroup::Cgroup;
use crate::cgroup::systemd::slice_path;
use crate::model::command::Command;
use crate::model::config::host::PathPattern;
use crate::serve::socket;

/// The shell's exit codes for a command that cannot be run or found.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;
const PREFIX: &str = "levee-exec-";

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    location: Location,
    #[command(flatten)]
    needs: Needs,
    /// Wait until the node has room for the job, and no taint. Give a limit as in --wait=10m
    #[arg(long, value_name = "DURATION", num_args = 0..=1, require_equals = true)]
    wait: Option<Option<Span>>,
    /// If Levee evicts the job, wait for room and run it again, up to this many times
    #[arg(long, value_name = "N", default_value_t = 0)]
    retry: u32,
    /// Set by --retry for each run of the job, counting from 0
    #[arg(long, hide = true)]
    attempt: Option<u32>,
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

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { location, needs, wait, retry, attempt, offline, name, command } = arguments;
    let dir = location.resolve();
    let name_of = |pid: u32| name.clone().unwrap_or(format!("{PREFIX}{pid}"));
    if attempt.is_some() {
        // Whoever stops the supervising parent means to stop the job.
        set_pdeathsig(Signal::SIGTERM)?;
    }
    let status = socket::ask(&dir, &Command::Status)?;
    let roots = &status.offline_roots;
    let root =
        roots.iter().find(|it| offline.as_ref().is_none_or(|chosen| chosen.matches(it.as_ref())));
    let root = root.with_context(|| {
        format!(
            "the agent has no such offline root (`--offline` or `children_of`); it has {roots:?}"
        )
    })?;
    let slice = root.rsplit('/').next().filter(|last| last.ends_with(".slice"));
    let slice = slice.filter(|_| Path::new("/run/systemd/system").exists());
    let cgroup_of = |name: &str| format!("{root}/{name}{}", slice.map_or("", |_| ".scope"));
    if attempt.is_none() && retry > 0 {
        return retry::supervise(&dir, retry, name_of, cgroup_of);
    }
    let job =
        name.clone().unwrap_or_else(|| format!("command {:x}", FxBuildHasher.hash_one(&command)));
    let name = name_of(process::id());

    let patience = match wait {
        Some(Some(limit)) => Some(limit.0),
        Some(None) => Some(Duration::MAX),
        None if attempt > Some(0) => Some(Duration::MAX),
        None => needs.memory.map(|_| Duration::ZERO),
    };
    if let Some(patience) = patience {
        if !await_admission(&dir, &needs.request(&cgroup_of(&name), job.into(), true), patience)? {
            return Ok(NOT_STARTED.into());
        }
    } else if !status.taints.is_empty() {
        eprintln!("levee: not started, as {}", describe_taints(&status.taints));
        return Ok(NOT_STARTED.into());
    }

    let (program, arguments) = command.split_first().context("no command")?;
    let error = match slice {
        Some(slice) => in_scope(root, slice, &name)?.args(&command).exec(),
        None => {
            enter(root, &name).with_context(|| format!("cannot enter the cgroup {root}/{name}"))?;
            process::Command::new(program).args(arguments).exec()
        }
    };
    eprintln!("levee: cannot run {program:?}: {error}");
    Ok(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }.into())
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
