//! One round of the control loop: observe the node, tick the engine, and apply its plan.

use std::sync::Arc;

use anyhow::{Result, bail};
use levee_policies::contention::cache;
use levee_policies::engine::{EngineEvent, NodeFacts, Plan, ReflexSummary, TickInput, idle};
use levee_policies::interval::Interval;
use levee_policies::settings::Mode;
use levee_policies::snapshot::Snapshot;
use levee_policies::units::Moment;
use sd_notify::NotifyState;

use super::{Control, supervisor};
use crate::daemon::reflex::{Request, UsageCache};
use crate::model::audit::{Action, Record};
use crate::model::status::Probe;
use crate::observe::observer::SnapshotInput;
use crate::observe::probes::Totals;
use crate::record::flight::{Decision, TickRecord};
use crate::sys;

/// The agent exits after this many ticks without a pass of the reflex. It counts ticks rather than
/// time, so that a stop of the whole process is not mistaken for a hung reflex.
const MAX_SILENT_TICKS: u32 = 15;

/// The state that decides when the next tick is needed.
#[derive(Default)]
pub struct Pace {
    idle: idle::State,
    /// The number of ticks that have been skipped since the last full one, because the node was idle.
    skipped_ticks: u32,
    /// The number of ticks since the reflex last reported.
    pub silent_ticks: u32,
    /// The page cache has begun to fill quickly, so the next tick should come early.
    pub is_cache_surging: bool,
}

impl Pace {
    /// Ends the loop's rest. Call it for activity that the probes' totals do not show.
    pub fn mark_active(&mut self) {
        self.idle.mark_active(sys::now());
    }

    pub fn has_skipped_ticks(&self) -> bool {
        self.skipped_ticks > 0
    }
}

impl Control {
    /// Returns false if the tick was skipped because the node is idle. `is_forced` prevents that.
    pub(super) fn tick(&mut self, is_forced: bool) -> Result<bool> {
        self.pace.silent_ticks += 1;
        self.take_reflex_events();
        if self.pace.silent_ticks > MAX_SILENT_TICKS || self.reflex.has_ended() {
            bail!("the reflex has stopped working, so the node is not protected");
        }
        supervisor::tell(NotifyState::Watchdog);
        let is_due = is_forced || !self.may_skip_tick(sys::now());
        if is_due && self.discovery.is_due() {
            self.scan();
        }
        let roster = &self.discovery.roster;
        let (totals, now) = (self.observer.read_totals(roster), sys::now());
        let levels = self.configuration.rules.wake_levels();
        let is_active = idle::step(&mut self.pace.idle, levels, totals.activity(roster), now)
            || totals.is_incomplete;
        if !is_due && !is_active {
            self.pace.skipped_ticks += 1;
            return Ok(false);
        }
        let ends_idle_spell = std::mem::take(&mut self.pace.skipped_ticks) > 0 && is_active;

        let previous = self.observe(totals, now, ends_idle_spell);
        self.follow_jobs();
        self.share_measurements();
        self.observe_admitted_jobs();
        let snapshot = self.observer.snapshot.clone();
        if let Some(interval) = Interval::between(&previous, &snapshot) {
            self.observer.check_health(&interval);
            let enforces = self.configuration.rules.memory.mode == Mode::Enforce;
            self.records.usage.note_tick(
                &interval,
                &self.discovery.roster,
                self.report.node(),
                enforces,
            );
            let plan = self.tick_engine(&interval, &snapshot);
            self.apply(plan);
        }
        self.set_limits();
        self.audit_stop_command();
        Ok(true)
    }

    /// Whether a tick may be skipped, unless the probes' totals show activity.
    fn may_skip_tick(&self, now: Moment) -> bool {
        self.pace.idle.is_idle(now)
            && self
                .engine
                .may_skip_tick(&self.configuration.rules, now.since(self.observer.snapshot.at))
            // Without the `network` probe, nothing is done about traffic in any case.
            && Probe::ALL.into_iter().all(|probe| probe == Probe::Network || self.observer.probes.runs(probe))
            && self.admission.queue.is_idle()
            && self.discovery.is_settled()
            && self.report.victims.is_empty()
            && !self.records.recorder.is_recording()
    }

    /// Takes a new snapshot, passes it to the parts that need it, and returns the previous snapshot.
    fn observe(
        &mut self,
        totals: Totals,
        totals_read_at: Moment,
        ends_idle_spell: bool,
    ) -> Arc<Snapshot> {
        self.audit_attempted_throttles();
        let Self { configuration, observer, discovery, actuators, report, .. } = self;
        let measurement = observer.take_snapshot(SnapshotInput {
            config: &configuration.in_effect,
            roster: &discovery.roster,
            root: &discovery.root,
            report,
            totals,
            totals_read_at,
            ends_idle_spell,
            failed_limits: actuators.limit_results.failed(),
        });
        let snapshot = &observer.snapshot;
        observer.inspect(discovery.roster.clone(), report);
        if !observer.probes.runs(Probe::Memory) {
            actuators
                .oom_priority
                .check(snapshot.running_offline().map(|it| it.workload.id).collect());
        }
        self.records.tally.note_tick(snapshot);
        let reclaimed = self.records.tally.note_cache_reclaim(report.reclaimed_cache_bytes);
        reclaimed.into_iter().for_each(|record| self.records.store.audit(record));
        if let Some(kills) = measurement.oom_kills {
            self.records.usage.period.kernel_oom_kills += kills.count;
            let noted = self.records.tally.note_kills(kills);
            self.audit_and_taint(noted);
        }
        measurement.previous
    }

    /// Gives the reflex what the last snapshot says of the workloads.
    fn share_measurements(&self) {
        let (snapshot, growth) = (&self.observer.snapshot, self.observer.growth.clone());
        let rules = &self.configuration.rules;
        let usage_cache =
            UsageCache::new(snapshot, growth).with_jobs(&self.jobs.runs, snapshot.at).ranked(
                snapshot,
                &self.discovery.roster,
                &self.report,
                (rules.memory.victim_order, &rules.protect),
            );
        self.reflex.link.send_usage_cache(usage_cache);
    }

    /// Gathers the engine's input, runs it, and gives both input and plan to the recorder.
    fn tick_engine(&mut self, interval: &Interval<'_>, snapshot: &Arc<Snapshot>) -> Plan {
        let (settings, roster) = (&self.configuration.rules, &self.discovery.roster);
        let reflex = self.reflex_summary(interval.now());
        let mut scratch = settings.scratch.clone();
        let of_platforms = self.discovery.survey.scratch_dirs.iter();
        scratch
            .dirs
            .extend(of_platforms.filter(|dir| !settings.scratch.dirs.contains(dir)).cloned());
        let (scans, inode_scans) = self.observer.read_scratch_disks(
            &scratch,
            roster,
            self.engine.wants_last_scans(&reflex),
        );
        let (node, scratch_state) = (self.node_facts(), self.engine.scratch.clone());

        let input = TickInput {
            interval,
            snapshot,
            reflex: &reflex,
            node: Some(&node),
            scans: &scans,
            inode_scans: &inode_scans,
        };
        let plan = self.engine.tick(settings, &input);

        let recorder = &mut self.records.recorder;
        let selector_inputs = (roster.members.iter())
            .filter(|member| recorder.wants_selector_input(member.workload.id))
            .filter_map(|it| Some((it.workload.id, self.discovery.platforms.selector_input(it)?)))
            .collect();
        let record = TickRecord {
            events: Vec::new(),
            reflex,
            node: Some(node),
            scans: scans.into_iter().map(|scan| (scratch_state.clone(), scan)).collect(),
            inode_scans: inode_scans
                .into_iter()
                .map(|scan| (scratch_state.clone(), scan))
                .collect(),
            decisions: Decision::of_plan(&plan, settings),
            selector_inputs,
        };
        recorder.record_tick(interval, record);
        recorder.rotate_if_full(&self.engine, snapshot);
        plan
    }

    fn reflex_summary(&self, now: Moment) -> ReflexSummary {
        let (report, settings) = (&self.report, &self.configuration.rules.eviction);
        let crowded = report.pools.iter().find_map(|status| status.crowded.clone());
        ReflexSummary {
            history: report.history.clone(),
            leaving: report.victims.clone(),
            refused: report.refused.clone(),
            spent: settings.budget - report.budget.left(settings, now),
            memory: report.node().map(|node| cache::Memory {
                total: node.total_bytes,
                free: report.free,
                crowded,
            }),
        }
    }

    fn node_facts(&self) -> NodeFacts {
        let (report, disks) = (&self.report, &self.observer.disks);
        let pools = report.pools.iter().filter(|status| !status.is_threshold);
        NodeFacts {
            memory: report.node().cloned(),
            pools: report
                .unreadable_pools
                .is_empty()
                .then(|| pools.map(|it| it.pool.clone()).collect()),
            memory_alarm: report
                .pools
                .iter()
                .filter_map(|it| Some(it.outlook.drop_off?.into()))
                .max(),
            is_memory_unrelieved: report.pools.iter().any(|status| status.unrelieved),
            volumes: disks.volumes.clone(),
            inodes: disks.inodes.clone(),
            scheduler_size: self.discovery.survey.scheduler_size(),
            architecture: std::env::consts::ARCH.into(),
            unix_seconds: jiff::Timestamp::now().as_second(),
        }
    }

    /// Tells the engine of something that cannot wait for the next tick.
    pub(super) fn tell_engine(&mut self, event: EngineEvent) {
        let settings = &self.configuration.rules;
        let plan = self.engine.on(settings, &event);
        self.records.recorder.add_event(event, Decision::of_plan(&plan, settings));
        self.apply(plan);
    }

    fn apply(&mut self, Plan { notices, evictions, taints, offer, stop_command }: Plan) {
        if !evictions.is_empty() {
            self.reflex.link.request(Request::Evict(evictions));
        }
        let (store, tally) = (&mut self.records.store, &mut self.records.tally);
        for (notice, mode) in notices {
            if let Some(notice) =
                self.actuators.limit_results.admit(notice, mode, &self.observer.snapshot)
            {
                store.audit(tally.note_notice(&notice, mode));
            }
        }
        let mut records = Vec::from_iter(offer.iter().map(Record::of_offer));
        records
            .extend(taints.iter().filter_map(|decision| store.checkpoint.apply_decision(decision)));
        store.checkpoint.capacity = self.engine.earned_capacity();
        store.checkpoint.usage_history = self.engine.capacity_state().history();
        store.checkpoint.stop_command_ran |= stop_command == Some(Mode::Enforce);
        store.save();
        if let Some(mode) = stop_command {
            let words = &self.configuration.rules.taints.need_to_stop.stop_command;
            let started = (mode == Mode::Enforce).then(|| self.actuators.stop_command.start(words));
            records.push(
                Record::of_stop_command(words, mode).with_failure(started.and_then(Result::err)),
            );
        }
        records.into_iter().for_each(|record| store.audit(record));
    }

    fn audit_stop_command(&mut self) {
        if let Some(status) = self.actuators.stop_command.poll() {
            let result =
                if status.success() { "succeeded".into() } else { format!("FAILED: {status}") };
            self.records
                .store
                .audit(Record::new(Action::StopCommand, format!("the stop command {result}")));
        }
    }
}
