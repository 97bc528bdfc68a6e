//! The undo journal: where the probe has been allowed to stop processes.
//!
//! A stop outlives the agent that sent it, and the list of held processes dies with the agent. So
//! each cgroup is written down before it is armed, and after a crash whatever is stopped in those
//! cgroups is resumed.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fmt::{self, Display};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use levee_policies::units::{CgroupId, Name};
use nix::sys::signal::Signal;
use procfs::process::Process;
use serde::{Deserialize, Serialize};

use crate::cgroup::{Cgroup, is_gone};
use crate::state_dir::{self, StateDir};
use crate::throttler;

const FORMAT: u32 = 1;

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Contents {
    /// Cgroup ids mean nothing after a reboot.
    boot_id: String,
    armed: BTreeSet<Address>,
}

/// How a later process finds a cgroup again.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Address {
    id: CgroupId,
    /// As bytes, since a cgroup's name need not be text.
    path: Vec<u8>,
}

impl Address {
    pub fn of(cgroup: &Cgroup) -> Self {
        Self { id: cgroup.id(), path: cgroup.full_path().as_os_str().as_bytes().into() }
    }

    /// `None` if it has gone, even if its name has passed to another cgroup, which may be online.
    pub fn find(&self, root: &Cgroup) -> io::Result<Option<Cgroup>> {
        match root.open(OsStr::from_bytes(&self.path)) {
            Err(error) if is_gone(&error) => Ok(None),
            cgroup => Ok(Some(cgroup?).filter(|cgroup| cgroup.id() == self.id)),
        }
    }
}

impl Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Name::new(&String::from_utf8_lossy(&self.path)).fmt(f)
    }
}

pub struct Journal {
    file: PathBuf,
    boot_id: String,
    written: BTreeSet<CgroupId>,
}

impl Journal {
    pub fn new(file: PathBuf) -> Result<Self> {
        Ok(Self { file, boot_id: boot_id()?, written: BTreeSet::new() })
    }

    /// Makes the journal cover these cgroups, writing only if one of them is new to it.
    pub fn record(&mut self, cgroups: &[&Cgroup]) -> Result<()> {
        if cgroups.iter().all(|cgroup| self.covers(cgroup.id())) {
            return Ok(());
        }
        let entry = |cgroup: &&Cgroup| Address::of(cgroup);
        let contents =
            Contents { boot_id: self.boot_id.clone(), armed: cgroups.iter().map(entry).collect() };
        state_dir::store(&self.file, FORMAT, &contents)?;
        self.written = contents.armed.iter().map(|armed| armed.id).collect();
        Ok(())
    }

    pub fn covers(&self, id: CgroupId) -> bool {
        self.written.contains(&id)
    }
}

/// What a dead agent had left in force.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Undone {
    pub processes: usize,
    pub throttles: usize,
}

/// Undoes what the journals list. A failure of one does not stop the others.
pub fn undo(dir: &StateDir) -> Result<Undone> {
    undo_with(dir, &[dir.inherited_journal(), dir.journal()])
}

/// Sets a dead agent's holds aside for [`undo_inherited`], so that a new one can be armed first.
/// A runaway that was held then has no time at large.
pub fn inherit(dir: &StateDir) -> Result<()> {
    if !dir.journal().exists() {
        return Ok(());
    }
    // Both are there if an agent died between arming and resuming.
    resume(&dir.inherited_journal(), &Cgroup::root()?)?;
    fs::rename(dir.journal(), dir.inherited_journal()).context("setting the journal aside")
}

/// As [`undo`], for an agent that is armed but has yet to throttle.
pub fn undo_inherited(dir: &StateDir) -> Result<Undone> {
    undo_with(dir, &[dir.inherited_journal()])
}

fn undo_with(dir: &StateDir, holds: &[PathBuf]) -> Result<Undone> {
    if !holds.iter().any(|file| file.exists()) && !dir.throttle_journal().exists() {
        return Ok(Undone::default());
    }
    let root = &Cgroup::root()?;
    let throttles = throttler::undo(&dir.throttle_journal(), root);
    let resumed: Vec<_> = holds.iter().map(|file| resume(file, root)).collect();
    Ok(Undone { processes: resumed.into_iter().sum::<Result<_>>()?, throttles: throttles? })
}

/// Removes the journal, and returns how many processes resumed.
fn resume(file: &Path, root: &Cgroup) -> Result<usize> {
    let Some(contents) = state_dir::load::<Contents>(file, FORMAT)? else { return Ok(0) };
    let mut resumed = 0;
    if contents.boot_id == boot_id()? {
        for armed in &contents.armed {
            let resume = |cgroup: Cgroup| cgroup.signal(Signal::SIGCONT, is_stopped);
            resumed += (armed.find(root).and_then(|cgroup| cgroup.map_or(Ok(0), resume)))
                .with_context(|| format!("resuming the processes of {armed}"))?;
        }
    }
    state_dir::remove(file)?;
    Ok(resumed)
}

/// Also true of a process that has yet to finish the call in which the stop found it.
fn is_stopped(pid: i32) -> bool {
    const STOP_PENDING: u64 = 1 << (Signal::SIGSTOP as u64 - 1);
    let Ok(mut threads) = Process::new(pid).and_then(|process| process.tasks()) else {
        return false;
    };
    threads.any(|thread| {
        let status = thread.and_then(|thread| thread.status());
        status.is_ok_and(|it| it.state.starts_with('T') || it.shdpnd & STOP_PENDING != 0)
    })
}

pub fn boot_id() -> Result<String> {
    Ok(procfs::sys::kernel::random::boot_id().context("reading the boot id")?.trim().to_owned())
}
