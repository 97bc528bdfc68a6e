//! A thread that finds out what each job is: its command, its user and when it started.
//!
//! Reading a command line can wait for a lock of that process's, and a victim is gone before it
//! could be read. So it is read soon after the job starts, on a thread of its own.

use std::fs::File;
use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use levee_policies::units::{CgroupId, Moment, Name};
use procfs::process::Process;
use procfs::{Current, Uptime};
use rustc_hash::FxHashMap;

use crate::model::roster::Member;
use crate::sys;
use crate::sys::worker::Worker;

const BACKLOG: usize = 64;
/// The most processes of one job among which the oldest is looked for.
const MAX_PROCESSES: usize = 16;
const MAX_COMMAND_BYTES: u64 = 200;
/// An identity is kept for this long even if no snapshot shows its job, which may be very new.
const KEPT_AT_LEAST: Duration = Duration::from_secs(5);

/// A job's oldest process.
pub struct Identity {
    pub command: Name,
    pub uid: u32,
    pub started_at: Moment,
    read_at: Moment,
}

pub struct Identities {
    worker: Worker<Vec<Member>>,
    results: Receiver<(CgroupId, Identity)>,
    known: FxHashMap<CgroupId, Identity>,
}

impl Identities {
    pub fn start() -> io::Result<Self> {
        let (sender, results) = mpsc::channel();
        let worker =
            Worker::start("identities", BACKLOG, move |requests: Receiver<Vec<Member>>, _| {
                for member in requests.into_iter().flatten() {
                    if let Some(identity) = identify(&member) {
                        let _ = sender.send((member.workload.id, identity));
                    }
                }
            })?;
        Ok(Self { worker, results, known: FxHashMap::default() })
    }

    /// Asks the thread to look at these jobs. The request is dropped if the thread is far behind.
    pub fn request(&self, jobs: Vec<Member>) {
        if !jobs.is_empty() {
            self.worker.offer(jobs);
        }
    }

    /// Returns all that the thread has found out so far.
    pub fn latest(&mut self) -> &FxHashMap<CgroupId, Identity> {
        self.known.extend(self.results.try_iter());
        &self.known
    }

    pub fn forget_ended(&mut self, is_running: impl Fn(CgroupId) -> bool, now: Moment) {
        self.known
            .retain(|id, identity| is_running(*id) || now.since(identity.read_at) < KEPT_AT_LEAST);
    }
}

fn identify(job: &Member) -> Option<Identity> {
    let processes = job.pids().into_iter().take(MAX_PROCESSES).flat_map(Process::new);
    let with_start = |process: Process| Some((process.stat().ok()?.starttime, process));
    let (start_ticks, oldest) = processes.filter_map(with_start).min_by_key(|(ticks, _)| *ticks)?;
    let mut words = Vec::new();
    let file = File::open(format!("/proc/{}/cmdline", oldest.pid)).ok()?;
    file.take(MAX_COMMAND_BYTES).read_to_end(&mut words).ok().filter(|count| *count > 0)?;
    let age =
        Uptime::current().ok()?.uptime - start_ticks as f64 / procfs::ticks_per_second() as f64;
    let read_at = sys::now();
    Some(Identity {
        command: Name::new(String::from_utf8_lossy(&words).replace('\0', " ").trim_end()),
        uid: oldest.status().ok()?.ruid,
        started_at: Moment(read_at.0.saturating_sub((age * 1e9) as u64)),
        read_at,
    })
}
