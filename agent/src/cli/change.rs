//! `levee taint`, `allow`, `pause`, `resume` and `reset`: they go to the agent, or with none to its files.

use std::io::Write;

use anyhow::{Context, Result, ensure};
use clap::Args;
use levee_policies::taints::Taint;
use levee_policies::units::{Bytes, Millicores};

use super::{Location, block_on};
use crate::act::journal;
use crate::act::throttler::CANNOT_RESTORE;
use crate::model::audit::{Record, Undone};
use crate::model::command::Command;
use crate::model::scope::Allowance;
use crate::model::status::Status;
use crate::platform::PLATFORMS;
use crate::record::audit_log::AuditLog;
use crate::record::checkpoint::Checkpoint;
use crate::serve::socket;
use crate::sys::state_dir::{self, Lock, StateDir};

#[derive(Args)]
pub struct TaintArguments {
    #[command(flatten)]
    location: Location,
    /// One of oom, high-load, high-disk, low-resource and need-to-stop. The last also evicts all
    /// offline work once the drain period is over
    taint: Taint,
    /// Clear the taint instead of setting it. Levee sets it again if its cause lasts
    #[arg(long)]
    clear: bool,
}

#[derive(Args)]
pub struct ResetArguments {
    #[command(flatten)]
    location: Location,
    /// Also clear the taints, the capacity that is offered to the scheduler, the forecast's history, and jobs' remembered sizes
    #[arg(long)]
    all: bool,
    /// Do nothing if an enforcing agent is running. This is for service managers, whose own agent
    /// may have failed to start because another one runs
    #[arg(long, conflicts_with = "all")]
    if_stopped: bool,
}

#[derive(Args)]
pub struct AllowArguments {
    #[command(flatten)]
    location: Location,
    /// The CPU that the scope may use, such as 8 or 500m [default: all that the scope's own limit allows]
    #[arg(long, value_name = "CORES")]
    cpu: Option<Millicores>,
    /// The memory that the scope may use, such as 32GiB. Offline work is evicted at once to keep
    /// within it [default: all that the scope's own limit allows]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Bytes>,
}

pub fn allow(
    AllowArguments { location, cpu, memory }: AllowArguments,
    out: &mut impl Write,
) -> Result<()> {
    let (dir, allowance) =
        (location.resolve(), Allowance { cpu_millicores: cpu, memory_bytes: memory });
    ensure!(socket::may_command(&dir), "only root may change what the agent does");
    let scope = socket::ask(&dir, &Command::Status)?.scope;
    let scope =
        scope.context("the agent guards the whole host: only one with --scope has an allowance")?;
    socket::ask(&dir, &Command::Allow(allowance))?;
    Ok(writeln!(out, "{scope} is allowed {allowance}.")?)
}

pub fn taint(arguments: TaintArguments, out: &mut impl Write) -> Result<()> {
    let TaintArguments { location, taint, clear } = arguments;
    let note = deliver(&location.resolve(), Command::Taint { taint, clear })?;
    let state =
        if clear { "clear".into() } else { format!("set until `levee taint {taint} --clear`") };
    Ok(writeln!(out, "The {taint} taint is {state}.{note}")?)
}

pub fn pause(location: Location, paused: bool, out: &mut impl Write) -> Result<()> {
    let (command, text) = match paused {
        true => {
            (Command::Pause, "Paused: nothing is held, throttled or evicted until `levee resume`.")
        }
        false => (Command::Resume, "Resumed."),
    };
    let note = deliver(&location.resolve(), command)?;
    Ok(writeln!(out, "{text}{note}")?)
}

/// Returns a note for the operator, if there is more to say than that the command has worked.
fn deliver(dir: &StateDir, command: Command) -> Result<&'static str> {
    // A mistyped directory must not look like success.
    let is_known = !dir.is_chosen() || dir.runtime.try_exists().unwrap_or(true);
    ensure!(is_known, "no agent has kept its files in {}", dir.runtime.display());
    let Lock::Ours(_lock) = dir.try_lock()? else {
        let status = socket::ask(dir, &command)?;
        if command == Command::Pause {
            ensure_lifted(&status)?;
        }
        let stays = status.paused && command == Command::Resume;
        return Ok(if stays {
            " A pause that was set through the node's platform still holds."
        } else {
            ""
        });
    };
    let mut checkpoint = Checkpoint::load(&dir.checkpoint())?;
    let records = checkpoint.apply_command(command);
    checkpoint.store(&dir.checkpoint())?;
    audit(dir, &records);
    Ok(" No agent is running; the next one will start so.")
}

/// The agent answers in time even while a write to a cgroup hangs or fails.
fn ensure_lifted(status: &Status) -> Result<()> {
    let names: Vec<_> = status.throttles.iter().map(|it| it.cgroup.as_str()).collect();
    let failures = status.warnings.iter().filter(|it| it.starts_with(CANNOT_RESTORE));
    let left = Vec::from_iter(names.into_iter().chain(failures.map(String::as_str)));
    ensure!(
        left.is_empty(),
        "the agent is paused, but has yet to lift some limits, and keeps trying: {}",
        left.join("; ")
    );
    Ok(())
}

pub fn reset(arguments: ResetArguments, out: &mut impl Write) -> Result<()> {
    let ResetArguments { location, all, if_stopped } = arguments;
    let (dir, command) = (location.resolve(), Command::Reset { all });
    let taints = if all { " The taints are cleared." } else { "" };
    let lock = dir.try_lock()?;
    let is_running = matches!(lock, Lock::Theirs(_));
    let (request, answer) = match if_stopped {
        true => (Command::Status, "is left alone"),
        false => (command, "has released its holds and throttles"),
    };
    // A dry run leaves what an earlier agent had in force to this command.
    if is_running && !socket::ask(&dir, &request)?.dry_run {
        return Ok(writeln!(out, "The running agent {answer}.{taints}")?);
    }

    let undone = journal::undo(&dir)?;
    let mut records = Vec::from_iter(Record::of_undo(undone));
    if all {
        let set_aside = |_: &_| drop(state_dir::set_aside(&dir.checkpoint()));
        let mut checkpoint =
            Checkpoint::load(&dir.checkpoint()).inspect_err(set_aside).unwrap_or_default();
        records.extend(checkpoint.apply_command(command));
        // Only a pause is worth keeping.
        match checkpoint.paused {
            true => checkpoint.store(&dir.checkpoint())?,
            false => state_dir::remove(&dir.checkpoint())?,
        }
    }
    audit(&dir, &records);
    let Undone { processes, throttles } = undone;
    writeln!(out, "Resumed {processes} process(es) and lifted {throttles} throttle(s).{taints}")?;
    if all { withdraw_from_platforms(&dir, out) } else { Ok(()) }
}

/// Undoes what a dead agent has left in force, if there is any such thing, and says so.
pub fn undo_if_stopped(dir: &StateDir) {
    if journal::has_leftovers(dir)
        && let Ok(Lock::Ours(_lock)) = dir.try_lock()
    {
        match journal::undo(dir).map(Record::of_undo) {
            Ok(None) => {}
            Ok(Some(record)) => {
                eprintln!("levee: {}", record.summary);
                audit(dir, &[record]);
            }
            Err(error) => {
                eprintln!("levee: work may have been left stopped or throttled: {error:#}")
            }
        }
    }
}

/// Undoes what agents have changed through the platforms, such as a YARN node's size.
pub fn withdraw_from_platforms(dir: &StateDir, out: &mut impl Write) -> Result<()> {
    for platform in &PLATFORMS {
        if let Some(undone) = block_on((platform.withdraw)(dir))? {
            writeln!(out, "{undone}")?;
        }
    }
    Ok(())
}

fn audit(dir: &StateDir, records: &[Record]) {
    let log = AuditLog::new(dir.audit_log());
    if let Err(error) = records.iter().try_for_each(|record| log.append(record)) {
        eprintln!("levee: it is done but not recorded: {error:#}");
    }
}
