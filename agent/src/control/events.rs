//! Turning the reflex's events into audit records, counts and causes for a taint.

use std::time::Duration;

use levee_common::Alarm;
use levee_policies::ledger::History;
use levee_policies::settings::Mode;
use levee_policies::snapshot::Snapshot;
use levee_policies::taints::Cause;
use levee_policies::throttle::Notice;
use levee_policies::units::{CgroupId, Moment, Name};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::audit::{Action, Record};
use crate::reflex::Event;
use crate::roster::Roster;
use crate::sense::oom::Kills;
use crate::status::Totals;
use crate::sys;

/// Holds can come many times a second, so each workload's are recorded at most this often.
const HOLD_RECORD_GAP: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Tally {
    pub totals: Totals,
    pub history: History,
    holds_recorded: FxHashMap<CgroupId, Moment>,
    /// The offline workloads that were running at the last tick, or have been evicted since.
    counted: FxHashSet<CgroupId>,
}

/// A record, and whether it calls for the OOM taint.
pub type Noted = (Record, Option<Cause>);

impl Tally {
    /// Counts the offline workloads that have begun, which the eviction rate is a share of.
    pub fn count_arrivals(&mut self, snapshot: &Snapshot) {
        let running: FxHashSet<_> = snapshot.running_offline().map(|it| it.workload.id).collect();
        self.totals.offline_workloads += running.difference(&self.counted).count() as u64;
        self.counted = running;
    }

    pub fn note(&mut self, event: Event, roster: &Roster, mode: Mode) -> Option<Noted> {
        let dry_run = mode != Mode::Enforce;
        Some(match event {
            Event::Evicted { eviction, reaction, failure, .. } => {
                let record = Record::of_eviction(&eviction, reaction);
                let Totals { evictions, observed_evictions, .. } = &mut self.totals;
                match failure {
                    Some(_) => {}
                    None if record.dry_run => {
                        *observed_evictions.entry(eviction.rule).or_default() += 1
                    }
                    None => {
                        *evictions.entry(eviction.rule).or_default() += 1;
                        let workload = &eviction.victim.workload;
                        self.totals.offline_workloads +=
                            u64::from(self.counted.insert(workload.id));
                        if !eviction.is_for_own_growth() {
                            self.history.note(workload.job(), sys::now());
                        }
                    }
                }
                let happened = eviction.mode == mode;
                let cause = (eviction.rule.is_extreme() && happened).then_some(Cause::ExtremeKill);
                (record.unless(failure), cause)
            }
            Event::Hastened { eviction, failure } => {
                let mut record =
                    Record { action: Action::Kill, ..Record::of_eviction(&eviction, None) };
                record.summary = format!("its grace was cut short: {}", record.summary);
                (record.unless(failure), eviction.rule.is_extreme().then_some(Cause::ExtremeKill))
            }
            Event::Overdue { workload, failure } => {
                let summary = format!("{workload} did not leave within its grace, and was killed");
                let record =
                    Record { workload: Some(workload), ..Record::new(Action::Kill, summary) };
                (record.unless(failure), None)
            }
            Event::Asking(_) | Event::Surge | Event::OomScore(_) => return None,
            Event::BackingOff(waiting) => (Record::of_back_off(&waiting), None),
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
            Event::Resumed { workload, after } => {
                let now = sys::now();
                self.holds_recorded.retain(|_, at| now.since(*at) < HOLD_RECORD_GAP);
                if self.holds_recorded.contains_key(&workload) {
                    return None;
                }
                self.holds_recorded.insert(workload, now);
                let workload = name_of(roster, workload.0);
                let who = workload.as_ref().map_or("offline work", Name::as_str);
                let summary =
                    format!("{who} was held at the reserve for {after:.1?}, then resumed");
                (Record { workload, ..Record::new(Action::Hold, summary) }, None)
            }
            Event::KernelOom(alarm) => self.note_oom(alarm, roster),
        })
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
        (record, shared.then_some(Cause::KernelOom))
    }

    pub fn note_notice(&mut self, notice: &Notice, mode: Mode) -> Record {
        if let (Notice::Throttled(throttle, _), Mode::Enforce) = (notice, mode) {
            *self.totals.throttles.entry(throttle.limit.kind().into()).or_default() += 1;
        }
        self.totals.no_reliefs += u64::from(matches!(notice, Notice::NoRelief(..)));
        Record::of_notice(notice, mode)
    }

    /// For kills that were seen without the probe.
    pub fn note_kills(&mut self, Kills { count, shared }: Kills) -> Noted {
        self.totals.kernel_oom_kills += count;
        self.totals.node_oom_kills += if shared { count } else { 0 };
        let what = if shared { "the node or a shared limit" } else { "a limit that is not shared" };
        let summary = format!("the kernel killed {count} process(es): {what} ran out");
        (Record::new(Action::KernelOom, summary), shared.then_some(Cause::KernelOom))
    }
}

fn name_of(roster: &Roster, id: u64) -> Option<Name> {
    roster.member(CgroupId(id)).map(|it| it.workload.name.clone())
}
