//! Carrying out evictions, and following each victim until it has gone.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use levee_policies::decision::Eviction;
use levee_policies::ledger::{Fate, Ledger, Pending, Sighting};
use levee_policies::settings::Mode;
use levee_policies::units::{CgroupId, Moment};

use super::link::{Event, Link};
use crate::roster::Member;
use crate::sys;

struct Victim {
    member: Member,
    killed: bool,
    /// The kill may have missed a fork, and is repeated until the cgroup is empty.
    kill_again: bool,
}

#[derive(Default)]
pub struct Evictor {
    pub ledger: Ledger,
    victims: BTreeMap<CgroupId, Victim>,
}

impl Evictor {
    /// Ends `member`, or in `observe` mode only reports that it would. `None` stands for a
    /// workload whose cgroup has gone already. `alarm` is when the probe woke the reflex.
    pub fn evict(
        &mut self,
        eviction: Eviction,
        member: Option<&Member>,
        alarm: Option<Moment>,
        link: &Link,
    ) {
        // The rules name only offline work. This is the last place where that can be made sure of.
        let is_online = member.is_some_and(|member| member.workload.offline.is_none());
        if is_online || !self.ledger.admit(&eviction, sys::now()) {
            return;
        }
        let mut failure = None;
        if let Some(member) = member {
            let killed = eviction.mode == Mode::Enforce;
            let outcome = if killed { member.cgroup.kill() } else { Ok(true) };
            let kill_again = !matches!(outcome, Ok(true));
            failure = outcome.err();
            self.victims
                .insert(member.workload.id, Victim { member: member.clone(), killed, kill_again });
        }
        let reaction = alarm.map(|alarm| sys::now().since(alarm));
        link.emit(Event::Evicted { eviction: Box::new(eviction), reaction, failure });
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
