//! One round of the control loop: measure, let each slower rule judge, and pass on what it decides.

use std::sync::Arc;

use anyhow::{Result, bail};
use levee_policies::eviction::Docket;
use levee_policies::interval::Interval;
use levee_policies::units::CgroupId;
use levee_policies::{cache, scratch, stall};
use sd_notify::NotifyState;

use super::discovery::Discovery;
use super::taints::Findings;
use super::{Control, supervisor};
use crate::probes::Probe;
use crate::reflex::Weights;
use crate::sense;

/// Ticks without a pass of the reflex after which the agent gives up. Counted rather than timed,
/// so that a pause of the whole process is not mistaken for it.
const MAX_SILENT_TICKS: u32 = 15;

impl Control {
    pub(super) fn tick(&mut self) -> Result<()> {
        self.silent_ticks += 1;
        self.recorder.totals.ticks += 1;
        self.take_events();
        if self.silent_ticks > MAX_SILENT_TICKS || self.reflex.has_ended() {
            bail!("the reflex has stopped working, so the node is not protected");
        }
        supervisor::tell(NotifyState::Watchdog);
        self.scan();

        let vmstat = std::fs::read_to_string("/proc/vmstat").unwrap_or_default();
        let Discovery { root, roster, .. } = &self.discovery;
        let snapshot = Arc::new(sense::snapshot::take(roster, &mut self.probes, &vmstat));
        let previous = std::mem::replace(&mut self.snapshot, snapshot.clone());
        self.reflex.link.send_weights(Weights::of(&previous, &snapshot));
        self.recorder.count_arrivals(&snapshot);
        if !self.probes.runs(Probe::Oom)
            && let Some(mut kills) = self.oom_counters.look(&vmstat, root, roster)
        {
            // Cgroup v1 does not count which limit ran out, so a shortage must have been seen.
            let is_short = self.report.pools.iter().any(|it| it.outlook.drop_off.is_some());
            kills.shared &= is_short || !root.is_legacy();
            let noted = self.recorder.note_kills(kills);
            self.file(noted);
        }
        self.taints.step_oom(&self.config.taints, None, &self.report, &mut self.store);
        if let Some(interval) = Interval::between(&previous, &snapshot) {
            self.judge(&interval);
        }
        self.reprieve();
        self.order_throttles();
        self.store.save();
        Ok(())
    }

    fn judge(&mut self, interval: &Interval<'_>) {
        let is_known = |id: &mut CgroupId| self.report.refused.contains(id);
        let retries_scratch = self.evictions.scratch_veto.take_if(is_known).is_some();
        let Self { config, store, report, recorder, rules, .. } = self;
        let docket = Docket {
            settings: &config.eviction,
            protect: &config.protect,
            history: &recorder.history,
            leaving: &report.victims,
            refused: &report.refused,
            budget: self.evictions.budget.left(&config.eviction, interval.now()),
            snapshot: interval.after,
        };
        let mut evictions = self.drain.step(&config.taints.need_to_stop, &docket, store);
        evictions.extend(stall::step(
            &mut self.stall,
            &config.memory,
            &config.protect,
            &self.snapshot,
        ));
        if let Some(node) = report.node() {
            let crowded = report.pools.iter().find_map(|status| status.crowded.clone());
            let memory = cache::Memory { total: node.total_bytes, free: report.free, crowded };
            let measured = (interval, &docket, memory);
            evictions.extend(rules.step(config, measured, store, &mut recorder.totals));
        }
        let mut request = |evictions| {
            let to = (&*self.reflex.link, &*store, &mut recorder.totals);
            self.evictions.request(&config.eviction, evictions, to)
        };
        request(evictions);

        let mut disks = config.scratch.clone();
        let more =
            self.discovery.scratch_dirs.iter().filter(|dir| !config.scratch.dirs.contains(dir));
        disks.dirs.extend(more.cloned());
        self.disks = self.scanner.poll(&disks, interval.after, &self.discovery.roster);
        self.scratch.watch(&config.scratch, self.disks.volumes.iter().flatten());
        if retries_scratch && self.disks.scans.is_empty() {
            self.disks.scans = self.scanner.returned().to_vec();
        }
        for scan in self.disks.scans.drain(..) {
            if request(scratch::step(&self.scratch, &config.scratch, &scan, &docket)) {
                self.scratch.evicted(scan);
            }
        }

        self.offer.step(
            (&config.capacity, self.discovery.configured),
            (interval, report, rules),
            store,
        );
        let findings = Findings {
            interval,
            volumes: &self.disks.volumes,
            capacity: self.offer.capacity.as_ref(),
            cpu: &rules.cpu.outcome,
            disk: &rules.disk.outcome,
        };
        self.taints.step(config, &findings, store);
    }
}
