//! A thread with a bounded backlog, for work that may hang.

use std::cell::Cell;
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
    /// Whether the last job that [`Self::offer_unless_idle`] queued had work in it.
    had_work: Cell<bool>,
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
        Ok(Self { jobs: Arc::new(jobs), finished, lost, had_work: Cell::new(false) })
    }

    /// Queues a job without blocking. Returns whether there was room for it.
    pub fn offer(&self, job: T) -> bool {
        self.jobs.try_send(job).is_ok()
    }

    /// Offers a job that replaces the one before. Of a series of jobs without work, only the first is
    /// queued. It tells the thread that the work has ended, and the others would only wake the thread.
    pub(crate) fn offer_unless_idle(&self, job: T, has_work: bool) {
        if (has_work || self.had_work.get()) && self.offer(job) {
            self.had_work.set(has_work);
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a worker whose backlog the test empties itself.
    fn worker_with_room(room: usize) -> (Worker<u32>, Receiver<u32>) {
        let (hand_over, handed) = mpsc::channel();
        let worker =
            Worker::start("test", room, move |backlog, _| hand_over.send(backlog).unwrap());
        (worker.unwrap(), handed.recv().unwrap())
    }

    #[test]
    fn only_the_first_job_without_work_wakes_the_thread() {
        let (worker, backlog) = worker_with_room(8);
        for (job, has_work) in (0..).zip([false, true, true, false, false, true]) {
            worker.offer_unless_idle(job, has_work);
        }
        assert_eq!(Vec::from_iter(backlog.try_iter()), [1, 2, 3, 5]);
    }

    #[test]
    fn the_end_of_the_work_is_offered_again_if_the_backlog_was_full() {
        let (worker, backlog) = worker_with_room(1);
        worker.offer_unless_idle(0, true);
        worker.offer_unless_idle(1, false);
        assert_eq!(Vec::from_iter(backlog.try_iter()), [0]);
        worker.offer_unless_idle(2, false);
        assert_eq!(Vec::from_iter(backlog.try_iter()), [2]);
    }
}
