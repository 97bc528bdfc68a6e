//! `levee wait`, and the waiting that `levee exec` shares with it.

use std::process::{self, ExitCode};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::Args;
use levee_policies::admission::{Answer, Request};
use levee_policies::units::{Bytes, Name, Span};
use procfs::process::Process;

use super::Location;
use crate::cgroup::Cgroup;
use crate::model::admission::{Question, Reply};
use crate::model::status::ActiveTaint;
use crate::serve::socket;
use crate::sys::{self, state_dir::StateDir};

/// `EX_TEMPFAIL`: the job was not started, and may be tried again later.
pub const NOT_STARTED: u8 = 75;
/// The first few jobs in the queue ask this often, and the others five times less often.
const ASK_EVERY: Duration = Duration::from_millis(200);
const FIRST_FEW: usize = 4;
/// Even a job that does not wait for room gives an agent that has just started this long.
const READY_WITHIN: Duration = Duration::from_secs(10);

/// What a job says of itself.
#[derive(Args, Clone, Copy)]
pub struct Needs {
    /// Start only when there is room for this much memory, such as 400MiB [default: when waiting,
    /// what the job has needed before]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Bytes>,
    /// Waiting jobs with a higher priority start first. Only root may go above 0
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    pub priority: i32,
}

impl Needs {
    pub fn request(self, cgroup: &str, job: Name, becomes_the_job: bool) -> Request {
        let (Self { memory, priority }, cgroup) = (self, cgroup.into());
        Request {
            pid: process::id(),
            becomes_the_job,
            cgroup,
            job,
            memory,
            priority,
            since: sys::now(),
            user: None,
        }
    }
}

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    location: Location,
    #[command(flatten)]
    needs: Needs,
    /// Give up after this time, such as 10m, and exit with 75 [default: never]
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
}

pub fn run(Arguments { location, needs, timeout }: Arguments) -> Result<ExitCode> {
    let cgroup = Cgroup::root()?
        .home_of(&Process::myself()?)
        .context("cannot find this process's cgroup")?;
    let cgroup = cgroup.to_string_lossy();
    let request = needs.request(&cgroup, Name::new(&cgroup), false);
    let patience = timeout.map_or(Duration::MAX, |timeout| timeout.0);
    let is_admitted = await_admission(&location.resolve(), &request, patience)?;
    Ok(if is_admitted { ExitCode::SUCCESS } else { NOT_STARTED.into() })
}

/// Returns whether the job was admitted within `patience`. It tells the user why it waits or gives up.
pub fn await_admission(dir: &StateDir, request: &Request, patience: Duration) -> Result<bool> {
    let (began, mut has_been_answered, mut has_explained) = (Instant::now(), false, false);
    loop {
        let will_wait = began.elapsed() < patience;
        let question = Question::Admit { request: request.clone(), will_wait };
        let (reason, ahead) = match socket::ask_question(dir, &question) {
            Ok(Reply::Admission { answer, taints }) => match answer {
                Answer::Start => return Ok(true),
                Answer::NotReady if began.elapsed() < READY_WITHIN => {
                    has_been_answered = true;
                    sleep(ASK_EVERY);
                    continue;
                }
                Answer::NotReady => {
                    ("the agent cannot tell how much room there is".into(), FIRST_FEW)
                }
                Answer::Wait { need, room, ahead } => (why_not(&taints, need, room, ahead), ahead),
                Answer::NeverFits { most } => bail!(
                    "a job of {} can never start here: it could have {most} at most, by the node's memory less its reserve and any limit on its slice",
                    request.memory.unwrap_or_default()
                ),
            },
            Ok(_) => bail!("the agent answered another question"),
            Err(error) if !has_been_answered || error.is::<socket::Refusal>() => return Err(error),
            // The agent may be restarting.
            Err(error) => (format!("{error:#}"), FIRST_FEW),
        };
        if !will_wait {
            eprintln!("levee: not started, as {reason}");
            return Ok(false);
        }
        has_been_answered = true;
        if !std::mem::replace(&mut has_explained, true) {
            // One write, since many waiting jobs may share a terminal.
            let line = format!("levee: waiting, as {reason}\n");
            eprint!("{line}");
        }
        sleep(if ahead < FIRST_FEW { ASK_EVERY } else { 5 * ASK_EVERY });
    }
}

pub fn describe_taints(taints: &[ActiveTaint]) -> String {
    let taints =
        Vec::from_iter(taints.iter().map(|active| format!("{} ({})", active.taint, active.cause)));
    format!("the node is tainted: {}", taints.join("; "))
}

fn why_not(taints: &[ActiveTaint], need: Bytes, room: Bytes, ahead: usize) -> String {
    if !taints.is_empty() {
        describe_taints(taints)
    } else if need > room {
        format!("the job needs {need} and there is room for {room}")
    } else if ahead > 0 {
        format!("{ahead} job(s) are waiting ahead of it")
    } else {
        "the node is short of memory, or its CPUs are busy".into()
    }
}
