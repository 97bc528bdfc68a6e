//! Writing the audit log and the checkpoint on a thread of their own, so that a full or hung disk
//! delays nothing else.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use tokio::sync::oneshot;
use tracing::{info, warn};

use crate::model::audit::Record;
use crate::record::audit_log::AuditLog;
use crate::record::checkpoint::Checkpoint;
use crate::sys::state_dir::{self, StateDir};
use crate::sys::worker::Worker;

const BACKLOG: usize = 1024;

enum Write {
    Audit(Box<Record>),
    Checkpoint(Box<Checkpoint>),
    Flush(oneshot::Sender<()>),
}

pub struct Store {
    /// The current checkpoint. [`Self::save`] writes any changes to disk.
    pub checkpoint: Checkpoint,
    /// Why the stored checkpoint was set aside as unreadable, if it was.
    pub unreadable: Option<String>,
    /// The checkpoint as it was last loaded or saved. It is `None` in a dry run, which neither
    /// reads nor writes the file.
    saved: Option<Checkpoint>,
    /// Whether the last write of the checkpoint failed, so that the next `save` must try again.
    unsaved: Arc<AtomicBool>,
    worker: Worker<Write>,
    /// The audit records that have yet to be passed to the platforms, the status and the recorder.
    pub unpublished: Vec<Record>,
}

impl Store {
    pub fn start(dir: &StateDir, dry_run: bool) -> Result<Self> {
        let unsaved = Arc::new(AtomicBool::new(false));
        let (log, file) = (AuditLog::new(dir.audit_log()), dir.checkpoint());
        let (saved, unreadable) = (!dry_run).then(|| restore(&file)).unzip();
        let failed = unsaved.clone();
        let worker = Worker::start("store", BACKLOG, move |backlog, failures| {
            for job in backlog {
                let error = match job {
                    Write::Audit(record) => log.append(&record).err(),
                    Write::Checkpoint(checkpoint) => {
                        let error = checkpoint.store(&file).err();
                        let is_news = !failed.swap(error.is_some(), Relaxed);
                        error.filter(|_| is_news)
                    }
                    Write::Flush(_done) => None,
                };
                if let Some(error) = error {
                    failures.fetch_add(1, Relaxed);
                    warn!("{error:#}");
                }
            }
        })?;
        let checkpoint = saved.clone().unwrap_or_default();
        Ok(Self {
            checkpoint,
            unreadable: unreadable.flatten(),
            saved,
            unsaved,
            worker,
            unpublished: Vec::new(),
        })
    }

    /// Logs the record, and adds it to the audit log.
    pub fn audit(&mut self, record: Record) {
        let Record { id, action, summary, .. } = &record;
        if action.is_routine() {
            info!(%id, "{action}: {summary}");
        } else {
            warn!(%id, "{action}: {summary}");
        }
        self.unpublished.push(record.clone());
        self.worker.send(Write::Audit(Box::new(record)));
    }

    pub fn save(&mut self) {
        let is_due = |saved: &Checkpoint| *saved != self.checkpoint || self.unsaved.load(Relaxed);
        if self.saved.as_ref().is_some_and(is_due)
            && self.worker.send(Write::Checkpoint(Box::new(self.checkpoint.clone())))
        {
            self.saved = Some(self.checkpoint.clone());
        }
    }

    /// Returns a channel that closes once everything that was queued before has been written, or at
    /// once if the queue is full.
    pub fn flush(&self) -> oneshot::Receiver<()> {
        let (done, is_done) = oneshot::channel();
        self.worker.offer(Write::Flush(done));
        is_done
    }

    pub fn lost(&self) -> u64 {
        self.worker.lost()
    }

    pub fn is_unsaved(&self) -> bool {
        self.unsaved.load(Relaxed)
    }

    /// Saves the checkpoint and waits for the queued writes, for at most `patience` in case the disk hangs.
    pub fn finish(mut self, patience: Duration) {
        self.save();
        self.worker.finish(patience);
    }
}

fn restore(file: &Path) -> (Checkpoint, Option<String>) {
    let error = match Checkpoint::load(file) {
        Ok(checkpoint) => return (checkpoint, None),
        Err(error) => error,
    };
    let kept = state_dir::set_aside(file);
    let warning = format!(
        "{error:#}. Starting without taints or a pause; the file is kept as {}",
        kept.display()
    );
    warn!("{warning}");
    (Checkpoint::default(), Some(warning))
}
