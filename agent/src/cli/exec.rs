//! `levee exec`
//!
//! It ends by becoming the command, so signals, input, output and the exit status are the
//! command's own. With `--retry` it is a child of `levee exec` that does so.

use std::ffi::OsString;
use std::hash::BuildHasher;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use levee_policies::units::Span;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::geteuid;
use rustc_hash::FxBuildHasher;

use super::wait::{NOT_STARTED, Needs, await_admission, describe_taints};
use super::{Location, notice, retry};
use crate::act::entrance::{Entrance, JOB_PREFIX};
use crate::model::admission::{Question, plain_name};
use crate::model::command::Command;
use crate::model::config::host::PathPattern;
use crate::model::owner;
use crate::serve::socket;

/// The shell's exit codes for a command that cannot be run or found.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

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
    /// The workload's name [default: levee-exec-PID]. An ordinary user's begins with levee-user-UID-
    #[arg(long, value_parser = plain_name)]
    name: Option<String>,
    /// The program to run, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { location, needs, wait, retry, attempt, offline, name, command } = arguments;
    let dir = location.resolve();
    let is_user = socket::is_ordinary_user(&dir);
    let name_of = |pid: u32| match is_user {
        true => owner::job_prefix(geteuid().as_raw()) + name.as_deref().unwrap_or(&pid.to_string()),
        false => name.clone().unwrap_or(format!("{JOB_PREFIX}{pid}")),
    };
    if attempt.is_some() {
        // Whoever stops the supervising parent means to stop the job.
        set_pdeathsig(Signal::SIGTERM)?;
    }
    let status = socket::ask(&dir, &Command::Status)?;
    let roots = &status.offline_roots;
    let root =
        roots.iter().find(|it| offline.as_ref().is_none_or(|chosen| chosen.matches(it.as_ref())));
    let root = root.with_context(|| {
        let for_you = if is_user { " for ordinary users" } else { "" };
        format!(
            "the agent has no such offline root (`--offline` or `children_of`); it has {roots:?}{for_you}"
        )
    })?;
    let root = Entrance(root.clone());
    let cgroup_of = |name: &str| root.cgroup_of(name);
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
    // With --retry, the supervising parent tells the user of an eviction.
    if attempt.is_none() {
        notice::print_if_evicted(&dir, &name);
    }
    let error = if is_user {
        socket::ask_question(&dir, &Question::Enter { name })?;
        process::Command::new(program).args(arguments).exec()
    } else if root.slice().is_some() {
        root.in_scope(&name, None)?.args(&command).exec()
    } else {
        enter(&root, &name)
            .with_context(|| format!("cannot enter the cgroup {}", cgroup_of(&name)))?;
        process::Command::new(program).args(arguments).exec()
    };
    eprintln!("levee: cannot run {program:?}: {error}");
    Ok(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }.into())
}

fn enter(root: &Entrance, name: &str) -> Result<()> {
    let has_ended = |job: &str| {
        let pid = job.strip_prefix(JOB_PREFIX).and_then(|pid| pid.parse::<u32>().ok());
        pid.is_some_and(|pid| !Path::new(&format!("/proc/{pid}")).exists())
    };
    Ok(root.make_cgroup(name, has_ended)?.write("cgroup.procs", &process::id().to_string())?)
}
