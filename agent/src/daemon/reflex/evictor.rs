//! Carrying out the steps that the eviction ledger calls for.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use levee_policies::decision::Eviction;
use levee_policies::eviction::ledger::{EvictionLedger, EvictionRequest, Pending, Step};
use levee_policies::memory::margins::Machine;
use levee_policies::memory::relief::Trust;
use levee_policies::units::{Bytes, CgroupId, Moment};

use super::link::{Event, Link};
use crate::act::gate::Gate;
use crate::act::reaper::Reaper;
use crate::act::victim::{NodeState, Victim};
use crate::model::roster::{Member, Roster};
use crate::sys;

/// A killed victim that has gone.
pub struct Departure {
    pub member: Member,
    /// Whether so much of the victim's memory is still in use that the pool may still be at its line.
    pub has_left_memory: bool,
    /// The shared memory that the victim has left behind.
    pub left_shared: Bytes,
}

pub struct Evictor {
    pub ledger: EvictionLedger<Victim>,
    pub trust: Trust,
    pub node: NodeState,
    /// The smallest amount of memory that can be told apart from measurement noise.
    noise: Bytes,
    gate: Gate,
    reaper: Reaper,
    link: Arc<Link>,
    /// The victims that were killed for their own growth since [`Self::take_offenders`] was last called.
    offenders: Vec<Member>,
    /// The last workload that [`Self::report_vanished`] has reported.
    vanished: Option<CgroupId>,
    /// The dying victims that the throttler was last told of.
    exempted: Vec<CgroupId>,
}

impl Evictor {
    pub fn new(gate: Gate, link: Arc<Link>, machine: Machine) -> io::Result<Self> {
        let mut ledger = EvictionLedger::default();
        ledger.stat_error = machine.stat_error();
        let (trust, node, offenders, vanished, exempted) = Default::default();
        let (noise, reaper) = (machine.least_growth(), Reaper::start()?);
        Ok(Self { ledger, trust, node, noise, gate, reaper, link, offenders, vanished, exempted })
    }

    /// Passes a rule's eviction of `member` to the ledger. `alarm` is when the probe woke the reflex.
    pub fn evict(&mut self, mut eviction: Eviction, member: &Member, alarm: Option<Moment>) {
        // A reload may have changed what is offline since the rule chose.
        eviction.victim.workload.offline.clone_from(&member.workload.offline);
        let victim = Victim::new(member, &eviction);
        let platform_patience = member.terms.as_ref().map(|contract| contract.patience);
        let step = self
            .ledger
            .request(EvictionRequest { eviction, victim, platform_patience, alarm }, sys::now());
        self.carry_out(step);
    }

    /// Reports the probe's kill in a workload whose cgroup has gone already.
    pub fn report_vanished(&mut self, eviction: Eviction) {
        let id = eviction.victim.workload.id;
        if self.ledger.state(id).is_none() && self.vanished.replace(id) != Some(id) {
            let eviction = Box::new(eviction);
            self.link.emit(Event::Evicted {
                eviction,
                reaction: None,
                asked: false,
                failure: None,
            });
        }
    }

    pub fn on_platform_reply(&mut self, id: CgroupId, refusal: Option<String>) {
        let step = self.ledger.on_platform_reply(id, refusal, sys::now());
        self.carry_out(step);
    }

    /// Stops waiting for platform replies that are overdue, and for replies about urgent evictions
    /// below `short_pool`.
    pub fn end_waits(&mut self, short_pool: Option<&Path>) {
        let cannot_wait =
            |victim: &Victim| short_pool.is_some_and(|pool| victim.member.is_within(pool));
        let steps = self.ledger.end_waits(cannot_wait, sys::now());
        self.carry_out(steps);
    }

    pub fn is_awaiting_platform_within(&self, pool: &Path) -> bool {
        self.ledger.is_awaiting_platform(|victim| victim.member.is_within(pool))
    }

    pub fn pending_within(&self, pool: &Path, line: u32) -> Pending {
        self.ledger.pending_in_pool(line, |victim| victim.member.is_within(pool))
    }

    /// Withdraws the evictions that are no longer justified. Call it whenever the roster or the
    /// permits have changed.
    pub fn withdraw_the_unjustified(&mut self, roster: &Roster) {
        self.ledger.withdraw_the_unjustified(|Victim { member, .. }| {
            // A victim that is missing from the roster may just have been created after the roster
            // was made.
            let newborn = || roster.is_newborn(&member.cgroup).then_some(member);
            roster.member(member.workload.id).or_else(newborn)?.workload.offline.clone()
        });
    }

    /// Looks at each victim, and returns those that were killed and have gone.
    pub fn follow(&mut self, stuck_after: Duration, now: Moment) -> Vec<Departure> {
        let look = |_, victim: &mut Victim, was_killed| match was_killed {
            true => victim.look_at_killed(self.node, self.noise, now),
            false => victim.look(),
        };
        let steps = self.ledger.follow(look, stuck_after, now);
        self.carry_out(steps)
    }

    /// Tells the throttler which victims have been killed and have yet to exit, if that has changed.
    pub fn exempt_the_dying(&mut self) {
        let dying = self.ledger.dying();
        if let Some(exemptions) = self.link.exemptions.get().filter(|_| dying != self.exempted) {
            let path =
                |id: &CgroupId| Some(self.ledger.victim_mut(*id)?.member.cgroup.path().to_owned());
            exemptions.set(dying.iter().filter_map(path).collect());
            self.exempted = dying;
        }
    }

    pub fn take_offenders(&mut self) -> Vec<Member> {
        std::mem::take(&mut self.offenders)
    }

    fn carry_out(&mut self, steps: impl IntoIterator<Item = Step<Victim>>) -> Vec<Departure> {
        let mut departures = Vec::new();
        for step in steps {
            if let Some(event) = self.carry_out_step(step, &mut departures) {
                self.link.emit(event);
            }
        }
        departures
    }

    /// Carries out one step, and returns the event to send to the control loop, if there is one.
    fn carry_out_step(
        &mut self,
        step: Step<Victim>,
        departures: &mut Vec<Departure>,
    ) -> Option<Event> {
        Some(match step {
            Step::AskPlatform(eviction) => Event::Asking(eviction.into()),
            Step::Begin { eviction, alarm } => {
                let failure = eviction.kills_at_once().then(|| self.kill_for(&eviction)).flatten();
                let reaction = alarm.map(|alarm| sys::now().since(alarm));
                let asked = self.member(eviction.victim.workload.id)?.terms.is_some();
                Event::Evicted { eviction: eviction.into(), reaction, asked, failure }
            }
            Step::Hasten(eviction) => {
                Event::Hastened { failure: self.kill_for(&eviction), eviction: eviction.into() }
            }
            Step::KillAtDeadline(id) => {
                Event::Overdue { failure: self.kill(id), workload: self.member(id)?.workload.name }
            }
            Step::KillAgain(id) => {
                self.ledger.victim_mut(id)?.kill_again(&self.gate);
                return None;
            }
            Step::LeftToPlatform(eviction) => Event::LeftToPlatform(eviction.into()),
            Step::Refused { eviction, reason } => {
                Event::Refused { eviction: eviction.into(), reason }
            }
            Step::OverBudget(eviction) => Event::OverBudget(eviction.into()),
            Step::Stuck(id) => Event::Stuck(self.member(id)?.workload.name),
            Step::Gone { was_killed: false, .. } => return None,
            Step::Gone { victim, may_leave_memory, .. } => {
                let (workload, left) = (victim.member.workload.clone(), victim.left);
                let is_surprise = self.trust.check(victim.usage, left, self.noise, sys::now());
                departures.push(Departure {
                    has_left_memory: may_leave_memory || left >= self.noise,
                    left_shared: victim.left_shared(),
                    member: victim.member,
                });
                (left >= self.noise).then_some(Event::LeftBehind { workload, left, is_surprise })?
            }
        })
    }

    fn kill_for(&mut self, eviction: &Eviction) -> Option<io::Error> {
        let id = eviction.victim.workload.id;
        let failure = self.kill(id);
        let offender =
            self.member(id).filter(|_| eviction.is_for_own_growth() && self.ledger.was_killed(id));
        self.offenders.extend(offender);
        failure
    }

    /// Kills the victim, and returns the error if that fails.
    fn kill(&mut self, id: CgroupId) -> Option<io::Error> {
        let victim = self.ledger.victim_mut(id)?;
        let outcome = victim.kill(&self.gate, self.node.shared);
        if outcome.is_ok() {
            self.reaper.offer(&victim.member, victim.usage.private_bytes);
        }
        // A pause closes the gate a moment before the ledger is given its new permits.
        if outcome.is_err() && !self.gate.is_open() {
            self.ledger.note_kill_prevented(id);
        } else {
            self.ledger.note_kill(id, matches!(outcome, Ok(true)));
        }
        outcome.err()
    }

    fn member(&mut self, id: CgroupId) -> Option<Member> {
        self.ledger.victim_mut(id).map(|victim| victim.member.clone())
    }
}
