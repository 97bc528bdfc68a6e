//! Keeping a job frozen while it backs off, without getting in its supervisor's way.
//!
//! Kubernetes and YARN move or delay an evicted job themselves, so this applies only to workloads
//! of the host platform, and to containers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use levee_policies::memory::backoff::{Backoff, Wait};
use levee_policies::units::{Bytes, CgroupId, Moment};

use super::link::{Event, Link};
use super::supervision::{Processes, has_started};
use crate::act::freezer::Freezer;
use crate::model::roster::{Member, Roster};
use crate::model::status::BackingOff;

/// How often to check whether a job that may have to back off has restarted. `LOOK_AT_FROZEN` is
/// the interval while every watched run is frozen or exempt.
const LOOK_FOR_RETURN: Duration = Duration::from_millis(20);
const LOOK_AT_FROZEN: Duration = Duration::from_millis(200);

/// One run of a job that is being watched.
#[derive(Default)]
struct Run {
    /// The least shared memory that this run has been seen to use.
    least_shared: Option<Bytes>,
    /// Whether the run is exempt from the back-off, because it began before the eviction or has
    /// been asked to exit.
    is_excused: bool,
    /// While the run is backing off: the reason, and the PIDs that its supervisor had started when
    /// it was frozen.
    waiting: Option<(BackingOff, BTreeSet<i32>)>,
}

#[derive(Default)]
pub struct BackOffWatch {
    pub rule: Backoff,
    runs: BTreeMap<CgroupId, Run>,
    /// The roster's workloads whose jobs may be watched, or `None` if they must be looked for again.
    members: Option<Vec<Member>>,
    /// The time of the next check, or `None` while there is nothing to watch.
    next_look: Option<Moment>,
    /// Set when a run has been frozen to stop it adding to its job's leftover shared memory. The
    /// next pass clears it.
    pub has_left_memory: bool,
}

impl BackOffWatch {
    /// Starts watching the job of `victim`. Call it when the victim has been killed for its own growth.
    pub fn note_eviction(&mut self, victim: &Member, roster: &Roster, now: Moment) {
        let (job, id) = (victim.workload.job(), victim.workload.id);
        self.rule.note_eviction(job, now);
        self.runs.remove(&id);
        let others = roster.offline().filter(|it| it.workload.job() == job && it.workload.id != id);
        for earlier_run in others.filter(|it| it.is_populated()) {
            self.runs
                .entry(earlier_run.workload.id)
                .or_insert(Run { is_excused: true, ..Run::default() });
        }
        (self.members, self.next_look) = (None, Some(now));
    }

    /// Call it when the roster has changed.
    pub fn forget_members(&mut self) {
        self.members = None;
    }

    pub fn next_look(&self) -> Option<Moment> {
        self.next_look
    }

    pub fn waiting(&self) -> Vec<BackingOff> {
        self.runs.values().filter_map(|run| Some(run.waiting.as_ref()?.0.clone())).collect()
    }

    /// Freezes and thaws workloads as the back-off rule says, but freezes only those that `is_open`
    /// accepts. Returns whether a back-off has begun or ended.
    pub fn step(
        &mut self,
        roster: &Roster,
        freezer: &mut Freezer,
        is_open: impl Fn(&Member) -> bool,
        link: &Link,
        now: Moment,
    ) -> bool {
        if self.next_look.is_none() {
            return false;
        }
        // A run that has reached a line may be too new for the roster.
        let newborns = freezer.frozen().filter(|it| roster.member(it.workload.id).is_none());
        let is_watched = |it: &&Member| {
            it.terms.is_none() && self.rule.watches(it.workload.job(), now) && roster.may_hold(it)
        };
        let has_record = |it: &&Member| self.rule.evictions(it.workload.job()) > 0;
        let known = self
            .members
            .get_or_insert_with(|| roster.offline().filter(has_record).cloned().collect());
        let members: Vec<_> = known.iter().chain(newborns).filter(is_watched).cloned().collect();
        let (mut earlier, mut has_changed) = (std::mem::take(&mut self.runs), false);
        for member in members.iter().filter(|it| is_open(it) && it.is_populated()) {
            let id = member.workload.id;
            if !earlier.contains_key(&id) && roster.containers.contains(&id) && !has_started(member)
            {
                continue;
            }
            let mut run = earlier.remove(&member.workload.id).unwrap_or_default();
            let was_waiting = run.waiting.as_ref().map(|(it, _)| it.leftover_bytes.is_some());
            self.judge(member, &mut run, freezer, now);
            let waits = run.waiting.as_ref().map(|(it, _)| it.leftover_bytes.is_some());
            if let Some((status, _)) = run.waiting.as_ref().filter(|_| waits != was_waiting) {
                self.has_left_memory |= status.leftover_bytes.is_some();
                link.emit(Event::BackingOff(Box::new(status.clone())));
            }
            has_changed |= waits != was_waiting;
            self.runs.insert(member.workload.id, run);
        }
        for (id, _) in earlier.into_iter().filter(|(_, run)| run.waiting.is_some()) {
            freezer.end_back_off(id);
            has_changed = true;
        }
        let is_settled = |it: &Member| {
            self.runs.get(&it.workload.id).is_some_and(|it| it.is_excused || it.waiting.is_some())
        };
        let gap = if members.iter().all(is_settled) { LOOK_AT_FROZEN } else { LOOK_FOR_RETURN };
        self.next_look =
            self.rule.watches_any(now).then_some(Moment(now.0 + gap.as_nanos() as u64));
        has_changed
    }

    fn judge(&mut self, member: &Member, run: &mut Run, freezer: &mut Freezer, now: Moment) {
        let (id, job) = (member.workload.id, member.workload.job());
        let shared = member.cgroup.charged_usage().unwrap_or_default().shared_bytes;
        let least = *run.least_shared.insert(run.least_shared.map_or(shared, |it| it.min(shared)));
        let wait = (!run.is_excused).then(|| self.rule.wait(job, shared - least, now)).flatten();
        let earlier = run.waiting.take();
        let Some(wait) = wait else { return freezer.end_back_off(id) };

        // Freeze the run first, since it could do harm in less time than it takes to inspect its processes.
        if earlier.is_none() && !freezer.begin_back_off(member) {
            return freezer.end_back_off(id);
        }
        let seen = Processes::of(member);
        let known = earlier.map_or_else(|| seen.spawned.clone(), |(_, known)| known);
        run.is_excused = seen.is_asked_to_end;
        if seen.must_run(&known) {
            freezer.end_back_off(id);
        } else {
            freezer.begin_back_off(member);
        }
        let (seconds_left, leftover_bytes) = match wait {
            Wait::Timed(left) => (Some(left.as_secs_f64()), None),
            Wait::Leftovers(size) => (None, Some(size)),
        };
        let (workload, evictions) = (member.workload.name.clone(), self.rule.evictions(job));
        let status =
            BackingOff { workload, job: job.clone(), evictions, seconds_left, leftover_bytes };
        run.waiting = Some((status, known));
    }
}
