//! Putting limits on cgroups, and taking them off again.
//!
//! It has a thread of its own, because a write can block: lowering `memory.high` makes the writer
//! do the reclaim. The control loop sends all that it wants at every tick. If it falls silent,
//! everything is undone.

mod book;
mod knob;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use levee_policies::throttle::Limit;
use tokio::sync::{oneshot, watch};

use crate::cgroup::Cgroup;
use crate::worker::Worker;

pub use book::{Book, InForce, Report, undo};

const EXPIRY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Orders {
    /// For the children of each cgroup. Parents come first.
    pub controllers: Vec<(Arc<Cgroup>, &'static str)>,
    pub limits: Vec<(Arc<Cgroup>, Limit)>,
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
            loop {
                let first = backlog.recv_timeout(EXPIRY);
                let is_last = matches!(first, Err(RecvTimeoutError::Disconnected));
                let (mut orders, _done): (Vec<_>, Vec<_>) =
                    first.into_iter().chain(backlog.try_iter()).unzip();
                reports.send_replace(carry_out(&mut book, &orders.pop().unwrap_or_default()));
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

    /// Undoes everything. What cannot be undone in time stays in the journal.
    pub fn finish(self, patience: Duration) {
        self.worker.finish(patience);
    }
}

fn carry_out(book: &mut Book, orders: &Orders) -> Report {
    let enable = |(cgroup, controller): &(Arc<Cgroup>, &str)| {
        let error = cgroup.enable(controller).err()?;
        Some(format!("cannot enable the {controller} controller in /{}: {error}", cgroup.name()))
    };
    let refused: Vec<_> = orders.controllers.iter().filter_map(enable).collect();
    let mut report = book.reconcile(&orders.limits);
    report.warnings.extend(refused);
    report
}
