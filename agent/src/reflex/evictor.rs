//! Carrying out evictions, and following each victim until it has gone.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use levee_policies::decision::{Eviction, Rule};
use levee_policies::ledger::{Admission, Fate, Ledger, Pending, Sighting};
use levee_policies::relief::Trust;
use levee_policies::settings::Mode;
use levee_policies::units::{Bytes, CgroupId, Moment};

use super::link::{Event, Link};
use super::victim::Victim;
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

/// A killed victim that has gone.
pub struct Departure {
    pub member: Member,
    /// Enough of its memory has stayed behind that the pool may still be at its line.
    pub has_stranded: bool,
    /// The shared memory that it has left.
    pub left_shared: Bytes,
}

#[derive(Default)]
pub struct Evictor {
    pub ledger: Ledger,
    pub trust: Trust,
    /// The least amount of memory that can be told from none.
    pub noise: Bytes,
    /// The host's shared memory at the last reading.
    pub host_shared: Bytes,
    victims: BTreeMap<CgroupId, Victim>,
    questions: BTreeMap<CgroupId, Question>,
    /// Killed for their own growth since [`Self::take_offenders`] was last called.
    offenders: Vec<Member>,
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
            self.victims.insert(id, Victim::new(member, &eviction));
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
            let mut victim = Victim::new(member, &eviction);
            if self.ledger.was_killed(member.workload.id) {
                failure = victim.kill(self.host_shared);
                self.offenders.extend(eviction.is_for_own_growth().then(|| member.clone()));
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

    pub fn take_offenders(&mut self) -> Vec<Member> {
        std::mem::take(&mut self.offenders)
    }

    /// For a victim of a pool that is not measured in bytes of RAM: that pool's line, and what the
    /// victim gives back to it.
    pub fn note_relief(&mut self, id: CgroupId, relief: Option<(u32, Bytes)>) {
        self.victims.entry(id).and_modify(|victim| victim.pool_relief = relief);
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
        // One that is on no roster may only be too new for it.
        self.stop_killing(
            |it| is_spared(it.workload.id) && !roster.is_newborn(&it.cgroup),
            |_| false,
        );
    }

    /// A kill is repeated until the cgroup is empty, which may be never. This ends that for the
    /// victims that `is_spared` names, and for those of a rule that `is_off`.
    pub fn stop_killing(
        &mut self,
        is_spared: impl Fn(&Member) -> bool,
        is_off: impl Fn(Rule) -> bool,
    ) {
        for victim in self.victims.values_mut() {
            victim.kill_again &= !is_spared(&victim.member) && !is_off(victim.rule);
        }
    }

    /// Looks at each victim, and returns those that were killed and have gone.
    pub fn follow(&mut self, deadline: Duration, now: Moment, link: &Link) -> Vec<Departure> {
        let killed: Vec<_> =
            self.victims.keys().copied().filter(|id| self.ledger.was_killed(*id)).collect();
        let look = |id| match self.victims.get_mut(&id) {
            Some(victim) if killed.contains(&id) => {
                victim.look_at_killed(self.host_shared, self.noise, now)
            }
            Some(Victim { member, .. }) if member.is_populated() => {
                Sighting::Populated(member.cgroup.usage().map(|usage| usage.total()))
            }
            _ => Sighting::Empty,
        };
        let mut departures = Vec::new();
        for (id, fate) in self.ledger.step(look, deadline, now) {
            match fate {
                Fate::Gone { may_strand } => {
                    let victim = self.victims.remove(&id).filter(|_| killed.contains(&id));
                    departures
                        .extend(victim.map(|it| self.check_return(it, may_strand, now, link)));
                }
                Fate::Overdue => {
                    if let Some(victim) = self.victims.get_mut(&id) {
                        let (failure, workload) =
                            (victim.kill(self.host_shared), victim.member.workload.name.clone());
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
        departures
    }

    fn check_return(
        &mut self,
        victim: Victim,
        may_strand: bool,
        now: Moment,
        link: &Link,
    ) -> Departure {
        let is_surprise = self.trust.check(victim.usage, victim.left, self.noise, now);
        if victim.left >= self.noise {
            let (workload, left) = (victim.member.workload.clone(), victim.left);
            link.emit(Event::LeftBehind { workload, left, is_surprise });
        }
        Departure {
            has_stranded: may_strand || victim.left >= self.noise,
            left_shared: victim.left_shared(),
            member: victim.member,
        }
    }

    pub fn pending_within(&self, pool: &Path, line: u32) -> Pending {
        let within =
            |id| self.victims.get(&id).is_some_and(|it| it.member.cgroup.path().starts_with(pool));
        let mut pending = self.ledger.pending(within);
        for (id, victim) in &self.victims {
            let Some((_, relief)) = victim.pool_relief.filter(|(of, _)| *of == line) else {
                continue;
            };
            let own = self.ledger.pending(|other| other == *id);
            if own.dying > 0 {
                pending.returning = pending.returning + (relief - own.returning);
            } else if self.ledger.is_imagined(*id) {
                pending.imagined = pending.imagined + (relief - own.imagined);
            }
        }
        pending
    }
}
