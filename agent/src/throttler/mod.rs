//! Putting limits on cgroups, and taking them off again.
//!
//! It has a thread of its own, because a write can block for a moment. The control loop sends all
//! that it wants at every tick. If it falls silent, everything is undone.

mod book;
mod knob;
mod squeeze;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;
use levee_policies::throttle::Limit;
use nix::libc;
use nix::unistd::Pid;
use tokio::sync::{oneshot, watch};

use crate::cgroup::Cgroup;
use crate::sense::stacks::Stacks;
use crate::sys;
use crate::worker::Worker;

pub use book::{Book, CANNOT_RESTORE, InForce, Report, Verdict, undo, undo_set_aside};

const EXPIRY: Duration = Duration::from_secs(30);
/// Between the steps in which a cache is cut. Whatever waits to remove the cgroup gets its turn then.
const BETWEEN_STEPS: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Orders {
    /// For the children of each cgroup. Parents come first.
    pub controllers: Vec<(Arc<Cgroup>, &'static str)>,
    pub limits: Vec<(Arc<Cgroup>, Limit)>,
    pub stacks: Arc<Stacks>,
    /// The agent's own real-time thread.
    pub reflex: Option<Pid>,
}

type Job = (Orders, oneshot::Sender<()>);

pub struct Throttler {
    worker: Worker<Job>,
    report: watch::Receiver<Report>,
}

impl Throttler {
    pub fn start(journal: PathBuf) -> Result<Self> {
        let (reports, report) = watch::channel(Report::default());
        let mut book = Book::new(journal)?;
        let worker = Worker::start("throttler", 8, move |backlog: Receiver<Job>, _| {
            let (mut orders, mut ordered_at, mut patience) =
                (Orders::default(), Instant::now(), EXPIRY);
            loop {
                let first = backlog.recv_timeout(patience);
                let is_last = matches!(first, Err(RecvTimeoutError::Disconnected));
                let (mut newer, _done): (Vec<_>, Vec<_>) =
                    first.into_iter().chain(backlog.try_iter()).unzip();
                if let Some(newest) = newer.pop() {
                    (orders, ordered_at) = (newest, Instant::now());
                } else if is_last || ordered_at.elapsed() >= EXPIRY {
                    orders = Orders::default();
                }
                let report = carry_out(&mut book, &orders);
                patience = if report.is_unfinished { BETWEEN_STEPS } else { EXPIRY };
                reports.send_replace(report);
                if is_last {
                    break;
                }
            }
        })?;
        Ok(Self { worker, report })
    }

    /// The result closes once the orders have been carried out, or dropped for a full backlog.
    pub fn order(&self, orders: Orders) -> oneshot::Receiver<()> {
        let (done, is_done) = oneshot::channel();
        self.worker.offer((orders, done));
        is_done
    }

    pub fn report(&self) -> Report {
        self.report.borrow().clone()
    }

    /// Waits until there is a report that this has not waited for before.
    pub async fn next_report(&mut self) {
        // It fails only once the thread has ended, and no report will come then.
        if self.report.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Undoes everything. What cannot be undone in time stays in the journal.
    pub fn finish(self, patience: Duration) {
        self.worker.finish(patience);
    }
}

fn carry_out(book: &mut Book, orders: &Orders) -> Report {
    let enable = |(cgroup, controller): &(Arc<Cgroup>, &str)| {
        let error = enable(cgroup, controller, orders.reflex).err()?;
        Some(format!("cannot enable the {controller} controller in /{}: {error}", cgroup.name()))
    };
    let refused: Vec<_> = orders.controllers.iter().filter_map(enable).collect();
    let parts = |(cgroup, limit): &(Arc<Cgroup>, Limit)| {
        Vec::from_iter(
            on_each_entrance(limit, &orders.stacks).into_iter().map(|it| (cgroup.clone(), it)),
        )
    };
    let mut report = book.reconcile(&Vec::from_iter(orders.limits.iter().flat_map(parts)));
    report.warnings.extend(refused);
    // The rules know a stack by one number.
    let failed: Vec<_> = report.verdicts.drain(..).filter(|it| it.failure.is_some()).collect();
    for (cgroup, limit) in &orders.limits {
        let is_part = |it: &&Verdict| {
            it.cgroup == cgroup.id()
                && on_each_entrance(limit, &orders.stacks)
                    .iter()
                    .any(|part| part.is_like(&it.limit))
        };
        let failure = failed.iter().find(is_part).and_then(|it| it.failure.clone());
        report.verdicts.push(Verdict { cgroup: cgroup.id(), limit: limit.clone(), failure });
    }
    report
}

fn on_each_entrance(limit: &Limit, stacks: &Stacks) -> Vec<Limit> {
    let &Limit::Disk { ref device, direction, bytes_per_second } = limit else {
        return vec![limit.clone()];
    };
    stacks
        .entrances(device)
        .into_iter()
        .map(|device| Limit::Disk { device, direction, bytes_per_second })
        .collect()
}

/// A kernel with `CONFIG_RT_GROUP_SCHED` refuses the `cpu` controller while a real-time thread lies
/// below the cgroup. Quotas matter more than the reflex's priority, which then is nice -20.
fn enable(cgroup: &Cgroup, controller: &str, reflex: Option<Pid>) -> std::io::Result<()> {
    match (cgroup.enable(controller), reflex.filter(|it| sys::is_real_time(*it))) {
        (Err(error), Some(reflex))
            if controller == "cpu" && error.raw_os_error() == Some(libc::EINVAL) =>
        {
            sys::set_real_time(reflex, false)?;
            let enabled = cgroup.enable(controller);
            // The status says so if this is refused.
            let _ = sys::set_real_time(reflex, true);
            enabled
        }
        (outcome, _) => outcome,
    }
}
