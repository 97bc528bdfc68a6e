//! Answering the jobs that ask to start.

use std::collections::VecDeque;
use std::path::Path;

use levee_policies::admission::{Answer, Memory, Queue, Summary};
use levee_policies::settings::Mode;
use levee_policies::units::{Moment, Name};

use super::Control;
use crate::model::admission::{Question, Reply};
use crate::model::status::Report;
use crate::sys;

/// A whole tier may be evicted at once, and each job's `levee exec --retry` then asks about its own.
const MAX_EVICTED: usize = 4096;

#[derive(Default)]
pub struct Admission {
    pub queue: Queue,
    /// The latest workloads that were really evicted, the newest last.
    evicted: VecDeque<(Name, Moment)>,
}

impl Admission {
    pub fn note_eviction(&mut self, workload: &Name) {
        self.evicted.push_back((workload.clone(), sys::now()));
        self.evicted.drain(..self.evicted.len().saturating_sub(MAX_EVICTED));
    }

    fn was_evicted(&self, name: &str, since: Moment) -> bool {
        let is_named =
            |workload: &Name| Path::new(workload.as_str()).file_stem().is_some_and(|it| it == name);
        self.evicted.iter().any(|(workload, at)| *at >= since && is_named(workload))
    }
}

/// Returns `None` while the node's memory cannot be read.
fn memory(report: &Report) -> Option<Memory> {
    let pools = || report.pools.iter().filter(|status| !status.is_threshold);
    let node = report.node()?;
    Some(Memory {
        headroom: pools().map(|status| status.pool.headroom()).min()?,
        most: node.total_bytes - node.reserve_bytes,
        is_short: report.is_short(),
    })
}

impl Control {
    /// Tells the queue what the last tick has measured.
    pub(super) fn observe_admitted_jobs(&mut self) {
        let Some(memory) = memory(&self.report) else { return };
        let (roster, snapshot) = (&self.discovery.roster, &self.observer.snapshot);
        let workload_in = |cgroup: &Path| {
            let member =
                roster.offline().find(|member| cgroup.starts_with(member.cgroup.path()))?;
            snapshot.workloads.iter().find(|sample| sample.workload.id == member.workload.id)
        };
        let is_running = |pid: u32| {
            procfs::process::Process::new(pid.cast_signed()).is_ok_and(|it| it.is_alive())
        };
        let sizes = &mut self.records.store.checkpoint.job_sizes;
        self.admission.queue.observe(snapshot, memory.headroom, workload_in, is_running, sizes);
    }

    pub(super) fn admission_summary(&self) -> Option<Summary> {
        memory(&self.report).map(|memory| self.admission.queue.summary(memory, sys::now()))
    }

    pub(super) fn reply_to(&mut self, question: Question) -> Reply {
        self.take_reflex_events();
        let (request, will_wait) = match question {
            Question::Admit { request, will_wait } => (request, will_wait),
            Question::WasEvicted { name, since } => {
                return Reply::WasEvicted(self.admission.was_evicted(&name, since));
            }
        };
        let (checkpoint, queue) = (&self.records.store.checkpoint, &mut self.admission.queue);
        let (pid, is_tainted) = (request.pid, !checkpoint.taints.is_empty());
        // A dry run, a pause and an observing memory rule all keep no job waiting for room.
        let enforces = self.configuration.rules.memory.mode == Mode::Enforce;
        let answer = match memory(&self.report) {
            Some(memory) if enforces => {
                queue.ask(request, memory, is_tainted, &checkpoint.job_sizes, sys::now())
            }
            _ if enforces || is_tainted => {
                let (need, room, ahead) = Default::default();
                Answer::Wait { need, room, ahead }
            }
            _ => Answer::Start,
        };
        if !will_wait {
            queue.withdraw(pid);
        }
        Reply::Admission { answer, taints: checkpoint.taints.clone() }
    }
}
