//! The undo journal: where the probe has been allowed to stop processes.
//!
//! A stop outlives the agent that sent it, and the list of held processes dies with the agent. So
//! each cgroup is written down before it is armed, and after a crash whatever is stopped in those
//! cgroups is resumed.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use levee_policies::units::CgroupId;
use nix::sys::signal::Signal;
use procfs::process::Process;
use serde::{Deserialize, Serialize};

use crate::cgroup::{Cgroup, is_gone};
use crate::state_dir;

const FORMAT: u32 = 1;

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Contents {
    /// Cgroup ids mean nothing after a reboot.
    boot_id: String,
    armed: BTreeSet<Armed>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Armed {
    id: CgroupId,
    /// As bytes, since a cgroup's name need not be text.
    path: Vec<u8>,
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
        let entry =
            |it: &&Cgroup| Armed { id: it.id(), path: it.path().as_os_str().as_bytes().into() };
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

/// Undoes what a dead agent's journal lists, removes it, and returns how many processes resumed.
pub fn undo(file: &Path, root: &Cgroup) -> Result<usize> {
    let Some(contents) = state_dir::load::<Contents>(file, FORMAT)? else { return Ok(0) };
    let mut resumed = 0;
    if contents.boot_id == boot_id()? {
        for armed in &contents.armed {
            let path = Path::new(OsStr::from_bytes(&armed.path));
            resumed += match root.open(path) {
                Ok(cgroup) if cgroup.id() == armed.id => cgroup.signal(Signal::SIGCONT, is_stopped),
                // The name has passed to another cgroup, which may be online.
                Ok(_) => Ok(0),
                Err(error) if is_gone(&error) => Ok(0),
                Err(error) => Err(error),
            }
            .with_context(|| format!("resuming the processes of {path:?}"))?;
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

fn boot_id() -> Result<String> {
    Ok(procfs::sys::kernel::random::boot_id().context("reading the boot id")?.trim().to_owned())
}
