//! Putting limits on cgroups, and taking them off again.
//!
//! The throttler has a thread of its own, because a write can block for a moment. At every tick the control
//! loop sends all the limits that it wants. If the loop falls silent, every limit is lifted.

mod applied;
mod exemptions;
mod knob;
mod squeeze;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_queue::ArrayQueue;
use levee_policies::engine::{LimitResult, is_exempt};
use levee_policies::snapshot::Limit;
use nix::libc;
use nix::unistd::Pid;
use tokio::sync::{oneshot, watch};

use super::gate::Gate;
use crate::cgroup::Cgroup;
use crate::observe::stacks::Stacks;
use crate::sys;
use crate::sys::worker::Worker;

pub use applied::{AppliedLimits, CANNOT_RESTORE, Report, undo, undo_set_aside};
pub(crate) use exemptions::Exemptions;

/// How long limits last once the control loop has fallen silent.
pub(super) const EXPIRY: Duration = Duration::from_secs(30);
/// The pause between the steps that lower a page cache limit. It lets a process that is waiting to
/// remove the cgroup go ahead.
const BETWEEN_STEPS: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct DesiredLimits {
    /// The controllers to enable for the children of each cgroup, parents first.
    pub controllers: Vec<(Arc<Cgroup>, &'static str)>,
    pub limits: Vec<(Arc<Cgroup>, Limit)>,
    pub stacks: Arc<Stacks>,
    /// The id of the reflex thread, which runs at real-time priority.
    pub reflex: Option<Pid>,
}

/// New limits, with a channel to close once they are set. `None` only wakes the thread.
type Job = Option<(DesiredLimits, oneshot::Sender<()>)>;

pub struct Throttler {
    worker: Worker<Job>,
    report: watch::Receiver<Report>,
    exemptions: Exemptions,
}

impl Throttler {
    pub(crate) fn start_with_gate(gate: Gate, journal: PathBuf) -> Result<Self> {
        let (reports, report) = watch::channel(Report::default());
        let mut applied = AppliedLimits::new(journal)?;
        let newest_dying = Arc::new(ArrayQueue::new(1));
        let (news_of_dying, mut dying) = (newest_dying.clone(), Vec::new());
        let worker = Worker::start("throttler", 8, move |backlog: Receiver<Job>, _| {
            let (mut desired, mut desired_at, mut patience) =
                (DesiredLimits::default(), Instant::now(), EXPIRY);
            loop {
                let first = backlog.recv_timeout(patience);
                let is_last = matches!(first, Err(RecvTimeoutError::Disconnected));
                let (mut newer, _done): (Vec<_>, Vec<_>) =
                    first.into_iter().chain(backlog.try_iter()).flatten().unzip();
                dying = news_of_dying.pop().unwrap_or(dying);
                if let Some(newest) = newer.pop() {
                    (desired, desired_at) = (newest, Instant::now());
                } else if is_last || desired_at.elapsed() >= EXPIRY {
                    (desired, desired_at) = (DesiredLimits::default(), Instant::now());
                }
                if !gate.is_open() {
                    desired = DesiredLimits::default();
                }
                // A dry run leaves an earlier agent's limits alone too.
                let report = match gate.is_dry_run() {
                    true => Report::default(),
                    false => carry_out(&mut applied, &desired, &dying),
                };
                let until_expiry = EXPIRY.saturating_sub(desired_at.elapsed());
                patience = if report.is_unfinished { BETWEEN_STEPS } else { until_expiry };
                reports.send_replace(report);
                if is_last {
                    break;
                }
            }
        })?;
        let exemptions = Exemptions { newest_dying, throttler: worker.sender() };
        Ok(Self { worker, report, exemptions })
    }

    pub(crate) fn exemptions(&self) -> Exemptions {
        self.exemptions.clone()
    }

    /// Sends the desired limits to the throttler's thread. The returned channel closes once they
    /// have been set, or have been dropped because the queue is full.
    pub fn order(&self, desired: DesiredLimits) -> oneshot::Receiver<()> {
        let (done, is_done) = oneshot::channel();
        self.worker.offer(Some((desired, done)));
        is_done
    }

    pub fn report(&self) -> Report {
        self.report.borrow().clone()
    }

    /// Waits for a report that is newer than the last one that this method waited for.
    pub async fn next_report(&mut self) {
        // `changed` fails only once the thread has ended, and no report will come then.
        if self.report.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Lifts every limit. Any that cannot be lifted within `patience` stay in the journal.
    pub fn finish(self, patience: Duration) {
        self.worker.finish(patience);
    }
}

fn carry_out(applied: &mut AppliedLimits, desired: &DesiredLimits, dying: &[PathBuf]) -> Report {
    let enable = |(cgroup, controller): &(Arc<Cgroup>, &str)| {
        let error = enable(cgroup, controller, desired.reflex).err()?;
        Some(format!("cannot enable the {controller} controller in /{}: {error}", cgroup.name()))
    };
    let refused: Vec<_> = desired.controllers.iter().filter_map(enable).collect();
    let limits = || desired.limits.iter().filter(|(cgroup, _)| !is_exempt(cgroup.path(), dying));
    let parts = |(cgroup, limit): &(Arc<Cgroup>, Limit)| {
        Vec::from_iter(
            on_each_top_device(limit, &desired.stacks).into_iter().map(|it| (cgroup.clone(), it)),
        )
    };
    let mut report = applied.reconcile(&Vec::from_iter(limits().flat_map(parts)));
    report.warnings.extend(refused);
    // The rules know a stack of block devices by one device number, so merge the results of its parts.
    let failed: Vec<_> = report.results.drain(..).filter(|it| it.failure.is_some()).collect();
    for (cgroup, limit) in limits() {
        let is_part = |it: &&LimitResult| {
            it.cgroup == cgroup.id()
                && on_each_top_device(limit, &desired.stacks)
                    .iter()
                    .any(|part| part.is_like(&it.limit))
        };
        let failure = failed.iter().find(is_part).and_then(|it| it.failure.clone());
        report.results.push(LimitResult { cgroup: cgroup.id(), limit: limit.clone(), failure });
    }
    report
}

fn on_each_top_device(limit: &Limit, stacks: &Stacks) -> Vec<Limit> {
    let &Limit::Disk { ref device, direction, bytes_per_second } = limit else {
        return vec![limit.clone()];
    };
    stacks
        .entrances(device)
        .into_iter()
        .map(|device| Limit::Disk { device, direction, bytes_per_second })
        .collect()
}

/// Enables a controller for the cgroup's children. A kernel with `CONFIG_RT_GROUP_SCHED` refuses
/// the `cpu` controller while a real-time thread is below the cgroup. Quotas matter more than the
/// reflex's priority, so the reflex then drops to nice -20.
fn enable(cgroup: &Cgroup, controller: &str, reflex: Option<Pid>) -> std::io::Result<()> {
    match (cgroup.enable(controller), reflex.filter(|it| sys::is_real_time(*it))) {
        (Err(error), Some(reflex))
            if controller == "cpu" && error.raw_os_error() == Some(libc::EINVAL) =>
        {
            sys::set_real_time(reflex, false)?;
            let enabled = cgroup.enable(controller);
            // If real-time priority is now refused, the status has a warning.
            let _ = sys::set_real_time(reflex, true);
            enabled
        }
        (outcome, _) => outcome,
    }
}
