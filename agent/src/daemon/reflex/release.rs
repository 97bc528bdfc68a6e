//! Beginning and ending holds, whether by the freezer or by the probe's `SIGSTOP`.

use std::sync::atomic::Ordering::Relaxed;

use levee_common::NODE_LINE;
use levee_policies::memory::holds::Hold;
use levee_policies::settings::Mode;
use levee_policies::units::{CgroupId, Moment};

use super::evictor::Departure;
use super::link::Event;
use super::pass::MemoryGuard;
use crate::model::roster::Member;
use crate::sys;

impl MemoryGuard {
    /// Returns the workload and the memory line of each hold.
    pub fn held(&self) -> impl Iterator<Item = (CgroupId, u32)> {
        self.freezer.held().chain(self.holds.all())
    }

    pub fn freeze_what_is_asked(&mut self) {
        let count = self.line(NODE_LINE).map_or(0, |line| line.freeze_requests.load(Relaxed));
        let (ledger, enforces) = (&self.evictor.ledger, self.settings.mode == Mode::Enforce);
        self.freezer.take_requests(count, &self.roster, |id| !enforces || ledger.was_killed(id));
    }

    pub(super) fn stops_made(&self) -> u64 {
        self.line(NODE_LINE).map_or(0, |line| line.stops_made.load(Relaxed))
    }

    /// Tells the back-off rule what has happened to victims, and carries out what it says. Returns
    /// whether a back-off has begun or ended.
    pub fn keep_jobs_waiting(&mut self, departures: &[Departure], now: Moment) -> bool {
        for victim in self.evictor.take_offenders() {
            self.back_off.note_eviction(&victim, &self.roster, now);
        }
        let (backoff, shared) = (&mut self.back_off.rule, self.evictor.node.shared);
        for Departure { member, left_shared, .. } in departures {
            backoff.note_leftovers(member.workload.job(), *left_shared, shared);
        }
        backoff.step(shared, now);
        let (ledger, enforces) = (&self.evictor.ledger, self.settings.mode == Mode::Enforce);
        let is_open = |member: &Member| enforces && !ledger.was_killed(member.workload.id);
        self.back_off.step(&self.roster, &mut self.freezer, is_open, &self.link, now)
    }

    /// Ends the holds that are over. `stops_made` is the probe's count of stops from before the
    /// holds were last read.
    pub(super) fn release_due_holds(&mut self, stops_made: u64) {
        let (pools, evictor, roster, settings) =
            (&self.pools, &self.evictor, &self.roster, &self.settings);
        let now = sys::now();
        let hold = |id: CgroupId, line: u32, since: u64| Hold {
            age: now.since(Moment(since)),
            is_short: pools.iter().any(|pool| pool.line() == line && pool.is_short()),
            is_doomed: evictor.ledger.is_doomed(id),
            is_permitted: roster.find_offline(id).is_some_and(|member| roster.may_hold(&member)),
        };
        // Resume before thawing, so that a SIGSTOP that is pending in a frozen process never takes effect.
        let is_due = |it: &levee_common::Hold| {
            hold(CgroupId(it.workload), it.line, it.held_at).is_over(settings)
        };
        let stops = self.holds.release(is_due, roster, now);
        let still_stopped: Vec<_> = self.holds.all().map(|(id, _)| id).collect();
        self.freezer.thaw_the_killed(|id| evictor.ledger.was_killed(id));
        let kept_frozen: Vec<_> = self
            .freezer
            .held()
            .map(|(id, _)| id)
            .filter(|id| self.freezer.is_kept_frozen(*id))
            .collect();
        let freezes = self.freezer.release(|id, request| {
            let hold = hold(id, request.line as u32, request.asked_at);
            kept_frozen.contains(&id)
                || Hold { is_short: hold.is_short || still_stopped.contains(&id), ..hold }
                    .is_over(settings)
        });

        let stops = stops.iter().map(|hold| (CgroupId(hold.workload), hold.held_at));
        for (workload, since) in freezes.iter().map(|(id, it)| (*id, it.asked_at)).chain(stops) {
            if !evictor.ledger.was_killed(workload) {
                self.link.emit(Event::Resumed { workload, after: now.since(Moment(since)) });
            }
        }
        self.repair(stops_made);
    }

    /// Ends every hold and back-off, and resumes every parked job. Returns true if there were none to end.
    pub fn release_everything(&mut self) -> bool {
        let stops_made = self.stops_made();
        self.holds.refresh();
        let count = self.line(NODE_LINE).map_or(0, |line| line.freeze_requests.load(Relaxed));
        self.freezer.take_requests(count, &self.roster, |_| true);
        let had_none = self.holds.count() == 0 && self.freezer.is_idle();
        self.holds.release(|_| true, &self.roster, sys::now());
        self.back_off.rule = Default::default();
        self.resume_all_parked(sys::now());
        self.keep_jobs_waiting(&[], sys::now());
        self.freezer.release(|_, _| true);
        self.repair(stops_made);
        had_none
    }

    fn repair(&mut self, stops_made: u64) {
        let Some(node) = self.kernel.as_ref().and_then(|it| it.lines.all().get(NODE_LINE as usize))
        else {
            return;
        };
        for repair in self.holds.repair(node, stops_made, sys::now()) {
            self.link.emit(Event::Repaired { workload: repair.workload, pid: repair.pid });
        }
    }
}
