//! Putting the engine's limits in force, and answering long waits between ticks.

use levee_common::LongWaitReport;
use levee_policies::contention::cpu::LongWaits;
use levee_policies::engine::{AttemptedThrottle, EngineEvent};
use levee_policies::settings::Mode;
use levee_policies::throttle::Notice;
use levee_policies::units::CgroupId;
use tokio::sync::oneshot;

use super::Control;
use crate::act::actuators::WantedLimits;
use crate::cgroup::cpuset;
use crate::model::audit::Record;
use crate::model::roster::Member;
use crate::sys;

impl Control {
    /// Gives the throttler all the limits that should be in force. The returned channel closes once
    /// they have been set.
    pub(super) fn set_limits(&mut self) -> oneshot::Receiver<()> {
        self.audit_attempted_throttles();
        let (roster, settings) = (&self.discovery.roster, &self.configuration.rules);
        let may_enable = self.configuration.in_effect.enable_controllers;
        let controllers: Vec<_> =
            settings.contention.controllers().filter(|_| may_enable).collect();
        let mut controllers = roster.places_for(&controllers);
        let cpu = &settings.contention.cpu;
        let has_pool =
            cpu.mode == Mode::Enforce && cpu.pool && self.observer.snapshot.cpu_layout.is_some();
        if has_pool && may_enable && cpuset::is_safe_to_enable() {
            controllers.extend(roster.places_for_cpuset());
        }
        if let Some(watcher) = &mut self.observer.probes.tail_watcher {
            let long_wait = cpu.long_wait().filter(|_| self.observer.snapshot.cpu_layout.is_some());
            watcher.configure(long_wait, self.engine.can_shrink_cpu_pool(settings));
        }
        let mut network = self.engine.network_allowances(settings);
        // With nothing to limit, the allowance would only cost online packets time.
        network.retain(|_| roster.offline_tops().next().is_some());
        let wanted = WantedLimits {
            network,
            limits: self.engine.limits(settings, &roster.offline_tier(), &self.observer.snapshot),
            controllers,
            stacks: self.observer.sampler.stacks.clone(),
        };
        self.actuators.set_limits(wanted, roster)
    }

    /// Audits new throttles. Each is audited only once the throttler has reported whether it was set.
    pub(super) fn audit_attempted_throttles(&mut self) {
        for AttemptedThrottle { throttle, case, failure } in
            self.actuators.take_attempted_throttles()
        {
            let record = match failure {
                None => self
                    .records
                    .tally
                    .note_notice(&Notice::Throttled(throttle, case), Mode::Enforce),
                Some(why) => Record::of_failed_throttle(&throttle, &case, &why),
            };
            self.records.store.audit(record);
        }
    }

    /// Passes the probe's newest report of long waits to the engine, and sets the pool that results.
    pub(super) fn answer_long_waits(&mut self) {
        let report = self.observer.probes.tail_watcher.as_mut().and_then(|it| it.newest_report());
        if let Some(waits) = report.and_then(|report| self.describe_long_waits(report)) {
            self.pace.mark_active();
            let before = self.engine.rules.cpu.outcome.shared.clone();
            self.tell_engine(EngineEvent::LongWaits(waits));
            if self.engine.rules.cpu.outcome.shared != before {
                self.set_limits();
            }
        }
    }

    /// Returns `None` if the service or the job that it waited behind is not known. The next tick
    /// then finds the waits in the histogram.
    fn describe_long_waits(&self, report: LongWaitReport) -> Option<LongWaits> {
        let roster = &self.discovery.roster;
        let service =
            roster.member(CgroupId(report.service)).filter(|it| roster.is_latency_sensitive(it))?;
        Some(LongWaits {
            service: service.workload.clone(),
            blocker: roster.find_offline(CgroupId(report.blocker))?.workload,
            cpu: report.cpu.try_into().ok()?,
            allowed_cpus: report.allowed_cpus as usize,
            hit_cpu_limit: self.has_hit_cpu_limit(service)?,
            at: sys::now(),
        })
    }

    /// Whether a CPU quota has held the workload back since the last snapshot, or since its start if it is newer.
    fn has_hit_cpu_limit(&self, Member { workload, cgroup, .. }: &Member) -> Option<bool> {
        let with_quota = self.discovery.roster.parents_with_quota.iter();
        let ancestors = with_quota.filter(|it| cgroup.path().starts_with(it.path()));
        let now = cgroup.cpu(ancestors.map(|it| it.throttled_periods()).sum())?;
        let sample =
            self.observer.snapshot.workloads.iter().find(|it| it.workload.id == workload.id);
        let then = sample.and_then(|sample| sample.cpu).unwrap_or_default();
        Some(now.throttled_periods > then.throttled_periods)
    }
}
