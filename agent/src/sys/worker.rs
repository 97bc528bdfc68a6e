//! A thread with a bounded backlog, for work that may hang.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, thread};

pub struct Worker<T> {
    jobs: Arc<SyncSender<T>>,
    /// Disconnects when the thread has finished.
    finished: Receiver<()>,
    lost: Arc<AtomicU64>,
}

impl<T: Send + 'static> Worker<T> {
    /// Starts the thread. `work` is given the backlog, and the count of lost jobs to add its failures to.
    pub fn start(
        name: &str,
        room: usize,
        work: impl FnOnce(Receiver<T>, &AtomicU64) + Send + 'static,
    ) -> io::Result<Self> {
        let (jobs, backlog) = mpsc::sync_channel(room);
        let ((running, finished), lost) = (mpsc::channel(), Arc::<AtomicU64>::default());
        let failures = lost.clone();
        thread::Builder::new().name(name.into()).spawn(move || {
            let _running = running;
            work(backlog, &failures);
        })?;
        Ok(Self { jobs: Arc::new(jobs), finished, lost })
    }

    /// Queues a job without blocking. Returns whether there was room for it.
    pub fn offer(&self, job: T) -> bool {
        self.jobs.try_send(job).is_ok()
    }

    /// Queues a job without blocking, and counts it as lost if there is no room. Returns whether it
    /// was queued.
    pub fn send(&self, job: T) -> bool {
        let sent = self.offer(job);
        self.lost.fetch_add(u64::from(!sent), Relaxed);
        sent
    }

    /// Lets another thread queue jobs, without keeping the worker from finishing.
    pub(crate) fn sender(&self) -> Weak<SyncSender<T>> {
        Arc::downgrade(&self.jobs)
    }

    pub fn lost(&self) -> u64 {
        self.lost.load(Relaxed)
    }

    /// Waits for the backlog to be done, but no longer than `patience`, since a disk may hang.
    /// Returns whether it was done.
    pub fn finish(self, patience: Duration) -> bool {
        drop(self.jobs);
        self.finished.recv_timeout(patience) != Err(RecvTimeoutError::Timeout)
    }
}
