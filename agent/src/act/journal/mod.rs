//! The undo journal: the cgroups in which the agent may stop or freeze processes, or change their
//! `oom_score_adj`.
//!
//! These changes outlive the agent, but its in-memory lists of them do not. So each cgroup is
//! written to the journal before it is armed (that is, before any such change is allowed in it).
//! After a crash, the changes are undone in every listed cgroup.

mod sweep;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use levee_policies::units::CgroupId;
use serde::{Deserialize, Serialize};

use super::address::{Address, boot_id};
use crate::act::throttler;
use crate::cgroup::Cgroup;
use crate::model::audit::Undone;
use crate::sys::state_dir::{self, StateDir};
use crate::sys::worker::Worker;

/// How long the control loop waits for a write, which may be to a disk that hangs.
const PATIENCE: Duration = Duration::from_millis(500);
/// How long a cgroup stays listed after it is disarmed, so that the reflex has surely released it.
/// The agent exits before the reflex has been silent for this long.
const RETENTION: Duration = Duration::from_secs(20);
const FORMAT: u32 = 1;

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Contents {
    /// The boot in which the journal was written. Cgroup ids mean nothing after a reboot.
    boot_id: String,
    armed: BTreeSet<Address>,
}

pub struct Journal {
    boot_id: String,
    writer: Worker<Contents>,
    /// The outcome of each write, which on success is the set of cgroups that the file now lists.
    results: Receiver<Result<BTreeSet<CgroupId>>>,
    is_writing: bool,
    /// The cgroups that the file should list. Each has the time at which it was disarmed, if it has been.
    wanted: BTreeMap<CgroupId, (Address, Option<Instant>)>,
    written: BTreeSet<CgroupId>,
}

impl Journal {
    pub fn new(file: PathBuf) -> Result<Self> {
        let (outcomes, results) = mpsc::channel();
        let writer = Worker::start("journal", 1, move |backlog: Receiver<Contents>, _| {
            for contents in backlog {
                let listed = contents.armed.iter().map(|armed| armed.id).collect();
                let _ = outcomes
                    .send(state_dir::store_until_reboot(&file, FORMAT, &contents).map(|()| listed));
            }
        })?;
        let (wanted, written) = Default::default();
        Ok(Self { boot_id: boot_id()?, writer, results, is_writing: false, wanted, written })
    }

    /// Makes the journal cover these cgroups, writing only if its list has changed.
    pub fn record(&mut self, cgroups: &[&Cgroup]) -> Result<()> {
        let now = Instant::now();
        let armed: BTreeSet<_> = cgroups.iter().map(|cgroup| cgroup.id()).collect();
        self.wanted.retain(|id, (_, disarmed_at)| {
            armed.contains(id) || now - *disarmed_at.get_or_insert(now) < RETENTION
        });
        self.wanted.extend(cgroups.iter().map(|it| (it.id(), (Address::of(it), None))));

        let _ = self.await_write(Duration::ZERO);
        let mut outcome = Ok(());
        if !self.is_writing && self.written.iter().ne(self.wanted.keys()) {
            let armed = self.wanted.values().map(|(address, _)| address.clone()).collect();
            self.is_writing = self.writer.offer(Contents { boot_id: self.boot_id.clone(), armed });
            outcome = self.await_write(PATIENCE);
        }
        if cgroups.iter().any(|cgroup| !self.covers(cgroup.id())) {
            outcome?;
            ensure!(!self.is_writing, "the journal's disk does not answer");
        }
        Ok(())
    }

    fn await_write(&mut self, patience: Duration) -> Result<()> {
        if self.is_writing
            && let Ok(result) = self.results.recv_timeout(patience)
        {
            self.is_writing = false;
            self.written = result?;
        }
        Ok(())
    }

    pub fn covers(&self, id: CgroupId) -> bool {
        self.written.contains(&id) && self.wanted.contains_key(&id)
    }

    /// Waits for a write that is under way, which could otherwise recreate the file after its removal.
    pub fn finish(self, patience: Duration) {
        self.writer.finish(patience);
    }
}

/// Undoes everything that the journals list. A failure in one journal does not stop the others.
pub fn undo(dir: &StateDir) -> Result<Undone> {
    undo_with(dir, &[dir.inherited_journal(), dir.journal()])
}

/// Sets a dead agent's journal aside for [`undo_inherited`], so that the new agent can be armed
/// before held work resumes. A runaway job that was held then never runs unguarded.
pub fn inherit(dir: &StateDir) -> Result<()> {
    if !dir.journal().exists() {
        return Ok(());
    }
    // Both journals exist if an agent died after it was armed but before it had resumed held work.
    resume(&dir.inherited_journal(), &Cgroup::root()?)?;
    fs::rename(dir.journal(), dir.inherited_journal()).context("setting the journal aside")
}

/// Undoes what an earlier agent left, like [`undo`], but leaves this agent's own holds alone. Call
/// it once the agent is armed, and before it sets any throttle.
pub fn undo_inherited(dir: &StateDir) -> Result<Undone> {
    undo_with(dir, &[dir.inherited_journal()])
}

/// Whether [`undo`] may have anything to do.
pub fn has_leftovers(dir: &StateDir) -> bool {
    let journals = [dir.journal(), dir.inherited_journal(), dir.throttle_journal()];
    journals.iter().any(|file| file.exists() || state_dir::aside(file).exists())
}

fn undo_with(dir: &StateDir, holds: &[PathBuf]) -> Result<Undone> {
    if !has_leftovers(dir) {
        return Ok(Undone::default());
    }
    let root = &Cgroup::root()?;
    // A journal that an older Levee has set aside may be readable now.
    let (file, aside) = (dir.throttle_journal(), state_dir::aside(&dir.throttle_journal()));
    let lifted = [throttler::undo(&file, root), throttler::undo_set_aside(&aside, root)];
    let resumed: Vec<_> = holds.iter().map(|file| resume(file, root)).collect();
    Ok(Undone {
        processes: resumed.into_iter().sum::<Result<_>>()?,
        throttles: lifted.into_iter().sum::<Result<_>>()?,
    })
}

/// Resumes the processes in the cgroups that `file` lists, and returns their number. Every cgroup
/// is tried, and the journal is removed only if none has failed.
fn resume(file: &Path, root: &Cgroup) -> Result<usize> {
    let Some(contents) = state_dir::load_or_set_aside::<Contents>(file, FORMAT)? else {
        return Ok(0);
    };
    let is_of_this_boot = contents.boot_id == boot_id()?;
    let sweep = |armed: &Address| {
        let swept = armed.find(root).and_then(|it| it.map_or(Ok(0), |it| sweep::sweep(&it)));
        swept.with_context(|| format!("resuming the processes of {armed}"))
    };
    let outcomes: Vec<_> = contents.armed.iter().filter(|_| is_of_this_boot).map(sweep).collect();
    let resumed = outcomes.into_iter().sum::<Result<_>>()?;
    state_dir::remove(file).map(|()| resumed)
}
