//! Carrying out evictions, and following each victim until it has gone.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::Duration;

use levee_policies::decision::Eviction;
use levee_policies::ledger::{Admission, Fate, Ledger, Pending, Sighting};
use levee_policies::units::{CgroupId, Moment};

use super::link::{Event, Link};
use crate::roster::{Member, Roster};
use crate::sys;

struct Victim {
    member: Member,
    killed: bool,
    /// The kill may have missed a fork, and is repeated until the cgroup is empty.
    kill_again: bool,
}

impl Victim {
    fn kill(&mut self) -> Option<io::Error> {
        let outcome = self.member.cgroup.kill();
        (self.killed, self.kill_again) = (true, !matches!(outcome, Ok(true)));
        outcome.err()
    }
}

#[derive(Default)]
pub struct Evictor {
    pub ledger: Ledger,
    victims: BTreeMap<CgroupId, Victim>,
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
        let is_online = member.is_some_and(|member| member.workload.offline.is_none());
        let Some(admission) =
            (!is_online).then(|| self.ledger.admit(&eviction, sys::now())).flatten()
        else {
            return;
        };
        let mut failure = None;
        if let Some(member) = member {
            let mut victim = Victim { member: member.clone(), killed: false, kill_again: false };
            if self.ledger.was_killed(member.workload.id) {
                failure = victim.kill();
            }
            self.victims.insert(member.workload.id, victim);
        }
        let (eviction, reaction) = (Box::new(eviction), alarm.map(|alarm| sys::now().since(alarm)));
        link.emit(match admission {
            Admission::New => Event::Evicted { eviction, reaction, failure },
            Admission::Hastened => Event::Hastened { eviction, failure },
        });
    }

    /// Spares whatever a new configuration has made online, or never to be killed.
    pub fn keep_only_offline(&mut self, roster: &Roster) {
        let traits = |id| roster.member(id)?.workload.offline.as_deref();
        self.ledger.reprieve(|id| traits(id).is_none_or(|traits| traits.never_kill));
    }

    /// Looks at each victim, and returns those that have gone but may have left their memory.
    pub fn follow(&mut self, deadline: Duration, now: Moment, link: &Link) -> Vec<Member> {
        let look = |id| match self.victims.get(&id) {
            Some(victim) if victim.member.cgroup.is_populated() => {
                let cgroup = &victim.member.cgroup;
                if victim.kill_again {
                    // The first failure has been reported, and a lasting one shows as stuck.
                    let _ = cgroup.kill();
                }
                let usage = if victim.killed { cgroup.charged_usage() } else { cgroup.usage() };
                Sighting::Populated(usage.map(|usage| usage.total()))
            }
            _ => Sighting::Empty,
        };
        let mut stranding = Vec::new();
        for (id, fate) in self.ledger.step(look, deadline, now) {
            match fate {
                Fate::Gone { may_strand } => {
                    let victim =
                        self.victims.remove(&id).filter(|victim| victim.killed && may_strand);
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

    pub fn was_killed(&self, id: CgroupId) -> bool {
        self.victims.get(&id).is_some_and(|victim| victim.killed)
    }
}
