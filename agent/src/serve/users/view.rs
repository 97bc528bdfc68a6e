//! What an ordinary user may see: the node's figures, and their own jobs.

use std::collections::{HashSet, VecDeque};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use levee_policies::units::Name;

use crate::model::audit::Record;
use crate::model::owner;
use crate::model::roster::{Member, Roster};
use crate::model::status::Status;
use crate::record::rotating_log;

/// A user gets this many of their latest records.
const MAX_RECORDS: usize = 1000;
/// The most processes of a job that are checked for being the user's.
const MAX_PROCESSES: usize = 4;

pub fn status(whole: &Status, roster: &Roster, uid: u32) -> Status {
    let is_named_for_user = |name: &Name| owner::of(name.as_str()) == Some(uid);
    let is_own = |member: &&Member| match owner::of(member.workload.name.as_str()) {
        Some(owner) => owner == uid,
        None => member.workload.offline.is_some() && runs_as(member, uid),
    };
    let members = Vec::from_iter(roster.members.iter().filter(is_own));
    let names: HashSet<_> =
        members.iter().flat_map(|it| [it.workload.name.clone(), it.cgroup.name()]).collect();
    let is_shown = |name: &Name| names.contains(name) || is_named_for_user(name);

    let mut view = whole.clone();
    Arc::make_mut(&mut view.snapshot).workloads.retain(|sample| is_shown(&sample.workload.name));
    view.memory.parked.retain(|job| is_shown(&job.workload));
    view.memory.backing_off.retain(|job| is_shown(&job.workload));
    view.throttles.retain(|limit| is_shown(&limit.cgroup));
    view.disk_heavy_jobs.retain(is_shown);
    if let Some(admission) = &mut view.admission {
        admission.waiting.retain(|job| is_shown(&job.workload));
    }
    // Warnings are for the operator, and may quote the configuration.
    view.warnings.clear();
    view.recent = whole
        .recent
        .iter()
        .filter_map(|it| own_record(Record::clone(it), uid))
        .map(Arc::new)
        .collect();
    view
}

fn runs_as(member: &Member, uid: u32) -> bool {
    let is_users = |pid: i32| fs::metadata(format!("/proc/{pid}")).is_ok_and(|it| it.uid() == uid);
    member.pids().into_iter().take(MAX_PROCESSES).any(is_users)
}

/// Reads the user's latest records, oldest first, without holding the whole log in memory.
pub fn records(audit_log: &Path, uid: u32) -> Result<Vec<Record>> {
    let mut latest = VecDeque::new();
    rotating_log::read_each(audit_log, |record: Result<Record>| {
        latest.extend(record.ok().and_then(|record| own_record(record, uid)));
        latest.drain(..latest.len().saturating_sub(MAX_RECORDS));
    })?;
    Ok(latest.into())
}

/// Returns the record if it is about the user's job, without the other jobs that the rule weighed.
fn own_record(mut record: Record, uid: u32) -> Option<Record> {
    let workload = record.workload.clone()?;
    let ran_as = record.figures.job.as_ref().and_then(|job| job.uid);
    record.candidates.retain(|candidate| candidate.name == workload);
    (owner::of(workload.as_str()).or(ran_as) == Some(uid)).then_some(record)
}
