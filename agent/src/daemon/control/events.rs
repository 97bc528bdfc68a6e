//! Answering the reflex's events: telling platforms of evictions, and auditing what has happened.

use std::collections::BTreeSet;
use std::io;

use levee_policies::decision::{Eviction, Rule};
use levee_policies::engine::EngineEvent;
use levee_policies::settings::Mode;
use levee_policies::units::Name;

use super::Control;
use super::tally::Noted;
use crate::daemon::reflex::{Event, Request};
use crate::model::roster::Member;
use crate::record::unit_journal;
use crate::sys;

const NO_LONGER_DUE: &str = "it had gone, or its grounds had, before it was asked";

impl Control {
    pub(super) fn take_reflex_events(&mut self) {
        self.record_passes();
        if let Some(report) = self.reflex.link.new_report() {
            (self.report, self.pace.silent_ticks) = (report, 0);
        }
        // Events that arrive meanwhile wait for the next call, so that a flood cannot keep the loop here.
        let events = Vec::from_iter(std::iter::from_fn(|| self.reflex.link.next_event()));
        self.identify_new_jobs(&events);
        for event in events {
            self.pace.mark_active();
            let event = self.answer(event);
            let background = self.account_for(&event);
            let (roster, settings) = (&self.discovery.roster, &self.configuration.rules);
            if let Some(mut noted) = self.records.tally.note(event, roster, settings) {
                background.add_to(&mut noted.record);
                self.audit_and_taint(noted);
            }
        }
    }

    pub(super) fn record_passes(&mut self) {
        while let Some((pass, outcome)) = self.reflex.link.next_pass() {
            self.records.recorder.add_pass(pass, &outcome);
        }
    }

    /// A low OOM score is the first sign of a new job, which may be evicted before the next tick.
    fn identify_new_jobs(&self, events: &[Event]) {
        let new_job = |event: &Event| match event {
            Event::OomScore(id) if self.jobs.runs.seen_for(*id, sys::now()).is_none() => Some(*id),
            _ => None,
        };
        let (ids, roster) =
            (BTreeSet::from_iter(events.iter().filter_map(new_job)), &self.discovery.roster);
        let mut jobs = Vec::from_iter(ids.iter().filter_map(|id| roster.member(*id)).cloned());
        // Listing the offline roots is slow among thousands of jobs, so it is done once for all.
        if jobs.len() < ids.len() {
            jobs.extend(roster.newborns_among(&ids));
        }
        self.jobs.identities.request(jobs);
    }

    /// Does what the event calls for, and returns the event with any failure added to it.
    fn answer(&mut self, mut event: Event) -> Event {
        if let Event::Asking(eviction) | Event::Evicted { eviction, .. } = &event {
            self.record_selector_input(eviction);
        }
        match &mut event {
            Event::Asking(eviction) => self.ask_platform(eviction),
            // A pause has prevented the kill, so there is nothing to tell the platform.
            Event::Evicted { failure: Some(_), .. } if !self.actuators.gate.is_open() => {}
            Event::Evicted { eviction, asked, failure, .. } if eviction.mode == Mode::Enforce => {
                *failure = self.tell_platform(eviction, *asked).err().or(failure.take());
            }
            Event::Refused { eviction, .. } if eviction.rule == Rule::Scratch => {
                self.tell_engine(EngineEvent::ScratchVictimRefused(eviction.victim.workload.id));
            }
            Event::OomScore(workload) => self.actuators.oom_priority.check(vec![*workload]),
            Event::KernelOom(_) => self.records.usage.period.kernel_oom_kills += 1,
            Event::DropOff(_) => self.observer.inspect(self.discovery.roster.clone(), &self.report),
            Event::Surge => {
                self.pace.is_cache_surging = self.configuration.in_effect.cache.mode != Mode::Off
            }
            _ => {}
        }
        event
    }

    pub(super) fn audit_and_taint(&mut self, Noted { record, oom_cause }: Noted) {
        let is_observed = record.dry_run;
        if let Some((workload, notice)) = record.workload.clone().zip(record.notice_to_owner()) {
            self.tell_owner(workload, notice);
        }
        self.records.store.audit(record);
        if let Some(cause) = oom_cause {
            self.tell_engine(EngineEvent::MemoryEmergency { cause, is_observed, at: sys::now() });
        }
    }

    /// Puts the notice in the journal of the workload's unit, and keeps it for `levee exec`.
    fn tell_owner(&mut self, workload: Name, notice: Name) {
        let member = self.discovery.roster.members.iter().find(|it| it.workload.name == workload);
        // A job that is too new for the roster is the host's, and is named by its cgroup.
        let cgroup = member.map_or(workload.as_str().as_ref(), |member| member.cgroup.path());
        // A host need not have a journal, and the audit log has the record in any case.
        let _ = unit_journal::write(cgroup, &notice);
        self.admission.note_eviction(workload, notice);
    }

    /// A victim may have gone by the next tick, which records the other workloads' inputs.
    fn record_selector_input(&mut self, eviction: &Eviction) {
        let (id, discovery) = (eviction.victim.workload.id, &self.discovery);
        if let Some(input) = discovery
            .roster
            .member(id)
            .and_then(|member| discovery.platforms.selector_input(member))
        {
            self.records.recorder.add_selector_input(id, input);
        }
    }

    fn ask_platform(&mut self, eviction: &Eviction) {
        let (workload, roster) = (eviction.victim.workload.id, self.discovery.roster.clone());
        match roster
            .member(workload)
            .filter(|it| it.terms.is_some() && self.is_still_due(eviction, it))
        {
            Some(member) => self.discovery.platforms.ask(member, eviction),
            None => self
                .reflex
                .link
                .request(Request::PlatformReply { workload, refusal: Some(NO_LONGER_DUE.into()) }),
        }
    }

    /// Reports a kill to the victim's platform, or has the platform ask the victim to exit. `has_agreed`
    /// means that the platform has already accepted the eviction, which then stands in any case.
    fn tell_platform(&mut self, eviction: &Eviction, has_agreed: bool) -> io::Result<()> {
        let roster = self.discovery.roster.clone();
        let member = roster.member(eviction.victim.workload.id);
        match member
            .filter(|member| eviction.kills_at_once() || self.is_still_due(eviction, member))
        {
            Some(member) => self.discovery.platforms.evicted(member, eviction),
            None if has_agreed || eviction.kills_at_once() => Ok(()),
            None => Err(io::Error::other(NO_LONGER_DUE)),
        }
    }

    /// Whether the eviction is still permitted. The operator may have changed something while the
    /// event was on its way from the reflex.
    fn is_still_due(&self, eviction: &Eviction, member: &Member) -> bool {
        self.engine
            .permits(&self.configuration.rules)
            .allows(eviction.rule, member.workload.offline.as_deref())
    }
}
