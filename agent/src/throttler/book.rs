//! The throttles in force, and their journal.
//!
//! A change is written down before it is made, with the value that it replaces. Others write these
//! files too, systemd above all, so each is read again every time. The original coming back means
//! that the throttle was wiped out. Any other value is somebody's decision, and the new original.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use levee_policies::throttle::Limit;
use levee_policies::units::{CgroupId, Name};
use serde::{Deserialize, Serialize};

use super::knob::{self, Knob};
use crate::cgroup::{Cgroup, is_gone};
use crate::journal::{Address, boot_id};
use crate::state_dir;

const FORMAT: u32 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Entry {
    cgroup: Address,
    knob: Knob,
    original: String,
    /// The value that is wanted, and the one before it: a crash may leave either.
    ours: Vec<String>,
}

impl Entry {
    /// Returns whether there was anything to undo.
    fn undo(&self, cgroup: &Cgroup) -> io::Result<bool> {
        let undone = self.knob.read(cgroup).and_then(|value| match self.ours.contains(&value) {
            true => self.knob.write(cgroup, &self.original).map(|()| true),
            false => Ok(false),
        });
        undone.or_else(|error| if is_gone(&error) { Ok(false) } else { Err(error) })
    }
}

#[derive(Serialize, Deserialize)]
struct Journal {
    boot_id: String,
    throttles: Vec<Entry>,
}

/// A limit that is on a cgroup, by Levee's doing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InForce {
    pub cgroup: Name,
    #[serde(flatten)]
    pub limit: Limit,
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    pub in_force: Vec<InForce>,
    pub warnings: Vec<String>,
}

pub struct Book {
    file: PathBuf,
    boot_id: String,
    entries: BTreeMap<(CgroupId, Knob), (Arc<Cgroup>, Entry)>,
    journalled: Vec<Entry>,
}

impl Book {
    pub fn new(file: PathBuf) -> Result<Self> {
        Ok(Self { file, boot_id: boot_id()?, entries: BTreeMap::new(), journalled: Vec::new() })
    }

    /// Makes these the only limits in force. One that fails affects no other.
    pub fn reconcile(&mut self, limits: &[(Arc<Cgroup>, Limit)]) -> Report {
        let mut report = Report::default();
        let mut complain = |cgroup: &Cgroup, knob: &Knob, error: io::Error| {
            let (name, file) = (cgroup.name(), knob.file());
            let exists = cgroup.read("cgroup.events").is_ok();
            let why =
                if is_gone(&error) { "it has no such file".into() } else { error.to_string() };
            report.warnings.extend(exists.then(|| format!("cannot set {file} of {name}: {why}")));
        };

        let mut unwanted = std::mem::take(&mut self.entries);
        let mut wanted = Vec::new();
        for (cgroup, limit) in limits {
            let (key, limit) = ((cgroup.id(), Knob::of(limit)), knob::nearest(cgroup, limit));
            match plan(cgroup, limit, unwanted.get(&key).map(|(_, entry)| entry)) {
                Ok(Some((entry, change))) => {
                    unwanted.remove(&key);
                    self.entries.insert(key.clone(), (cgroup.clone(), entry));
                    wanted.push((cgroup, limit, key.1, change));
                }
                Ok(None) => {}
                Err(error) => complain(cgroup, &key.1, error),
            }
        }
        for (key, (cgroup, entry)) in unwanted {
            if let Err(error) = entry.undo(&cgroup) {
                complain(&cgroup, &entry.knob, error);
                self.entries.insert(key, (cgroup, entry));
            }
        }

        let journalled = self.journal();
        for (cgroup, limit, knob, change) in wanted {
            let made = match change {
                Some(_) if journalled.is_err() => continue,
                Some(value) => knob.write(cgroup, &value),
                None => Ok(()),
            };
            match made {
                Ok(()) => {
                    report.in_force.push(InForce { cgroup: cgroup.name(), limit: limit.clone() })
                }
                Err(error) => complain(cgroup, &knob, error),
            }
        }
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
        let journal = Journal { boot_id: self.boot_id.clone(), throttles };
        match journal.throttles[..] {
            [] => state_dir::remove(&self.file)?,
            _ => state_dir::store(&self.file, FORMAT, &journal)?,
        }
        self.journalled = journal.throttles;
        Ok(())
    }
}

/// The entry for `limit`, and the value to write if that is not there already.
fn plan(
    cgroup: &Cgroup,
    limit: &Limit,
    earlier: Option<&Entry>,
) -> io::Result<Option<(Entry, Option<String>)>> {
    let knob = Knob::of(limit);
    let current = knob.read(cgroup)?;
    let earlier = earlier.filter(|entry| entry.ours.contains(&current));
    let original = earlier.map_or(&current, |entry| &entry.original).clone();
    Ok(knob::value(limit, &original).map(|value| {
        let change = (value != current).then(|| value.clone());
        let previous = (earlier.is_some() && change.is_some()).then_some(current);
        let ours = [value].into_iter().chain(previous).collect();
        (Entry { cgroup: Address::of(cgroup), knob, original, ours }, change)
    }))
}

/// Undoes what a dead agent's journal lists, removes it, and returns how many throttles that was.
pub fn undo(file: &Path, root: &Cgroup) -> Result<usize> {
    let Some(journal) = state_dir::load::<Journal>(file, FORMAT)? else { return Ok(0) };
    let entries = if journal.boot_id == boot_id()? { &journal.throttles[..] } else { &[] };
    let undo = |entry: &Entry| {
        let undone =
            entry.cgroup.find(root).and_then(|it| it.map_or(Ok(false), |it| entry.undo(&it)));
        undone.with_context(|| format!("restoring {} of {}", entry.knob.file(), entry.cgroup))
    };
    // Every one is tried before any failure is reported.
    let outcomes: Vec<_> = entries.iter().map(undo).collect();
    let undone = outcomes.into_iter().map(|it| it.map(usize::from)).sum::<Result<_>>()?;
    state_dir::remove(file).map(|()| undone)
}
