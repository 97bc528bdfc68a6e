//! The eight promises, checked against the node as it really is. Nothing here sees the agent's state.

use std::collections::BTreeSet;
use std::time::Duration;

use levee_policies::decision::{Eviction, Rule, Verdict};
use levee_policies::memory::SLACK;
use levee_policies::snapshot::OfflinePolicy;
use levee_policies::taints::{Taint, TaintChange};
use levee_policies::units::{Bytes, CgroupId, Headroom, Moment};

use crate::node::{Cgroup, CpuUse, LogEntry, Node, Platform, RESERVE, STEP};
use crate::reflex::PLATFORM_PATIENCE;

/// A quota doubles each second once the harm is over, and has passed the node's cores by then.
const QUOTAS_END_WITHIN: Duration = Duration::from_secs(12);
/// Each of the node's jobs may be refused once, and then a platform may hang.
const RELIEF_WITHIN: Duration = PLATFORM_PATIENCE.saturating_add(STEP.saturating_mul(12));

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Promise {
    OnlineWorkIsLeftAlone,
    NothingOutlivesItsReason,
    ProtectionNeedsNothingRemote,
    PressureAloneJustifiesNothing,
    LeastHarmThatWorks,
    MissingIsNotZero,
    EveryActionExplainsItself,
    OperatorCanStopIt,
}

pub struct Broken {
    pub promise: Promise,
    details: String,
}

impl std::fmt::Debug for Broken {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} is broken: {}", self.promise, self.details)
    }
}

type Check = fn(&Watcher, &Node) -> Result<(), String>;

macro_rules! require {
    ($holds:expr, $($why:tt)+) => {
        if !$holds {
            return Err(format!($($why)+));
        }
    };
}

/// What the promises need to know of earlier steps.
#[derive(Default)]
pub struct Watcher {
    /// When the running agent started. `None` while there is none.
    started_at: Option<Moment>,
    /// Since when the reserve has been short, with a job to evict and no victim on its way out.
    unanswered_since: Option<Moment>,
    audited_victims: BTreeSet<CgroupId>,
    killed: BTreeSet<CgroupId>,
    refused: BTreeSet<CgroupId>,
    /// The budget's period is longer than a history, so this counts from the agent's start.
    budgeted_evictions: usize,
}

impl Watcher {
    pub fn check(&mut self, node: &Node) -> Result<(), Broken> {
        self.note(node);
        let checks: [(Promise, Check); 8] = [
            (Promise::OnlineWorkIsLeftAlone, Self::online_work_is_left_alone),
            (Promise::NothingOutlivesItsReason, Self::nothing_outlives_its_reason),
            (Promise::ProtectionNeedsNothingRemote, Self::protection_needs_nothing_remote),
            (Promise::PressureAloneJustifiesNothing, Self::pressure_alone_justifies_nothing),
            (Promise::LeastHarmThatWorks, Self::least_harm_that_works),
            (Promise::MissingIsNotZero, Self::missing_is_not_zero),
            (Promise::EveryActionExplainsItself, Self::every_action_explains_itself),
            (Promise::OperatorCanStopIt, Self::operator_can_stop_it),
        ];
        // While there is no agent, holds and limits stay as it has left them.
        for (promise, check) in checks.into_iter().filter(|_| self.started_at.is_some()) {
            check(self, node).map_err(|why| {
                let details =
                    format!("{why}, at {:?}\n{:?}\n{:#?}", node.now, node.log, node.cgroups);
                Broken { promise, details }
            })?;
        }
        self.killed.extend(node.log.iter().filter_map(|entry| match entry {
            LogEntry::Kill(id) => Some(*id),
            _ => None,
        }));
        Ok(())
    }

    fn note(&mut self, node: &Node) {
        for entry in &node.log {
            match entry {
                LogEntry::Start => *self = Self { started_at: Some(node.now), ..Self::default() },
                LogEntry::Crash => self.started_at = None,
                LogEntry::Refusal(id) => drop(self.refused.insert(*id)),
                LogEntry::Evict(eviction) => {
                    self.audited_victims.insert(eviction.victim.workload.id);
                    self.budgeted_evictions += usize::from(eviction.rule == Rule::Cpu);
                }
                _ => {}
            }
        }
        let deficit = node.pool().headroom().deficit();
        let would_help = |job: &Cgroup| {
            is_ordinary(job)
                && job.usage().is_some()
                && job.size >= deficit.min(RESERVE.times(0.25))
        };
        let is_unanswered = deficit > SLACK
            && !node.checkpoint.is_paused
            && node.offline().any(would_help)
            && node.cgroups.values().all(|cgroup| !cgroup.is_ending);
        self.unanswered_since = is_unanswered.then(|| self.unanswered_since.unwrap_or(node.now));
    }

    fn online_work_is_left_alone(&self, node: &Node) -> Result<(), String> {
        for cgroup in node.cgroups.values().filter(|cgroup| !cgroup.is_offline()) {
            let id = cgroup.workload.id;
            require!(
                !is_touched(cgroup) && !signalled(node).any(|it| it == id),
                "{id:?} is online"
            );
        }
        Ok(())
    }

    fn nothing_outlives_its_reason(&self, node: &Node) -> Result<(), String> {
        let longest_hold = node.settings.memory.max_hold.0;
        for job in node.offline() {
            let (id, age) = (job.workload.id, job.held_since.map(|since| node.now.since(since)));
            require!(age < Some(longest_hold), "{id:?} has been held for {age:?}");
            let waits_for_its_platform = job.nature.platform.is_some();
            let has_room = node.pool().headroom() > Headroom::ZERO;
            require!(
                age.is_none() || !has_room || waits_for_its_platform,
                "{id:?} is held with room"
            );
            let is_calm = node.now.since(node.harmed_at) > QUOTAS_END_WITHIN;
            require!(!is_calm || job.quota_cores().is_none(), "{id:?} has a quota without harm");
        }
        // A restart is no reason to lift a taint, which takes a calm as long as its rule says.
        let uptime = node.now.since(self.started_at.unwrap_or_default());
        for entry in &node.log {
            if let LogEntry::Taint(decision) = entry
                && matches!(decision.change, TaintChange::Clear(_))
            {
                let (_, calm) = node.settings.taints.of(decision.taint);
                require!(uptime >= calm.0, "{decision:?} came {uptime:?} after a start");
            }
        }
        Ok(())
    }

    fn protection_needs_nothing_remote(&self, node: &Node) -> Result<(), String> {
        let wait = self.unanswered_since.map(|since| node.now.since(since));
        require!(wait <= Some(RELIEF_WITHIN), "the reserve has been short for {wait:?}");
        Ok(())
    }

    fn pressure_alone_justifies_nothing(&self, node: &Node) -> Result<(), String> {
        let has_room = node.pool().headroom() > Headroom::ZERO;
        require!(!has_room || choices(node).next().is_none(), "a victim was chosen with room");
        for (eviction, victim) in evictions(node).filter(|(it, _)| it.rule == Rule::Cpu) {
            let is_cause = matches!(victim.nature.cpu, CpuUse::Heavy | CpuUse::Blocking);
            require!(is_cause && node.harmed_at > Moment::default(), "{eviction:?} did no harm");
        }
        Ok(())
    }

    fn least_harm_that_works(&self, node: &Node) -> Result<(), String> {
        let killed = self.killed.iter().filter_map(|id| node.cgroups.get(id));
        let returning: Bytes = (killed.filter(|cgroup| !cgroup.nature.is_unkillable))
            .filter_map(|cgroup| Some(cgroup.usage()?.total()))
            .sum();
        let expected = node.pool().headroom() + returning;
        for victims in choices(node) {
            require!(expected <= Headroom::ZERO, "earlier victims give back {returning}");
            let sizes = || victims.iter().filter_map(|eviction| eviction.victim.relief());
            let without_one = sizes().sum::<Bytes>() - sizes().min().unwrap_or_default();
            let need = expected.deficit().max(Bytes::mib(1));
            require!(without_one < need, "fewer victims would cover {need}");
        }
        for (eviction, victim) in evictions(node) {
            let (id, rule) = (victim.workload.id, eviction.rule);
            require!(!policy(victim).never_kill, "{id:?} may never be killed");
            require!(is_ordinary(victim) || rule.is_risky(), "{id:?} is protected from {rule}");
            let has_good_cause = eviction.is_urgent()
                && (rule.is_extreme() || eviction.victim.culprit || self.refused.contains(&id));
            // If the reserve is vanishing, the platform's reply is not waited for.
            let was_not_waited_for = eviction.is_urgent()
                && node.log.iter().any(|entry| matches!(entry, LogEntry::Ask(it) if *it == id));
            let was_overridden = victim.nature.platform == Some(Platform::Refuses);
            require!(!was_overridden || has_good_cause || was_not_waited_for, "{id:?} was refused");
        }
        Ok(())
    }

    fn missing_is_not_zero(&self, node: &Node) -> Result<(), String> {
        for eviction in choices(node).flatten() {
            let victim = &node.cgroups[&eviction.victim.workload.id];
            require!(!eviction.victim.culprit || victim.has_ever_grown, "{eviction:?} never grew");
            for job in node.offline().filter(|job| job.usage().is_none()) {
                let listed =
                    eviction.case.candidates.iter().find(|it| it.name == job.workload.name);
                require!(listed.is_none_or(|it| it.relief_bytes.is_none()), "{listed:?} is unread");
            }
            require!(victim.usage().is_some() || eviction.victim.held, "{eviction:?} is a guess");
        }
        Ok(())
    }

    fn every_action_explains_itself(&self, node: &Node) -> Result<(), String> {
        for entry in &node.log {
            match entry {
                LogEntry::Kill(id) | LogEntry::Terminate(id) => {
                    require!(self.audited_victims.contains(id), "{id:?} has no audit record");
                }
                LogEntry::Throttle(id) => {
                    let is_true = node.cgroups.get(id).is_some_and(|it| it.quota_cores().is_some());
                    require!(is_true, "{id:?} is said to have a quota, and has none");
                }
                _ => {}
            }
        }
        for (eviction, victim) in evictions(node).filter(|(it, _)| it.rule != Rule::NeedToStop) {
            let (figures, candidates) = (&eviction.case.figures, &eviction.case.candidates);
            let has_figures = figures.needed_bytes.is_some() || figures.waited_percent.is_some();
            let is_listed = candidates
                .iter()
                .any(|it| it.name == victim.workload.name && it.verdict == Verdict::Chosen);
            require!(has_figures && is_listed, "{eviction:?} gives no grounds");
            // The record of such an eviction says that throttling was not enough.
            let was_throttled = !victim.nature.refuses_limits;
            require!(eviction.rule != Rule::Cpu || was_throttled, "{eviction:?} had no quota");
        }
        Ok(())
    }

    fn operator_can_stop_it(&self, node: &Node) -> Result<(), String> {
        let is_acting = node.cgroups.values().any(is_touched) || signalled(node).next().is_some();
        require!(!(node.checkpoint.is_paused && is_acting), "the agent is paused");
        let is_draining = node.checkpoint.taints.contains_key(&Taint::NeedToStop);
        require!(
            is_draining || evictions(node).all(|(it, _)| it.rule != Rule::NeedToStop),
            "the drain is over"
        );
        require!(self.budgeted_evictions <= node.settings.eviction.budget, "the budget is spent");
        Ok(())
    }
}

fn policy(cgroup: &Cgroup) -> OfflinePolicy {
    cgroup.workload.offline.as_deref().cloned().unwrap_or_default()
}

fn is_ordinary(job: &Cgroup) -> bool {
    !policy(job).protected && !policy(job).never_kill
}

fn is_touched(cgroup: &Cgroup) -> bool {
    cgroup.held_since.is_some() || !cgroup.limits.is_empty()
}

/// The workloads that were signalled in this step, or whose platform was asked to evict them.
fn signalled(node: &Node) -> impl Iterator<Item = CgroupId> {
    node.log.iter().filter_map(|entry| match entry {
        LogEntry::Ask(id) | LogEntry::Terminate(id) | LogEntry::Kill(id) => Some(*id),
        _ => None,
    })
}

fn choices(node: &Node) -> impl Iterator<Item = &Vec<Eviction>> {
    node.log.iter().filter_map(|entry| match entry {
        LogEntry::Choice(victims) => Some(victims),
        _ => None,
    })
}

/// The evictions that began in this step, of victims that were still there.
fn evictions(node: &Node) -> impl Iterator<Item = (&Eviction, &Cgroup)> {
    node.log.iter().filter_map(|entry| match entry {
        LogEntry::Evict(eviction) => {
            Some((eviction, node.cgroups.get(&eviction.victim.workload.id)?))
        }
        _ => None,
    })
}
