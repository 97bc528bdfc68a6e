//! Writing the audit log and the checkpoint on a thread of their own, so that a full or hung disk
//! delays nothing else.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tracing::{info, warn};

use crate::audit::{Action, AuditLog, Record};
use crate::checkpoint::Checkpoint;
use crate::state_dir::StateDir;

const BACKLOG: usize = 1024;

enum Job {
    Audit(Box<Record>),
    Checkpoint(Checkpoint),
}

pub struct Store {
    jobs: SyncSender<Job>,
    /// Disconnects when the thread has finished.
    finished: Receiver<()>,
    lost: Arc<AtomicU64>,
}

impl Store {
    pub fn start(dir: &StateDir) -> Result<Self> {
        let (jobs, backlog) = mpsc::sync_channel(BACKLOG);
        let (running, finished) = mpsc::channel();
        let lost = Arc::new(AtomicU64::new(0));
        let (log, checkpoint_file, failures) =
            (AuditLog::new(dir.audit_log()), dir.checkpoint(), lost.clone());
        thread::Builder::new().name("store".into()).spawn(move || {
            let _running = running;
            for job in backlog {
                let written = match job {
                    Job::Audit(record) => log.append(&record),
                    Job::Checkpoint(checkpoint) => checkpoint.store(&checkpoint_file),
                };
                if let Err(error) = written {
                    failures.fetch_add(1, Relaxed);
                    warn!("{error:#}");
                }
            }
        })?;
        Ok(Self { jobs, finished, lost })
    }

    /// Logs the record, and adds it to the audit log.
    pub fn audit(&self, record: Record) {
        let Record { id, action, summary, .. } = &record;
        match action {
            Action::Hold | Action::DropOff | Action::DropOffEnded | Action::Untaint => {
                info!(%id, "{action}: {summary}");
            }
            _ => warn!(%id, "{action}: {summary}"),
        }
        self.send(Job::Audit(Box::new(record)));
    }

    pub fn checkpoint(&self, checkpoint: Checkpoint) {
        self.send(Job::Checkpoint(checkpoint));
    }

    pub fn lost(&self) -> u64 {
        self.lost.load(Relaxed)
    }

    /// Waits for the backlog to be written, but not for a hung disk.
    pub fn finish(self, patience: Duration) {
        drop(self.jobs);
        let _ = self.finished.recv_timeout(patience);
    }

    fn send(&self, job: Job) {
        if self.jobs.try_send(job).is_err() {
            self.lost.fetch_add(1, Relaxed);
        }
    }
}
