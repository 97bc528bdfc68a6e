//! Putting limits on cgroups, and taking them off again.
//!
//! It has a thread of its own, because a write can block: lowering `memory.high` makes the writer
//! do the reclaim. The control loop sends all that it wants at every tick. If it falls silent,
//! everything is undone.

mod book;
mod knob;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use levee_policies::throttle::Limit;
use tokio::sync::{oneshot, watch};

use crate::cgroup::Cgroup;

pub use book::{Book, InForce, Report, undo};

const EXPIRY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Orders {
    /// For the children of each cgroup. Parents come first.
    pub controllers: Vec<(Arc<Cgroup>, &'static str)>,
    pub limits: Vec<(Arc<Cgroup>, Limit)>,
}

pub struct Throttler {
    orders: SyncSender<(Orders, oneshot::Sender<()>)>,
    report: watch::Receiver<Report>,
    /// Disconnects when the thread has finished.
    finished: Receiver<()>,
}

impl Throttler {
    pub fn start(journal: PathBuf) -> Result<Self> {
        let (orders, backlog) = mpsc::sync_channel::<(Orders, oneshot::Sender<()>)>(8);
        let (reports, report) = watch::channel(Report::default());
        let (running, finished) = mpsc::channel();
        let mut book = Book::new(journal)?;
        thread::Builder::new().name("throttler".into()).spawn(move || {
            let _running = running;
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
        Ok(Self { orders, report, finished })
    }

    /// The result closes once the orders have been carried out, or dropped for a full backlog.
    pub fn order(&self, orders: Orders) -> oneshot::Receiver<()> {
        let (done, is_done) = oneshot::channel();
        let _ = self.orders.try_send((orders, done));
        is_done
    }

    pub fn report(&self) -> Report {
        self.report.borrow().clone()
    }

    /// Undoes everything. What cannot be undone in time stays in the journal.
    pub fn finish(self, patience: Duration) {
        drop(self.orders);
        let _ = self.finished.recv_timeout(patience);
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
