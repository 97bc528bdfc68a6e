//! Carrying out evictions, and following each victim until it has gone.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::Duration;

use levee_policies::decision::Eviction;
use levee_policies::ledger::{Admission, Fate, Ledger, Pending, Sighting};
use levee_policies::settings::Mode;
use levee_policies::units::{CgroupId, Moment};

use super::link::{Event, Link};
use crate::roster::{Member, Roster};
use crate::sys;

/// The control loop always answers. This only bounds the wait for an answer that was lost.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// An eviction that waits for the victim's platform.
struct Question {
    eviction: Eviction,
    member: Member,
    alarm: Option<Moment>,
    asked: Moment,
    patience: Duration,
}

impl Question {
    fn is_urgent_within(&self, pool: &Path) -> bool {
        self.eviction.is_urgent() && self.member.cgroup.path().starts_with(pool)
    }
}

struct Victim {
    member: Member,
    /// The kill may have missed a fork, and is repeated until the cgroup is empty.
    kill_again: bool,
}

impl Victim {
    fn kill(&mut self) -> Option<io::Error> {
        let outcome = self.member.kill();
        self.kill_again = !matches!(outcome, Ok(true));
        outcome.err()
    }
}

#[derive(Default)]
pub struct Evictor {
    pub ledger: Ledger,
    victims: BTreeMap<CgroupId, Victim>,
    questions: BTreeMap<CgroupId, Question>,
}

impl Evictor {
    /// Ends `member`, now or after its grace, or in `observe` mode only reports that it would.
    /// `None` stands for a cgroup that has gone already. `alarm` is when the probe woke the reflex.
    pub fn evict(
        &mut self,
        eviction: Eviction,
        member: Option<&Member>,
        alarm: Option<Moment>,
        link: &Link,
    ) {
        // The rules name only offline work. This is the last place where that can be made sure of.
        if member.is_some_and(|member| member.workload.offline.is_none()) {
            return;
        }
        let (id, now) = (eviction.victim.workload.id, sys::now());
        if let Some(member) = member
            && let Some(terms) = member.terms.as_ref().filter(|_| eviction.can_wait())
            && self.ledger.ask(&eviction, now)
        {
            let patience = if eviction.is_urgent() { terms.patience } else { LONGEST_WAIT };
            link.emit(Event::Asking(Box::new(eviction.clone())));
            self.victims.insert(id, Victim { member: member.clone(), kill_again: false });
            let member = member.clone();
            self.questions.insert(id, Question { eviction, member, alarm, asked: now, patience });
        } else if !self.questions.contains_key(&id) {
            self.carry_out(eviction, member, alarm, link);
        } else if eviction.is_urgent() && eviction.mode == Mode::Enforce {
            self.withdraw(|asked| asked.victim.workload.id == id);
            self.carry_out(eviction, member, alarm, link);
        }
    }

    /// Takes a platform's answer. A late one finds no question.
    pub fn hear(&mut self, id: CgroupId, refused: bool, link: &Link) {
        if refused && self.questions.get(&id).is_some_and(|it| !it.eviction.insists()) {
            self.withdraw(|asked| asked.victim.workload.id == id);
            self.ledger.note_refusal(id, sys::now());
        }
        self.go_ahead(|question| question.member.workload.id == id, link);
    }

    /// At its deadline an urgent eviction goes ahead, and any other is dropped.
    pub fn stop_waiting_by(&mut self, now: Moment, link: &Link) {
        let is_late = |it: &Question| now.since(it.asked) >= it.patience;
        self.go_ahead(|it| is_late(it) && it.eviction.is_urgent(), link);
        self.take_questions(is_late);
    }

    pub fn is_asking_within(&self, pool: &Path) -> bool {
        self.questions.values().any(|question| question.is_urgent_within(pool))
    }

    pub fn stop_waiting_within(&mut self, pool: &Path, link: &Link) {
        self.go_ahead(|question| question.is_urgent_within(pool), link);
    }

    /// Drops those of the evictions that wait for a platform which `picks` names.
    fn withdraw(&mut self, picks: impl Fn(&Eviction) -> bool) {
        self.take_questions(|question| picks(&question.eviction));
    }

    fn go_ahead(&mut self, picks: impl Fn(&Question) -> bool, link: &Link) {
        for Question { eviction, member, alarm, .. } in self.take_questions(picks) {
            self.carry_out(eviction, Some(&member), alarm, link);
        }
    }

    fn take_questions(&mut self, picks: impl Fn(&Question) -> bool) -> Vec<Question> {
        let taken = self.questions.extract_if(.., |_, question| picks(question));
        let forget = |(id, question)| {
            self.ledger.end_asking(id);
            self.victims.remove(&id);
            question
        };
        taken.map(forget).collect()
    }

    fn carry_out(
        &mut self,
        eviction: Eviction,
        member: Option<&Member>,
        alarm: Option<Moment>,
        link: &Link,
    ) {
        let Some(admission) = self.ledger.admit(&eviction, sys::now()) else { return };
        let mut failure = None;
        if let Some(member) = member {
            let mut victim = Victim { member: member.clone(), kill_again: false };
            if self.ledger.was_killed(member.workload.id) {
                failure = victim.kill();
            }
            self.victims.insert(member.workload.id, victim);
        }
        let (eviction, reaction) = (Box::new(eviction), alarm.map(|alarm| sys::now().since(alarm)));
        let asked = member.is_some_and(|member| member.terms.is_some());
        link.emit(match admission {
            Admission::New => Event::Evicted { eviction, reaction, asked, failure },
            Admission::Hastened => Event::Hastened { eviction, failure },
        });
    }

    /// Spares whatever a new configuration has made online, or never to be killed.
    pub fn keep_only_offline(&mut self, roster: &Roster) {
        let traits = |id| roster.member(id)?.workload.offline.as_deref();
        let is_spared = |id| traits(id).is_none_or(|traits| traits.never_kill);
        self.ledger.reprieve(is_spared);
        // One that has gone still counts as evicted once its platform has said so.
        self.withdraw(|it| {
            roster.member(it.victim.workload.id).is_some() && is_spared(it.victim.workload.id)
        });
    }

    /// Looks at each victim, and returns those that have gone but may have left their memory.
    pub fn follow(&mut self, deadline: Duration, now: Moment, link: &Link) -> Vec<Member> {
        let killed: Vec<_> =
            self.victims.keys().copied().filter(|id| self.ledger.was_killed(*id)).collect();
        let look = |id| match self.victims.get(&id) {
            Some(victim) if victim.member.is_populated() => {
                let cgroup = &victim.member.cgroup;
                if victim.kill_again {
                    // The first failure has been reported, and a lasting one shows as stuck.
                    let _ = victim.member.kill();
                }
                let usage =
                    if killed.contains(&id) { cgroup.charged_usage() } else { cgroup.usage() };
                Sighting::Populated(usage.map(|usage| usage.total()))
            }
            _ => Sighting::Empty,
        };
        let mut stranding = Vec::new();
        for (id, fate) in self.ledger.step(look, deadline, now) {
            match fate {
                Fate::Gone { may_strand } => {
                    let victim =
                        self.victims.remove(&id).filter(|_| killed.contains(&id) && may_strand);
                    stranding.extend(victim.map(|victim| victim.member));
                }
                Fate::Overdue => {
                    if let Some(victim) = self.victims.get_mut(&id) {
                        let (failure, workload) =
                            (victim.kill(), victim.member.workload.name.clone());
                        link.emit(Event::Overdue { workload, failure });
                    }
                }
                Fate::Stuck => {
                    if let Some(victim) = self.victims.get(&id) {
                        link.emit(Event::Stuck(victim.member.workload.name.clone()));
                    }
                }
            }
        }
        stranding
    }

    pub fn pending_within(&self, pool: &Path) -> Pending {
        let within =
            |id| self.victims.get(&id).is_some_and(|it| it.member.cgroup.path().starts_with(pool));
        self.ledger.pending(within)
    }
}
