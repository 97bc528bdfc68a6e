//! Making offline work the first choice of the kernel's OOM killer.
//!
//! This is the defence that needs no running agent: a process keeps its `oom_score_adj`, and its
//! children inherit it. The writes have a thread of their own, since `/proc` can block.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use levee_common::OOM_SCORE_ALARM_GAP_NS;
use levee_policies::units::CgroupId;
use tokio::sync::watch;

use super::gate::Gate;
use crate::model::roster::Member;
use crate::sys::worker::Worker;

/// The delay after which a workload's scores are checked again, since the probe is silent for a
/// while after each alarm.
const FOLLOW_UP: Duration = Duration::from_nanos(OOM_SCORE_ALARM_GAP_NS * 5 / 4);

enum Job {
    /// Give these workloads the highest `oom_score_adj`, and restore the scores of all others.
    Cover(Vec<Member>),
    /// Check these workloads, which may have a process without the highest `oom_score_adj`.
    Check(Vec<CgroupId>),
}

pub struct OomPriority {
    worker: Worker<Job>,
    gate: Gate,
    /// The workloads that the worker thread was last told to give the highest score.
    covered: Vec<CgroupId>,
    warning: watch::Receiver<Option<String>>,
}

impl OomPriority {
    pub fn start(gate: Gate) -> io::Result<Self> {
        let (warnings, warning) = watch::channel(None);
        let worker = Worker::start("oom-priority", 1024, move |jobs: Receiver<Job>, _| {
            let mut scores = Scores::default();
            loop {
                let patience =
                    if scores.to_follow_up.is_empty() { Duration::MAX } else { FOLLOW_UP };
                match jobs.recv_timeout(patience) {
                    Ok(Job::Cover(members)) => scores.cover(members),
                    Ok(Job::Check(ids)) => ids.into_iter().for_each(|id| scores.check(id)),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return scores.cover(Vec::new()),
                }
                scores.follow_up();
                warnings.send_replace(scores.failures.values().next().cloned());
            }
        })?;
        Ok(Self { worker, gate, covered: Vec::new(), warning })
    }

    /// Raises the scores of these workloads, and restores those of any other.
    pub fn cover<'a>(&mut self, members: impl Iterator<Item = &'a Member> + Clone) {
        let is_open = self.gate.is_open();
        let members = members.filter(move |_| is_open);
        let ids: Vec<_> = members.clone().map(|member| member.workload.id).collect();
        if ids != self.covered && self.worker.offer(Job::Cover(members.cloned().collect())) {
            self.covered = ids;
        }
    }

    pub fn check(&self, ids: Vec<CgroupId>) {
        self.worker.offer(Job::Check(ids));
    }

    pub fn warning(&self) -> Option<String> {
        self.warning.borrow().clone()
    }

    /// Restores every score, and returns whether that was done in time.
    pub fn finish(self, patience: Duration) -> bool {
        self.worker.finish(patience)
    }
}

#[derive(Default)]
struct Scores {
    covered: BTreeMap<CgroupId, Member>,
    /// The workloads to check again, each with the time at which the check is due.
    to_follow_up: BTreeSet<(Instant, CgroupId)>,
    failures: BTreeMap<CgroupId, String>,
}

impl Scores {
    fn cover(&mut self, members: Vec<Member>) {
        let wanted = members.into_iter().map(|member| (member.workload.id, member)).collect();
        let mut earlier = std::mem::replace(&mut self.covered, wanted);
        let new: Vec<_> =
            self.covered.keys().copied().filter(|id| earlier.remove(id).is_none()).collect();
        new.into_iter().for_each(|id| self.check(id));
        for (id, member) in earlier {
            self.failures.remove(&id);
            // A cgroup that cannot be restored keeps its note of the old scores, for `levee reset`.
            let _ = member.cgroup.restore_oom_scores();
        }
    }

    fn check(&mut self, id: CgroupId) {
        self.raise(id);
        self.to_follow_up.insert((Instant::now() + FOLLOW_UP, id));
    }

    fn follow_up(&mut self) {
        let later = self.to_follow_up.split_off(&(Instant::now(), CgroupId(0)));
        for (_, id) in std::mem::replace(&mut self.to_follow_up, later) {
            self.raise(id);
        }
    }

    fn raise(&mut self, id: CgroupId) {
        let Some(member) = self.covered.get(&id) else { return };
        match member.raise_oom_scores() {
            Ok(()) => self.failures.remove(&id),
            Err(error) => {
                let name = &member.workload.name;
                self.failures.insert(id, format!("the kernel's OOM killer may spare {name}, whose oom_score_adj cannot be raised: {error}"))
            }
        };
    }
}
