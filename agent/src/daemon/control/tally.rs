//! Turning the reflex's events into audit records, counts and causes for a taint.

use std::collections::VecDeque;
use std::time::Duration;

use levee_common::Alarm;
use levee_policies::decision::{Eviction, Rule};
use levee_policies::engine::RuleSettings;
use levee_policies::settings::Mode;
use levee_policies::snapshot::Snapshot;
use levee_policies::taints::Cause;
use levee_policies::throttle::Notice;
use levee_policies::units::{Bytes, CgroupId, Moment, Name};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::daemon::reflex::Event;
use crate::model::audit::{Action, Record};
use crate::model::roster::Roster;
use crate::model::status::Totals;
use crate::observe::oom::Kills;
use crate::sys;

/// The least time between two records of holds on one workload. Holds can occur many times a second.
const HOLD_RECORD_GAP: Duration = Duration::from_secs(10);
/// A refusal to evict one workload is recorded at most this often.
const REFUSAL_RECORD_GAP: Duration = Duration::from_secs(60);
const CACHE_RECLAIM_RECORD_GAP: Duration = Duration::from_secs(300);
const MAX_DISK_HEAVY: usize = 32;
/// How long a job stays listed as disk-heavy. It is long enough to cover a daily job's next run.
const DISK_HEAVY_FOR: Duration = Duration::from_secs(48 * 3600);

#[derive(Default)]
pub struct Tally {
    pub totals: Totals,
    /// The latest jobs that were evicted for their use of a scratch disk, the newest first.
    pub disk_heavy: VecDeque<(Name, Moment)>,
    holds: RecordLimiter,
    refusals: RecordLimiter,
    /// The total of reclaimed cache that has been recorded, and when that last was.
    recorded_reclaim: (Bytes, Option<Moment>),
    /// The offline workloads that were running at the last tick, or have been evicted since.
    counted: FxHashSet<CgroupId>,
}

/// When one kind of event was last recorded for each workload.
#[derive(Default)]
struct RecordLimiter(FxHashMap<CgroupId, Moment>);

impl RecordLimiter {
    fn admits(&mut self, workload: CgroupId, gap: Duration) -> bool {
        let now = sys::now();
        self.0.retain(|_, at| now.since(*at) < gap);
        !self.0.contains_key(&workload) && self.0.insert(workload, now).is_none()
    }
}

pub struct Noted {
    pub record: Record,
    /// The cause for the OOM taint, if the event calls for that taint.
    pub oom_cause: Option<Cause>,
}

impl Tally {
    /// Counts the tick, and any offline workloads that have started. Their total is the denominator
    /// of the eviction rate.
    pub fn note_tick(&mut self, snapshot: &Snapshot) {
        let running: FxHashSet<_> = snapshot.running_offline().map(|it| it.workload.id).collect();
        self.totals.ticks += 1;
        self.totals.offline_workloads += running.difference(&self.counted).count() as u64;
        self.counted = running;
        self.disk_heavy.retain(|(_, at)| snapshot.at.since(*at) < DISK_HEAVY_FOR);
    }

    /// Returns a record of the cache that has been reclaimed, if one is due. `total` is since the start.
    pub fn note_cache_reclaim(&mut self, total: Bytes) -> Option<Record> {
        let ((recorded, at), now) = (self.recorded_reclaim, sys::now());
        let is_due =
            total > recorded && at.is_none_or(|at| now.since(at) >= CACHE_RECLAIM_RECORD_GAP);
        is_due.then(|| {
            self.recorded_reclaim = (total, Some(now));
            Record::of_cache_reclaim(total - recorded)
        })
    }

    fn count_eviction(&mut self, eviction: &Eviction) {
        if eviction.mode != Mode::Enforce {
            *self.totals.observed_evictions.entry(eviction.rule).or_default() += 1;
            return;
        }
        let workload = &eviction.victim.workload;
        *self.totals.evictions.entry(eviction.rule).or_default() += 1;
        self.totals.offline_workloads += u64::from(self.counted.insert(workload.id));
        if eviction.rule == Rule::Scratch {
            self.disk_heavy.retain(|(job, _)| job != workload.job());
            self.disk_heavy.push_front((workload.job().clone(), sys::now()));
            self.disk_heavy.truncate(MAX_DISK_HEAVY);
        }
    }

    /// Counts a reflex event and makes its audit record. Returns `None` for an event that gets no record.
    pub fn note(
        &mut self,
        event: Event,
        roster: &Roster,
        settings: &RuleSettings,
    ) -> Option<Noted> {
        let mode = settings.memory.mode;
        let dry_run = mode != Mode::Enforce;
        let (record, oom_cause) = match event {
            Event::Evicted { eviction, reaction, failure, .. } => {
                if failure.is_none() {
                    self.count_eviction(&eviction);
                }
                let is_extreme_kill = eviction.rule.is_extreme() && eviction.mode == mode;
                let record = Record::of_eviction(&eviction, reaction).with_failure(failure);
                (record, is_extreme_kill.then_some(Cause::ExtremeKill))
            }
            Event::LeftToPlatform(eviction) => {
                self.count_eviction(&eviction);
                (
                    Record::of_eviction(&eviction, None),
                    eviction.rule.is_extreme().then_some(Cause::ExtremeKill),
                )
            }
            Event::Refused { eviction, .. } | Event::OverBudget(eviction)
                if !self.refusals.admits(eviction.victim.workload.id, REFUSAL_RECORD_GAP) =>
            {
                return None;
            }
            Event::Refused { eviction, reason } => {
                (Record::of_platform_refusal(&eviction, &reason), None)
            }
            Event::OverBudget(eviction) => {
                self.totals.refused_evictions += 1;
                (Record::of_over_budget(&eviction, &settings.eviction), None)
            }
            Event::Hastened { eviction, failure } => {
                let mut record =
                    Record { action: Action::Kill, ..Record::of_eviction(&eviction, None) };
                record.summary = format!("its grace was cut short: {}", record.summary);
                (
                    record.with_failure(failure),
                    eviction.rule.is_extreme().then_some(Cause::ExtremeKill),
                )
            }
            Event::Overdue { workload, failure } => {
                let summary = format!("{workload} did not leave within its grace, and was killed");
                let record =
                    Record { workload: Some(workload), ..Record::new(Action::Kill, summary) };
                (record.with_failure(failure), None)
            }
            Event::Asking(_) | Event::Surge | Event::OomScore(_) => return None,
            Event::BackingOff(waiting) => (Record::of_back_off(&waiting), None),
            Event::Parking { change, pool, is_for_real } => {
                let record = Record::of_parking(&change, pool.map(|pool| *pool), is_for_real)?;
                self.totals.parks += u64::from(is_for_real && record.action == Action::Park);
                (record, None)
            }
            Event::LeftBehind { workload, left, is_surprise } => {
                (Record::of_left_behind(&workload, left, is_surprise), None)
            }
            Event::Repaired { workload, pid } => {
                let workload = name_of(roster, workload.0);
                let who = workload.as_ref().map_or("offline work", Name::as_str);
                let summary = format!(
                    "resumed process {pid}, which had stopped because a process of {who} was held"
                );
                (Record { workload, ..Record::new(Action::Repair, summary) }, None)
            }
            Event::Stuck(name) => {
                let summary = format!(
                    "{name} was killed but still has processes; its memory no longer counts as returning"
                );
                (Record { workload: Some(name), ..Record::new(Action::Stuck, summary) }, None)
            }
            Event::NoRelief(case) => {
                self.totals.no_reliefs += 1;
                (Record::of_no_relief(&case, mode), Some(Cause::NoRelief))
            }
            Event::DropOff(status) => {
                self.totals.drop_offs += u64::from(status.outlook.drop_off.is_some());
                (Record { dry_run, ..Record::of_drop_off(&status) }, None)
            }
            Event::Resumed { workload, .. } if !self.holds.admits(workload, HOLD_RECORD_GAP) => {
                return None;
            }
            Event::Resumed { workload, after } => {
                let workload = name_of(roster, workload.0);
                let who = workload.as_ref().map_or("offline work", Name::as_str);
                let summary =
                    format!("{who} was held at the reserve for {after:.1?}, then resumed");
                (Record { workload, ..Record::new(Action::Hold, summary) }, None)
            }
            Event::KernelOom(alarm) => return Some(self.note_oom(alarm, roster)),
        };
        Some(Noted { record, oom_cause })
    }

    fn note_oom(&mut self, alarm: Alarm, roster: &Roster) -> Noted {
        self.totals.kernel_oom_kills += 1;
        let limit = roster.limits.iter().find(|limit| limit.cgroup.id().0 == alarm.detail);
        let is_scope = roster.scope.as_ref().is_some_and(|it| it.cgroup.id().0 == alarm.detail);
        let (why, shared) = match (alarm.kind, limit) {
            (Alarm::OOM_NODE, _) => ("the node was out of memory".into(), true),
            (Alarm::OOM_LIMIT, Some(limit)) => {
                (format!("the shared limit of {} ran out", limit.cgroup.name()), true)
            }
            (Alarm::OOM_LIMIT, None) if is_scope => ("the scope's limit ran out".into(), true),
            (Alarm::OOM_LIMIT, None) => ("a limit that is not shared ran out".into(), false),
            (Alarm::OOM_NUMA, _) => {
                ("the NUMA nodes of a cpuset or a memory policy were out of memory".into(), true)
            }
            _ => ("SysRq called for it".into(), false),
        };
        self.totals.node_oom_kills += u64::from(shared);
        let workload = name_of(roster, alarm.workload);
        let home = workload.as_ref().map_or("no listed workload", Name::as_str);
        let summary = format!("the kernel killed process {} of {home}: {why}", alarm.pid);
        let record = Record { workload, ..Record::new(Action::KernelOom, summary) };
        Noted { record, oom_cause: shared.then_some(Cause::KernelOom) }
    }

    pub fn note_notice(&mut self, notice: &Notice, mode: Mode) -> Record {
        if let (Notice::Throttled(throttle, _), Mode::Enforce) = (notice, mode) {
            *self.totals.throttles.entry(throttle.limit.kind().into()).or_default() += 1;
        }
        self.totals.no_reliefs += u64::from(matches!(notice, Notice::NoRelief(..)));
        Record::of_notice(notice, mode)
    }

    /// Counts and records kernel OOM kills that were detected without the `oom` probe.
    pub fn note_kills(&mut self, Kills { count, shared }: Kills) -> Noted {
        self.totals.kernel_oom_kills += count;
        self.totals.node_oom_kills += if shared { count } else { 0 };
        let what = if shared { "the node or a shared limit" } else { "a limit that is not shared" };
        let summary = format!("the kernel killed {count} process(es): {what} ran out");
        Noted {
            record: Record::new(Action::KernelOom, summary),
            oom_cause: shared.then_some(Cause::KernelOom),
        }
    }
}

fn name_of(roster: &Roster, id: u64) -> Option<Name> {
    roster.member(CgroupId(id)).map(|it| it.workload.name.clone())
}
