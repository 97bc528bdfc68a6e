//! One pass of the reflex: measure each pool, let the rules judge it, act, and grant credit again.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use aya::maps::{HashMap, MapData};
use levee_common::{Counters, Hold, Line, MAX_LINES, NODE_LINE, OVERRUN_DEFICIT, WAKE_GAP};
use levee_policies::decision::{Case, Eviction, Figures, Rule};
use levee_policies::memory::{self, Brake};
use levee_policies::settings::{self, Mode, Protect};
use levee_policies::snapshot::{Candidate, Usage, Workload};
use levee_policies::units::{Bytes, CgroupId, Headroom, Moment, Percent};
use levee_policies::{drop_off, surge, victims};

use super::credit::{self, Spent};
use super::evictor::Evictor;
use super::holds::Holds;
use super::link::{Event, Link, PoolStatus, Report};
use super::pool::Guarded;
use super::still::Still;
use super::weights::{Blindness, Weights};
use crate::flight::Pass;
use crate::roster::{Member, Roster};
use crate::sense::node::{NodeMemory, NodeSensor};
use crate::sys::{self, MappedLines};

/// A workload that has charged within this time counts as growing.
const GROWING: Duration = Duration::from_secs(1);
/// A victim that is this much smaller than was recalled sends the choice back.
const SHRINKAGE: Bytes = Bytes::mib(1);

/// The memory probe's side of the line.
pub struct Kernel {
    pub lines: MappedLines,
    pub counters: HashMap<MapData, u64, Counters>,
    /// False where processes could be stopped but not resumed.
    pub can_hold: bool,
}

pub struct Guard {
    pub settings: settings::Memory,
    pub protect: Protect,
    pub link: Arc<Link>,
    pub node: NodeSensor,
    pub kernel: Option<Kernel>,
    pub holds: Holds,
    pub evictor: Evictor,
    pub roster: Arc<Roster>,
    pub weights: Weights,
    pub blindness: Blindness,
    pub surge: surge::State,
    pub pools: Vec<Guarded>,
    /// Set if the timer's next passes may be left out.
    pub still: Option<Still>,
}

/// What one pass knows about all pools.
struct Round {
    now: Moment,
    alarm: Option<Moment>,
    node: Option<NodeMemory>,
    stranding: Vec<Member>,
}

impl Guard {
    pub fn set_roster(&mut self, roster: Arc<Roster>) {
        // A threshold's level may have changed.
        let is_listed = |pool: &mut Guarded| {
            let Some(old) = &mut pool.limit else { return true };
            let new = roster.limits.iter().find(|new| new.line == old.line && new.is_same(old));
            new.map(|new| old.clone_from(new)).is_some()
        };
        let gone: Vec<_> = self.pools.extract_if(.., |pool| !is_listed(pool)).collect();
        gone.iter().filter_map(|pool| self.line(pool.line())).for_each(credit::withdraw);
        for limit in &roster.limits {
            if self.pools.iter().all(|pool| pool.line() != limit.line) {
                self.pools.push(Guarded::new(Some(limit.clone())));
            }
        }
        self.evictor.keep_only_offline(&roster);
        self.roster = roster;
    }

    /// `alarm` is when the probe asked for this pass, if it did.
    pub fn pass(&mut self, alarm: Option<Moment>) -> Report {
        let now = sys::now();
        self.holds.refresh();
        for hold in self.holds.take_unreported() {
            self.finish_last_resort(CgroupId(hold.workload), Bytes(OVERRUN_DEFICIT));
        }
        let uncounted = self.line(NODE_LINE).map_or(0, |line| line.uncounted.load(Relaxed));
        self.blindness.note(uncounted, now);
        self.evictor.stop_waiting_by(now, &self.link);
        // Victims are read before the node. What they return in between then counts twice, which
        // delays an eviction by one pass; the other order would cause a needless one.
        let stranding = self.evictor.follow(self.settings.return_deadline.0, now, &self.link);
        let spent: [_; MAX_LINES as usize] =
            std::array::from_fn(|index| self.line(index as u32).map(|line| Spent::of(line, now)));
        let node = self.node.read(self.roster.scope.as_ref());
        let round = Round { now, alarm, node, stranding };

        let mut report = Report::default();
        let mut pools = std::mem::take(&mut self.pools);
        for pool in &mut pools {
            let spent = spent[pool.line() as usize];
            match self.judge(pool, spent, &round) {
                Some(status) => report.pools.push(status),
                None => {
                    pool.credit = None;
                    report.unreadable_pools.push(pool.name.clone());
                }
            }
            match (self.line(pool.line()), spent.zip(pool.credit)) {
                (Some(line), Some((spent, credit))) if self.settings.mode != Mode::Off => {
                    credit::grant(
                        line,
                        spent,
                        credit,
                        round.node.map(|it| it.pinned).unwrap_or_default(),
                    );
                }
                (line, _) => line.into_iter().for_each(credit::withdraw),
            }
        }
        self.pools = pools;
        self.release_due_holds();
        if let Some(NodeMemory { pinned, free, .. }) = round.node {
            let charged = Bytes(spent[NODE_LINE as usize].unwrap_or_default().holdable);
            if surge::step(&mut self.surge, surge::Reading { charged, pinned, free }, now) {
                self.link.emit(Event::Surge);
            }
            report.free = free;
        }
        self.still = round.node.zip(spent[NODE_LINE as usize]).and_then(|(node, spent)| {
            let is_covered =
                matches!(&report.pools[..], [only] if node.unused > only.pool.reserve_bytes + Bytes(WAKE_GAP));
            Still::of(now, spent.all, self.credit(), is_covered)
        });

        report.held_processes = self.holds.count();
        report.holds_total = self.holds.total();
        (report.victims, report.dying) =
            (self.evictor.ledger.victims(), self.evictor.ledger.dying());
        report.refused = self.evictor.ledger.refused();
        report.stuck_victims = self.evictor.ledger.stuck();
        report
    }

    /// The least of any pool.
    pub fn credit(&self) -> Bytes {
        self.pools.iter().filter_map(|pool| pool.credit).min().unwrap_or_default().surplus()
    }

    /// Whether a pass would find all as the last one did.
    pub fn is_still(&self) -> bool {
        let known = self.still.as_ref().zip(self.line(NODE_LINE));
        known.is_some_and(|(still, line)| still.lasts(line.spent.load(Relaxed), sys::now()))
            && self.holds.count() == 0
            && self.evictor.ledger.victims().is_empty()
    }

    fn judge(
        &mut self,
        guarded: &mut Guarded,
        spent: Option<Spent>,
        round: &Round,
    ) -> Option<PoolStatus> {
        let mut pool = guarded.measure(round.node, &self.settings)?;
        let is_threshold = guarded.is_threshold();
        let crowded = (is_threshold && pool.headroom() <= Headroom::ZERO).then(|| pool.clone());
        if crowded.is_some() {
            // An eviction would not give offline work's cache back, so the cache rule sees to that.
            let cache = self.roster.offline().filter_map(|member| member.cgroup.active_files());
            pool.available_bytes = pool.available_bytes + cache.sum();
        }
        if !std::mem::replace(&mut guarded.crowded, crowded.is_some()) && crowded.is_some() {
            self.link.emit(Event::Surge);
        }
        let can_hold = self.kernel.as_ref().is_some_and(|kernel| kernel.can_hold);
        let unholdable = spent.filter(|_| can_hold).map(|spent| guarded.spending.unholdable(spent));
        // A platform's measure jumps as cache becomes active, so its slope foretells nothing.
        let unholdable = if is_threshold { Some(Percent(0.0)) } else { unholdable };
        let (path, line) = (guarded.path().to_owned(), guarded.line());
        let overrun = self.holds.overrunning(line).any(|id| !self.evictor.ledger.was_killed(id));
        let pass = Pass {
            at: round.now,
            kind: guarded.kind(),
            pool: pool.clone(),
            pending: self.evictor.pending_within(&path),
            brake: unholdable.map_or(Brake::None, |unholdable| Brake::Hold { unholdable }),
            overrun_limit: overrun.then_some(Bytes(OVERRUN_DEFICIT)),
            stranded: round.stranding.iter().any(|member| member.cgroup.path().starts_with(&path)),
            state: guarded.memory.clone(),
            candidates: None,
            decisions: Vec::new(),
        };
        let (outcome, members) = self.weigh(guarded, pass);
        for eviction in outcome.evictions {
            let member = members.iter().find(|it| it.workload.id == eviction.victim.workload.id);
            self.evictor.evict(eviction, member, round.alarm, &self.link);
        }
        let is_asking = self.evictor.is_asking_within(&path);
        // Ahead of the probe's last resort.
        let is_out_of_hand = overrun && pool.headroom().deficit() >= Bytes(OVERRUN_DEFICIT / 2);
        if guarded.memory.has_waited_enough(&self.settings, &pool, is_asking) || is_out_of_hand {
            self.evictor.stop_waiting_within(&path, &self.link);
        }
        if let Some(case) = outcome.report {
            self.link.emit(Event::NoRelief(Box::new(case)));
        }
        guarded.credit = Some(outcome.credit);

        let mut outlook =
            drop_off::step(&mut guarded.drop_off, &self.settings.drop_off, &pool, round.now);
        let counts = |cause: &drop_off::Cause| !is_threshold || *cause == drop_off::Cause::Reserve;
        outlook.drop_off =
            outlook.drop_off.filter(counts).filter(|_| self.settings.mode != Mode::Off);
        let status =
            PoolStatus { pool, outlook, unrelieved: outcome.unrelieved, is_threshold, crowded };
        if guarded.dropping_off != status.outlook.drop_off.is_some() {
            guarded.dropping_off ^= true;
            self.link.emit(Event::DropOff(Box::new(status.clone())));
        }
        Some(status)
    }

    /// Runs the memory rule, and returns the workloads that it looked at too.
    fn weigh(&mut self, guarded: &mut Guarded, pass: Pass) -> (memory::Outcome, Vec<Member>) {
        let (path, line) = (guarded.path().to_owned(), guarded.line());
        loop {
            let (mut members, mut recalled, mut seen) = (Vec::new(), Vec::<Member>::new(), None);
            let candidates = || {
                members = self.roster.offline_now();
                members.retain(|member| {
                    member.cgroup.path().starts_with(&path)
                        && !self.evictor.ledger.excludes(member.workload.id, self.settings.mode)
                });
                let weigh = |member| self.candidate(member, line, pass.at, &mut recalled);
                seen.insert(Vec::from_iter(members.iter().filter_map(weigh))).clone()
            };
            let input = pass.input(&self.settings, &self.protect);
            let outcome = memory::step(&mut guarded.memory, &input, candidates, pass.at);
            let has_shrunk = |Eviction { victim, .. }: &Eviction| {
                let member = recalled.iter().find(|it| it.workload.id == victim.workload.id);
                let size = |usage: Option<Usage>| usage.map(|it| it.total());
                member.is_some_and(|it| {
                    !it.is_populated()
                        || size(it.cgroup.usage()).map(|now| now + SHRINKAGE) < size(victim.usage)
                })
            };
            if !outcome.evictions.iter().any(has_shrunk) {
                self.link.record(Pass { candidates: seen, ..pass }, &outcome);
                return (outcome, members);
            }
            self.weights.forget_latest();
            guarded.memory = pass.state.clone();
        }
    }

    /// `None` if it has no processes. One that was not read afresh is added to `recalled`.
    fn candidate(
        &self,
        member: &Member,
        line: u32,
        now: Moment,
        recalled: &mut Vec<Member>,
    ) -> Option<Candidate> {
        let id = member.workload.id;
        let probe = self.kernel.as_ref().filter(|_| !self.blindness.lasts(now));
        let counters = probe.map(|it| it.counters.get(&id.0, 0).unwrap_or_default());
        let usage = match counters.and_then(|it| self.weights.recall(id, Bytes(it.charged))) {
            Some(usage) => {
                let usage = usage?;
                recalled.push(member.clone());
                Some(usage)
            }
            None => member.is_populated().then(|| member.cgroup.usage())?,
        };
        let held = self.holds.holds(id);
        Some(Candidate {
            workload: member.workload.clone(),
            usage,
            growing: held || counters.is_none_or(|it| now.since(Moment(it.charged_at)) < GROWING),
            held,
            overrunning: self.holds.overrunning(line).any(|it| it == id),
            evicted_often: self.evictor.ledger.history.evicted_often(member.workload.job(), now),
            refused: self.evictor.ledger.is_refused(id),
            culprit: usage.is_some_and(|usage| self.weights.has_surged(id, usage)),
        })
    }

    /// The probe has killed one process. A workload ends as a unit, so the rest follows.
    pub fn finish_last_resort(&mut self, id: CgroupId, deficit: Bytes) {
        let member = self.roster.offline_now().into_iter().find(|member| member.workload.id == id);
        let victim = match &member {
            Some(Member { workload, cgroup, .. }) => Candidate {
                usage: cgroup.usage(),
                growing: true,
                ..Candidate::unmeasured(workload.clone())
            },
            None => Candidate::unmeasured(Workload {
                id,
                name: format!("cgroup {}", id.0).into(),
                offline: Some(Arc::default()),
            }),
        };
        let case = Case {
            figures: Figures { needed_bytes: Some(deficit), ..Figures::default() },
            candidates: victims::explain(std::slice::from_ref(&victim), &self.protect, &[&victim]),
        };
        let eviction = Eviction {
            victim,
            rule: Rule::LastResort,
            mode: Mode::Enforce,
            grace: Duration::ZERO,
            case: Arc::new(case),
        };
        self.evictor.evict(eviction, member.as_ref(), None, &self.link);
    }

    /// A hold ends when its line has credit again, and in any case when it expires.
    fn release_due_holds(&mut self) {
        let now = sys::now();
        let is_short = |line: u32| {
            let pool = self.pools.iter().find(|pool| pool.line() == line);
            pool.and_then(|pool| pool.credit).is_some_and(|credit| credit <= Headroom::ZERO)
        };
        let due = |hold: &Hold| {
            let expired = now.since(Moment(hold.held_at)) >= self.settings.max_hold.0;
            let ended = expired || self.settings.mode != Mode::Enforce;
            ended
                || !(is_short(hold.line) || self.evictor.ledger.is_doomed(CgroupId(hold.workload)))
        };
        for hold in self.holds.release(due, now) {
            let (workload, after) = (CgroupId(hold.workload), now.since(Moment(hold.held_at)));
            if !self.evictor.ledger.was_killed(workload) {
                self.link.emit(Event::Resumed { workload, after });
            }
        }
    }

    fn line(&self, index: u32) -> Option<&Line> {
        self.kernel.as_ref()?.lines.all().get(index as usize)
    }
}
