//! Giving the throttler its orders, and auditing a throttle only once it has been set.

use std::collections::BTreeSet;

use levee_policies::decision::Case;
use levee_policies::settings::Mode;
use levee_policies::throttle::{Limit, Notice, Throttle};
use levee_policies::units::CgroupId;
use tokio::sync::oneshot;
use tracing::warn;

use super::{Control, orders};
use crate::audit::Record;
use crate::throttler::{Orders, Verdict};

/// What the control loop knows of the throttler's work.
#[derive(Default)]
pub struct Throttles {
    /// Those that a rule has begun, and that the throttler has yet to report on.
    unconfirmed: Vec<(Throttle, Case)>,
    /// Those that it could not set, by its last report.
    pub failed: Vec<(CgroupId, Limit)>,
    /// Its warnings that have been logged.
    warnings: BTreeSet<String>,
}

impl Throttles {
    pub fn awaits_report(&self) -> bool {
        !self.unconfirmed.is_empty()
    }
}

impl Control {
    pub(super) fn order_throttles(&mut self) -> oneshot::Receiver<()> {
        self.read_throttlers_report();
        let (roster, dying) = (&self.discovery.roster, &self.report.dying);
        let orders = orders::orders(&self.rules, &self.config, roster, &self.snapshot, dying);
        // A throttle that is no longer ordered will never be reported on.
        self.throttles.unconfirmed.retain(|(Throttle { workload, limit }, _)| {
            orders.limits.iter().any(|(cgroup, it)| cgroup.id() == workload.id && it.is_like(limit))
        });
        let (stacks, reflex) = (self.sampler.stacks.clone(), Some(self.reflex.thread_id));
        self.throttler.order(Orders { stacks, reflex, ..orders })
    }

    /// Audits a rule's notice, now or once the throttler has reported on it.
    pub(super) fn take_notice(&mut self, notice: Notice, mode: Mode) {
        match notice {
            Notice::Throttled(throttle, case) if mode == Mode::Enforce => {
                self.throttles.unconfirmed.push((throttle, case));
            }
            // There is nothing to lift.
            Notice::Lifted(it, _) if self.snapshot.has_failed(it.workload.id, &it.limit) => {}
            notice => self.store.audit(self.tally.note_notice(&notice, mode)),
        }
    }

    pub(super) fn read_throttlers_report(&mut self) {
        let report = self.throttler.report();
        let warnings = BTreeSet::from_iter(report.warnings);
        warnings.difference(&self.throttles.warnings).for_each(|warning| warn!("{warning}"));
        self.throttles.warnings = warnings;
        for (throttle, case) in std::mem::take(&mut self.throttles.unconfirmed) {
            let is_about = |it: &&Verdict| {
                it.cgroup == throttle.workload.id && it.limit.is_like(&throttle.limit)
            };
            match report.verdicts.iter().find(is_about).map(|verdict| &verdict.failure) {
                None => self.throttles.unconfirmed.push((throttle, case)),
                Some(None) => self.store.audit(
                    self.tally.note_notice(&Notice::Throttled(throttle, case), Mode::Enforce),
                ),
                Some(Some(why)) => {
                    self.store.audit(Record::of_failed_throttle(&throttle, &case, why))
                }
            }
        }
        let failed = report.verdicts.into_iter().filter(|verdict| verdict.failure.is_some());
        self.throttles.failed = failed.map(|verdict| (verdict.cgroup, verdict.limit)).collect();
    }
}
