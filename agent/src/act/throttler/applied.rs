//! The throttles in force, and their journal.
//!
//! Each change is written to the journal before it is made, with the value that it replaces. Other
//! programs write these cgroup files too, systemd above all, so each file is read again every time.
//! If the original value is back, the throttle was wiped out. Any other value is taken to be
//! deliberate, and becomes the new original.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use levee_policies::engine::LimitResult;
use levee_policies::snapshot::Limit;
use levee_policies::units::CgroupId;
use nix::libc;
use serde::{Deserialize, Serialize};

use super::knob::{self, Knob};
use super::squeeze;
use crate::act::address::{Address, boot_id};
use crate::cgroup::{Cgroup, is_gone};
use crate::model::status::InForce;
use crate::sys::state_dir;

const FORMAT: u32 = 1;
/// The first words of the warning about a limit that could not be lifted.
pub const CANNOT_RESTORE: &str = "cannot restore";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Entry {
    cgroup: Address,
    knob: Knob,
    original: String,
    /// The value that Levee wants, and the one that it had set before. A crash may leave either in
    /// the file.
    ours: Vec<String>,
}

impl Entry {
    /// Restores the original value if the file still has one of Levee's, and returns whether it did.
    fn undo(&self, cgroup: &Cgroup) -> io::Result<bool> {
        let undone = self.knob.read(cgroup).and_then(|value| match self.ours.contains(&value) {
            true => self.knob.write(cgroup, &self.original).map(|()| true),
            false => Ok(false),
        });
        undone.or_else(|error| if is_gone(&error) { Ok(false) } else { Err(error) })
    }
}

#[derive(Serialize, Deserialize)]
struct ThrottleJournal {
    boot_id: String,
    throttles: Vec<Entry>,
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    pub in_force: Vec<InForce>,
    pub warnings: Vec<String>,
    /// The result of each limit that was requested.
    pub results: Vec<LimitResult>,
    /// Whether a page cache limit is being lowered in steps, and the next step is due.
    pub is_unfinished: bool,
}

impl Report {
    fn note(&mut self, cgroup: &Cgroup, knob: &Knob, limit: Limit, outcome: io::Result<()>) {
        let failure = outcome.err().map(|error| match error.raw_os_error() {
            Some(libc::ENOENT) => "it has no such file, since its controller is not enabled".into(),
            _ => error.to_string(),
        });
        // Cgroups vanish all the time, so warn only if this one still exists.
        if let Some(why) = failure.as_ref().filter(|_| cgroup.read("cgroup.events").is_ok()) {
            self.warnings.push(format!("cannot set {} of {}: {why}", knob.file(), cgroup.name()));
        }
        self.results.push(LimitResult { cgroup: cgroup.id(), limit, failure });
    }
}

pub struct AppliedLimits {
    file: PathBuf,
    boot_id: String,
    entries: BTreeMap<(CgroupId, Knob), (Arc<Cgroup>, Entry)>,
    journalled: Vec<Entry>,
}

impl AppliedLimits {
    /// Opens the journal, and takes over any limits left in it because an earlier undo failed.
    pub fn new(file: PathBuf) -> Result<Self> {
        let (boot_id, mut entries) = (boot_id()?, BTreeMap::new());
        let left = state_dir::load::<ThrottleJournal>(&file, FORMAT).ok().flatten();
        let journalled =
            left.filter(|it| it.boot_id == boot_id).map(|it| it.throttles).unwrap_or_default();
        for entry in &journalled {
            if let Ok(Some(cgroup)) = entry.cgroup.find(&Cgroup::root()?) {
                entries
                    .insert((cgroup.id(), entry.knob.clone()), (Arc::new(cgroup), entry.clone()));
            }
        }
        Ok(Self { file, boot_id, entries, journalled })
    }

    /// Makes `limits` the only limits in force. A limit that cannot be set does not affect the others.
    pub fn reconcile(&mut self, limits: &[(Arc<Cgroup>, Limit)]) -> Report {
        let mut report = Report::default();
        let mut unwanted = std::mem::take(&mut self.entries);
        let mut wanted = Vec::new();
        for (cgroup, limit) in limits {
            let Some(knob) = Knob::of(limit) else { continue };
            let current = knob.read(cgroup);
            let mut nearest = knob::nearest(cgroup, limit, current.as_deref().ok()).clone();
            let key = (cgroup.id(), knob);
            if let Limit::Cache { memory_bytes } = &mut nearest {
                let can_go_on;
                (*memory_bytes, can_go_on) = squeeze::next_step(cgroup, *memory_bytes);
                report.is_unfinished |= can_go_on;
            }
            let earlier = unwanted.get(&key).map(|(_, entry)| entry);
            match current.and_then(|it| plan(cgroup, key.1.clone(), it, &nearest, earlier)) {
                Ok(Some((entry, change))) => {
                    unwanted.remove(&key);
                    self.entries.insert(key.clone(), (cgroup.clone(), entry));
                    wanted.push((cgroup, nearest, key.1, change));
                }
                planned => report.note(cgroup, &key.1, nearest, planned.map(drop)),
            }
        }
        for (key, (cgroup, entry)) in unwanted {
            if let Err(error) = entry.undo(&cgroup) {
                report.warnings.push(format!(
                    "{CANNOT_RESTORE} {} of {}: {error}",
                    entry.knob.file(),
                    cgroup.name()
                ));
                self.entries.insert(key, (cgroup, entry));
            }
        }

        let journalled = self.journal();
        for (cgroup, limit, knob, change) in wanted {
            let made = match change {
                Some(_) if journalled.is_err() => {
                    let failure = Some("the journal cannot be written".into());
                    report.results.push(LimitResult { cgroup: cgroup.id(), limit, failure });
                    continue;
                }
                Some(value) => knob.write(cgroup, &value),
                None => Ok(()),
            };
            if made.is_ok() {
                report.in_force.push(InForce { cgroup: cgroup.name(), limit: limit.clone() });
            }
            report.note(cgroup, &knob, limit, made);
        }
        report.is_unfinished &=
            report.results.iter().all(|it| it.limit.kind() != "cache" || it.failure.is_none());
        report
            .warnings
            .extend(journalled.err().map(|it| format!("nothing new is throttled: {it:#}")));
        report
    }

    fn journal(&mut self) -> Result<()> {
        let throttles: Vec<_> = self.entries.values().map(|(_, entry)| entry.clone()).collect();
        if throttles == self.journalled {
            return Ok(());
        }
        let journal = ThrottleJournal { boot_id: self.boot_id.clone(), throttles };
        match journal.throttles[..] {
            [] => state_dir::remove(&self.file)?,
            _ => state_dir::store_until_reboot(&self.file, FORMAT, &journal)?,
        }
        self.journalled = journal.throttles;
        Ok(())
    }
}

/// Returns the journal entry for `limit`, and the value to write unless the file's `current`
/// value is that already. Returns `None` if the original value is at least as tight.
fn plan(
    cgroup: &Cgroup,
    knob: Knob,
    current: String,
    limit: &Limit,
    earlier: Option<&Entry>,
) -> io::Result<Option<(Entry, Option<String>)>> {
    cgroup.ensure_twin_matches(knob.file())?;
    let earlier = earlier.filter(|entry| entry.ours.contains(&current));
    let original = earlier.map_or(&current, |entry| &entry.original).clone();
    let value = match limit {
        Limit::CpuPool { cpus } => knob::pool_value(cgroup, cpus, &original)?,
        _ => knob::value(limit, &original),
    };
    Ok(value.map(|value| {
        let change = (value != current).then(|| value.clone());
        let previous = (earlier.is_some() && change.is_some()).then_some(current);
        let ours = [value].into_iter().chain(previous).collect();
        (Entry { cgroup: Address::of(cgroup), knob, original, ours }, change)
    }))
}

/// Lifts the throttles that a dead agent's journal lists, and returns their number. Any that cannot
/// be lifted stay in the journal, for the next agent to take over.
pub fn undo(file: &Path, root: &Cgroup) -> Result<usize> {
    let Some(mut journal) = state_dir::load_or_set_aside::<ThrottleJournal>(file, FORMAT)? else {
        return Ok(0);
    };
    let (is_of_this_boot, mut undone, mut failure) = (journal.boot_id == boot_id()?, 0, None);
    journal.throttles.retain(|entry| {
        let found = if is_of_this_boot { entry.cgroup.find(root) } else { Ok(None) };
        let outcome = found.and_then(|it| it.map_or(Ok(false), |it| entry.undo(&it)));
        let outcome =
            outcome.with_context(|| format!("restoring {} of {}", entry.knob.file(), entry.cgroup));
        outcome
            .map(|was_set| undone += usize::from(was_set))
            .map_err(|it| failure = Some(it))
            .is_err()
    });
    match failure {
        None => state_dir::remove(file).map(|()| undone),
        Some(failure) => state_dir::store_until_reboot(file, FORMAT, &journal).and(Err(failure)),
    }
}

/// Runs [`undo`] on a journal that was set aside as unreadable, if it can be read now.
pub fn undo_set_aside(file: &Path, root: &Cgroup) -> Result<usize> {
    match state_dir::load::<ThrottleJournal>(file, FORMAT) {
        Ok(Some(_)) => undo(file, root),
        _ => Ok(0),
    }
}
