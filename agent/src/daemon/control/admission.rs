//! Answering the jobs that ask to start.

use std::collections::VecDeque;
use std::fs;
use std::path::Path;
use std::time::Duration;

use levee_policies::admission::{Answer, Conditions, Memory, Queue, Summary};
use levee_policies::settings::Mode;
use levee_policies::taints::Taint;
use levee_policies::units::{Bytes, Moment, Name};
use procfs::{Current, LoadAverage};

use super::Control;
use crate::model::admission::{Question, Reply};
use crate::model::roster::{Member, Roster};
use crate::observe::snapshot;
use crate::sys;

/// A whole tier may be evicted at once, and each job's `levee exec` then asks about its own.
const MAX_EVICTED: usize = 4096;
const REMEASURE_AFTER: Duration = Duration::from_millis(100);

struct Evicted {
    workload: Name,
    /// What to tell the job's owner.
    notice: Name,
    at: Moment,
}

#[derive(Default)]
pub struct Admission {
    pub queue: Queue,
    /// The latest evictions, the newest last.
    evicted: VecDeque<Evicted>,
    /// When the admitted jobs were last measured, and the node's unreclaimable memory then.
    measured_at: Moment,
    pinned: Option<Bytes>,
}

impl Admission {
    pub fn note_eviction(&mut self, workload: Name, notice: Name) {
        self.evicted.push_back(Evicted { workload, notice, at: sys::now() });
        self.evicted.drain(..self.evicted.len().saturating_sub(MAX_EVICTED));
    }

    fn eviction_notice(&self, name: &str, since: Moment) -> Option<Name> {
        let is_named =
            |workload: &Name| Path::new(workload.as_str()).file_stem().is_some_and(|it| it == name);
        let found = self.evicted.iter().find(|it| it.at >= since && is_named(&it.workload));
        found.map(|evicted| evicted.notice.clone())
    }
}

fn job_in<'a>(roster: &'a Roster, cgroup: &Path) -> Option<&'a Member> {
    roster.offline().find(|member| cgroup.starts_with(member.cgroup.path()))
}

impl Control {
    /// Returns `None` while the node's memory cannot be read.
    fn memory(&self) -> Option<Memory> {
        let (report, node) = (&self.report, self.report.node()?);
        let pools = report.pools.iter().filter(|status| !status.is_threshold);
        // What jobs have taken since the reflex's last pass is no longer set aside for them.
        let taken_since =
            self.admission.pinned.map_or(Bytes::ZERO, |pinned| pinned - report.pinned);
        // Parked jobs come before new ones.
        let parked = report.parked.iter().map(|job| job.needs_bytes).sum();
        Some(Memory {
            headroom: pools.map(|status| status.pool.headroom()).min()? - taken_since - parked,
            most: node.total_bytes - node.reserve_bytes,
            is_short: report.is_short(),
        })
    }

    /// The memory for a job in this cgroup, which the limit of its offline root may make less.
    fn memory_for(&self, cgroup: &Path) -> Option<Memory> {
        let roots = self.discovery.roster.roots.iter().map(|root| &root.cgroup);
        let above = roots.filter(|root| cgroup.starts_with(root.path()));
        let limits = above.filter_map(|root| Some((root.limit()?, root.usage()?.total())));
        Some(limits.fold(self.memory()?, |memory, (limit, used)| memory.within(limit, used)))
    }

    fn spare_threads(&self) -> Option<usize> {
        // This thread is among the runnable ones.
        let runnable = LoadAverage::current().ok()?.cur.saturating_sub(1);
        let cores = self.observer.snapshot.cpu?.cores;
        self.configuration.rules.taints.high_load.spare_threads(runnable, cores)
    }

    /// Measures the jobs that are still growing to their size. Until the next tick, their growth
    /// would count both as used and as set aside.
    fn remeasure_admitted_jobs(&mut self) {
        let (admission, roster, now) = (&mut self.admission, &self.discovery.roster, sys::now());
        admission
            .queue
            .remeasure(|cgroup| Some(job_in(roster, cgroup)?.cgroup.usage()?.total()), now);
        let vmstat = (!admission.queue.is_idle()).then(|| fs::read_to_string("/proc/vmstat").ok());
        admission.pinned = vmstat.flatten().and_then(|vmstat| snapshot::pinned(roster, &vmstat));
        admission.measured_at = now;
    }

    /// Tells the queue what the last tick has measured.
    pub(super) fn observe_admitted_jobs(&mut self) {
        let Some(memory) = self.memory() else { return };
        let (roster, snapshot) = (&self.discovery.roster, &self.observer.snapshot);
        let workload_in = |cgroup: &Path| {
            let member = job_in(roster, cgroup)?;
            snapshot.workloads.iter().find(|sample| sample.workload.id == member.workload.id)
        };
        let is_running = |pid: u32| {
            procfs::process::Process::new(pid.cast_signed()).is_ok_and(|it| it.is_alive())
        };
        let sizes = &mut self.records.store.checkpoint.job_sizes;
        self.admission.queue.observe(
            snapshot,
            memory.headroom,
            &self.jobs.runs,
            workload_in,
            is_running,
            sizes,
        );
        self.remeasure_admitted_jobs();
        self.send_grants();
    }

    /// Tells the reflex which growth has been announced, and so is no reason to take turns.
    fn send_grants(&self) {
        let grants = self.admission.queue.grants().map(|(cgroup, size)| (cgroup.to_owned(), size));
        self.reflex.link.send_grants(grants.collect());
    }

    pub(super) fn admission_summary(&self) -> Option<Summary> {
        // `levee exec` uses the first offline root unless it is told otherwise.
        let root = self.discovery.roster.roots.first().map(|root| root.cgroup.path());
        let memory = self.memory_for(root.unwrap_or(Path::new("")))?;
        Some(self.admission.queue.summary(memory, sys::now()))
    }

    pub(super) fn reply_to(&mut self, question: Question) -> Reply {
        self.take_reflex_events();
        let (request, will_wait) = match question {
            Question::Admit { request, will_wait } => (request, will_wait),
            Question::WasEvicted { name, since } => {
                return Reply::WasEvicted(self.admission.eviction_notice(&name, since));
            }
            Question::Enter { .. } | Question::OwnRecords => {
                return Reply::Refused("only an ordinary user needs to ask that".into());
            }
        };
        if sys::now().since(self.admission.measured_at) >= REMEASURE_AFTER {
            self.remeasure_admitted_jobs();
        }
        let memory = self.memory_for(&request.cgroup);
        // A job is not refused for a load that may pass in a moment.
        let spare_threads = will_wait.then(|| self.spare_threads()).flatten();
        let asking_job = job_in(&self.discovery.roster, &request.cgroup)
            .filter(|_| !request.becomes_the_job)
            .map(|member| member.workload.id);
        let (checkpoint, queue) = (&mut self.records.store.checkpoint, &mut self.admission.queue);
        // LowResource goes by the last minutes, whereas the queue knows the room that there is now.
        let mut taints = checkpoint.taints.clone();
        taints.retain(|active| active.taint != Taint::LowResource);
        let (pid, is_tainted) = (request.pid, !taints.is_empty());
        // A dry run, a pause and an observing memory rule all keep no job waiting for room.
        let enforces = self.configuration.rules.memory.mode == Mode::Enforce;
        let answer = match memory {
            Some(memory) if enforces => {
                let conditions = Conditions { is_tainted, spare_threads };
                queue.ask(request, memory, conditions, &mut checkpoint.job_sizes, sys::now())
            }
            _ if is_tainted => {
                let (need, room, ahead) = Default::default();
                Answer::Wait { need, room, ahead }
            }
            _ if enforces => Answer::NotReady,
            _ => Answer::Start,
        };
        if !will_wait {
            queue.withdraw(pid);
        }
        if answer == Answer::Start {
            if let Some(id) = asking_job {
                self.jobs.runs.note_admission(id, sys::now());
            }
            self.send_grants();
        }
        Reply::Admission { answer, taints }
    }
}
