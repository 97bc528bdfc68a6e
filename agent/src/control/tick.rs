//! One round of the control loop: measure, let each slower rule judge, and pass on what it decides.

use std::sync::Arc;

use anyhow::{Result, bail};
use levee_policies::interval::Interval;
use levee_policies::scratch::Volume;
use levee_policies::snapshot::{Pool, Snapshot};
use levee_policies::units::{CgroupId, Moment};
use levee_policies::{cache, scratch};
use sd_notify::NotifyState;

use super::discovery::Discovery;
use super::taints::Findings;
use super::{Control, supervisor};
use crate::flight::{Decision, Judged};
use crate::judge::Circumstances;
use crate::probes::{Probe, Totals};
use crate::reflex::Weights;
use crate::sense::snapshot;
use crate::sys;

/// Ticks without a pass of the reflex after which the agent gives up. Counted rather than timed,
/// so that a pause of the whole process is not mistaken for it.
const MAX_SILENT_TICKS: u32 = 15;

impl Control {
    /// Returns false if it was left out, which one that `is_wanted` never is.
    pub(super) fn tick(&mut self, is_wanted: bool) -> Result<bool> {
        self.silent_ticks += 1;
        self.take_events();
        if self.silent_ticks > MAX_SILENT_TICKS || self.reflex.has_ended() {
            bail!("the reflex has stopped working, so the node is not protected");
        }
        supervisor::tell(NotifyState::Watchdog);
        let is_due = is_wanted || !self.may_rest(sys::now());
        if is_due && self.discovery.is_due() {
            self.scan();
        }
        let read = self.probes.loaded.as_mut().map(|it| it.counters.read(&self.discovery.roster));
        let (totals, now) = (read.unwrap_or_default(), sys::now());
        let is_stirred = self.is_stirred(&totals, now);
        if !is_due && !is_stirred {
            self.rest.skipped += 1;
            return Ok(false);
        }
        let ends_rest = std::mem::take(&mut self.rest.skipped) > 0 && is_stirred;
        self.measure((totals, now), ends_rest);
        Ok(true)
    }

    fn measure(&mut self, totals: (Totals, Moment), ends_rest: bool) {
        self.tally.totals.ticks += 1;
        self.read_throttlers_report();
        let vmstat = std::fs::read_to_string("/proc/vmstat").unwrap_or_default();
        let Discovery { root, roster, .. } = &self.discovery;
        let snapshot = self.sampler.take(roster, &self.probes, totals, &vmstat, &self.snapshot);
        let snapshot = Arc::new(Snapshot {
            ends_rest,
            memory_total_bytes: self.report.node().map(|node| node.total_bytes),
            failed_limits: self.throttles.failed.clone(),
            ..snapshot
        });
        let previous = std::mem::replace(&mut self.snapshot, snapshot.clone());
        let pinned = match &roster.scope {
            Some(scope) => scope.cgroup.charged_usage().map(|usage| usage.total()),
            None => snapshot::pinned(&vmstat),
        };
        pinned.into_iter().for_each(|pinned| self.growth.note(&snapshot, pinned));
        self.reflex.link.send_weights(Weights::new(&snapshot, self.growth.clone()));
        self.inspect();
        if !self.probes.runs(Probe::Memory) {
            self.oom_priority.check(snapshot.running_offline().map(|it| it.workload.id).collect());
        }
        self.tally.count_arrivals(&snapshot);
        if !self.probes.runs(Probe::Oom)
            && let Some(mut kills) = self.oom_counters.look(&vmstat, root, roster)
        {
            // Cgroup v1 does not count which limit ran out, so a shortage must have been seen.
            let is_short = self.report.pools.iter().any(|it| it.outlook.drop_off.is_some());
            kills.shared &= is_short || !root.is_legacy();
            let noted = self.tally.note_kills(kills);
            self.file(noted);
        }
        self.taints.step_oom(&self.config.taints, None, &self.report, &mut self.store);
        if let Some(interval) = Interval::between(&previous, &snapshot) {
            self.silence.step(&interval);
            self.judge(&interval);
        }
        self.speed.refresh();
        self.evictions.forget_disk_heavy();
        self.reprieve();
        self.order_throttles();
        self.store.save();
    }

    fn judge(&mut self, interval: &Interval<'_>) {
        let is_known = |id: &mut CgroupId| self.report.refused.contains(id);
        let retries_scratch = self.evictions.scratch_veto.take_if(is_known).is_some();
        let circumstances = self.circumstances(interval.now());
        let mut ruling = self.rules.step(&self.config, (interval, &self.snapshot), &circumstances);
        let mut decisions = Decision::of_ruling(&ruling);
        ruling.notices.drain(..).for_each(|(notice, mode)| self.take_notice(notice, mode));
        let Self { config, store, report, tally, rules, .. } = self;
        let docket = circumstances.docket(config, interval.after);
        let mut evictions = self.drain.step(&config.taints.need_to_stop, &docket, store);
        evictions.append(&mut ruling.evictions);
        let mut request = |evictions| {
            let to = (&*self.reflex.link, &*store, &mut tally.totals);
            self.evictions.request(&config.eviction, evictions, to)
        };
        request(evictions);

        let mut disks = config.scratch.clone();
        let more = self
            .discovery
            .survey
            .scratch_dirs
            .iter()
            .filter(|dir| !config.scratch.dirs.contains(dir));
        disks.dirs.extend(more.cloned());
        self.disks = self.scanner.poll(&disks, interval.after, &self.discovery.roster);
        self.scratch.watch(&config.scratch, self.disks.volumes.iter().flatten());
        self.scratch.watch_inodes(&config.scratch, &self.disks.inodes);
        if retries_scratch && !self.disks.has_scans() {
            self.disks.scans = self.scanner.returned().to_vec();
            self.disks.inode_scans = self.scanner.returned_inode_scans().to_vec();
        }
        let (mut scans, mut inode_scans) = (Vec::new(), Vec::new());
        for scan in self.disks.scans.drain(..) {
            let evictions = scratch::step(&self.scratch, &config.scratch, &scan, &docket);
            decisions.extend(evictions.iter().map(Decision::of_eviction));
            scans.push((self.scratch.clone(), scan.clone()));
            if request(evictions) {
                self.scratch.evicted(scan);
            }
        }
        for scan in self.disks.inode_scans.drain(..) {
            let evictions = scratch::step_inodes(&self.scratch, &config.scratch, &scan, &docket);
            decisions.extend(evictions.iter().map(Decision::of_eviction));
            inode_scans.push((self.scratch.clone(), scan.clone()));
            if request(evictions) {
                self.scratch.evicted(scan.in_bytes());
            }
        }

        self.offer.step(
            (&config.capacity, self.discovery.survey.configured),
            (interval, report, rules),
            store,
        );
        let fullness = |it: &Option<Volume>| Some(it.as_ref()?.or_fuller(&self.disks.inodes));
        let findings = Findings {
            interval,
            volumes: &Vec::from_iter(self.disks.volumes.iter().map(fullness)),
            capacity: self.offer.capacity.as_ref(),
            cpu: &rules.cpu.outcome,
            disk: &rules.disk.outcome,
        };
        self.taints.step(config, &findings, store);
        self.flight.add_tick(interval, Judged { circumstances, scans, inode_scans, decisions });
        self.flight.rotate(&self.rules, &self.snapshot);
    }

    fn circumstances(&self, now: Moment) -> Circumstances {
        let (report, settings) = (&self.report, &self.config.eviction);
        let crowded = report.pools.iter().find_map(|status| status.crowded.clone());
        let memory =
            |node: &Pool| cache::Memory { total: node.total_bytes, free: report.free, crowded };
        Circumstances {
            history: self.tally.history.clone(),
            leaving: report.victims.clone(),
            refused: report.refused.clone(),
            spent: settings.budget - self.evictions.budget.left(settings, now),
            memory: report.node().map(memory),
        }
    }
}
