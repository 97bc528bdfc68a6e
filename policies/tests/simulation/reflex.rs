//! A stand-in for the agent's reflex thread: run the memory rule, and do what the ledger says.

use std::time::Duration;

use levee_policies::decision::Eviction;
use levee_policies::engine::{EngineEvent, RuleSettings};
use levee_policies::eviction::Permits;
use levee_policies::eviction::ledger::{EvictionLedger, EvictionRequest, Sighting, Step};
use levee_policies::memory::holds::Hold;
use levee_policies::memory::{self, Alerts, Brake, Evidence, growth};
use levee_policies::settings::Mode;
use levee_policies::snapshot::{Candidate, Snapshot};
use levee_policies::taints::Cause;
use levee_policies::units::{Bytes, CgroupId, Headroom, Moment, Percent};

use crate::agent::Bug;
use crate::node::{Cgroup, LogEntry, Node, Platform};

/// How long a memory emergency waits for a platform.
pub const PLATFORM_PATIENCE: Duration = Duration::from_secs(1);
const LEAST_GROWTH: Bytes = Bytes::mib(8);

pub struct Reflex {
    bug: Option<Bug>,
    pub ledger: EvictionLedger<CgroupId>,
    pub growth: growth::History,
    pub is_unrelieved: bool,
    memory: memory::State,
    /// The platforms' replies that arrive before the next pass.
    replies: Vec<(CgroupId, Option<String>)>,
}

impl Reflex {
    pub fn new(permits: Permits, bug: Option<Bug>, now: Moment) -> Self {
        let (ledger, growth, is_unrelieved, memory, replies) = Default::default();
        let mut reflex = Self { bug, ledger, growth, is_unrelieved, memory, replies };
        reflex.ledger.set_permits(permits);
        if bug == Some(Bug::StartsFromZero) {
            reflex.growth.note(&Snapshot { at: now, ..Snapshot::default() }, Bytes::ZERO);
        }
        reflex
    }

    pub fn set_permits(&mut self, permits: Permits, node: &Node) {
        self.ledger.set_permits(permits);
        self.ledger.withdraw_the_unjustified(|id| node.cgroups.get(id)?.workload.offline.clone());
    }

    /// Returns the memory emergency that the engine must hear of, if there is one.
    pub fn pass(&mut self, settings: &RuleSettings, node: &mut Node) -> Option<EngineEvent> {
        self.follow_victims(settings, node);
        let input = memory::Input {
            settings: &settings.memory,
            protect: &settings.protect,
            pool: &node.pool(),
            pending: self.ledger.pending(|_| true),
            brake: Brake::Hold { unholdable: Percent(0.0) },
            overrun_limit: None,
            stranded: false,
        };
        let mut state = self.memory.clone();
        let investigate = || (self.candidates(settings.memory.mode, node), Evidence::default());
        let outcome =
            memory::step_with(&mut state, &input, Alerts::default(), investigate, node.now);
        (self.memory, self.is_unrelieved) = (state, outcome.unrelieved);

        let extreme = outcome.evictions.iter().find(|eviction| eviction.rule.is_extreme());
        let emergency = extreme.map(|eviction| EngineEvent::MemoryEmergency {
            cause: Cause::ExtremeKill,
            is_observed: eviction.mode != Mode::Enforce,
            at: node.now,
        });
        if outcome.evictions.iter().any(|eviction| eviction.mode == Mode::Enforce) {
            node.log.push(LogEntry::Choice(outcome.evictions.clone()));
        }
        outcome.evictions.into_iter().for_each(|eviction| self.evict(eviction, node));
        let is_asking = self.ledger.is_awaiting_platform(|_| true);
        if self.memory.has_waited_enough(&settings.memory, input.pool, is_asking) {
            let steps = self.ledger.end_waits(|_| true, node.now);
            self.carry_out(steps, node);
        }
        node.credit = (settings.memory.mode == Mode::Enforce).then_some(outcome.credit);
        self.release_holds(settings, outcome.credit, node);
        emergency
    }

    fn follow_victims(&mut self, settings: &RuleSettings, node: &mut Node) {
        for (id, refusal) in std::mem::take(&mut self.replies) {
            let step = self.ledger.on_platform_reply(id, refusal, node.now);
            self.carry_out(step, node);
        }
        let mut steps = self.ledger.end_waits(|_| false, node.now);
        let look = |id, _: &mut CgroupId, _| match node.cgroups.get(&id) {
            Some(cgroup) => Sighting::Populated(cgroup.usage().map(|usage| usage.total())),
            None => Sighting::Empty,
        };
        steps.extend(self.ledger.follow(look, settings.memory.return_deadline.0, node.now));
        if self.bug == Some(Bug::KeepsKilling) {
            steps.extend(self.ledger.dying().into_iter().map(Step::KillAgain));
        }
        self.carry_out(steps, node);
    }

    fn candidates(&self, mode: Mode, node: &Node) -> Vec<Candidate> {
        let jobs = Vec::from_iter(
            node.offline().filter(|job| !self.ledger.excludes(job.workload.id, mode)),
        );
        // Every job charges memory all the time, as one that reads files does.
        let reading = |job: &&Cgroup| growth::Reading {
            id: job.workload.id,
            size: growth::Size {
                footprint: job.usage().unwrap_or_default().total(),
                shared: Bytes::ZERO,
            },
            is_active: true,
        };
        let readings = Vec::from_iter(jobs.iter().map(reading));
        let culprits = self.growth.culprits(&readings, node.used(), LEAST_GROWTH);
        let candidate = |job: &&Cgroup| Candidate {
            usage: job.usage(),
            held: job.held_since.is_some(),
            evicted_often: self.ledger.history.evicted_often(job.workload.job(), node.now),
            refused: self.ledger.is_refused(job.workload.id),
            culprit: culprits.contains(&job.workload.id),
            ..Candidate::unmeasured(job.workload.clone())
        };
        jobs.iter().map(candidate).collect()
    }

    fn release_holds(&self, settings: &RuleSettings, credit: Headroom, node: &mut Node) {
        for cgroup in node.cgroups.values_mut() {
            let (is_doomed, is_permitted) =
                (self.ledger.is_doomed(cgroup.workload.id), cgroup.may_be_held());
            cgroup.held_since.take_if(|since| {
                let (age, is_short) = (node.now.since(*since), credit <= Headroom::ZERO);
                Hold { age, is_short, is_doomed, is_permitted }.is_over(&settings.memory)
            });
        }
    }

    pub fn evict(&mut self, eviction: Eviction, node: &mut Node) {
        let victim = eviction.victim.workload.id;
        let platform = node.cgroups.get(&victim).and_then(|cgroup| cgroup.nature.platform);
        let platform_patience = platform.map(|_| PLATFORM_PATIENCE);
        let request = EvictionRequest { eviction, victim, platform_patience, alarm: None };
        let step = self.ledger.request(request, node.now);
        self.carry_out(step, node);
    }

    fn carry_out(&mut self, steps: impl IntoIterator<Item = Step<CgroupId>>, node: &mut Node) {
        for step in steps {
            match step {
                Step::AskPlatform(eviction) => self.ask(eviction.victim.workload.id, node),
                Step::Begin { eviction, .. } | Step::Hasten(eviction)
                    if eviction.mode == Mode::Enforce =>
                {
                    let (id, kills_at_once) =
                        (eviction.victim.workload.id, eviction.kills_at_once());
                    node.log.push(LogEntry::Evict(eviction));
                    if kills_at_once { self.kill(id, node) } else { node.terminate(id) }
                }
                Step::KillAtDeadline(id) | Step::KillAgain(id) => self.kill(id, node),
                Step::Refused { eviction, .. } => {
                    node.log.push(LogEntry::Refusal(eviction.victim.workload.id))
                }
                Step::OverBudget(_) => node.log.push(LogEntry::OverBudget),
                Step::Stuck(_) => node.log.push(LogEntry::Stuck),
                Step::Begin { .. }
                | Step::Hasten(_)
                | Step::LeftToPlatform(_)
                | Step::Gone { .. } => {}
            }
        }
    }

    fn ask(&mut self, id: CgroupId, node: &mut Node) {
        node.log.push(LogEntry::Ask(id));
        match node.cgroups.get(&id).and_then(|cgroup| cgroup.nature.platform) {
            Some(Platform::Agrees) => self.replies.push((id, None)),
            Some(Platform::Refuses) => self.replies.push((id, Some("a disruption budget".into()))),
            Some(Platform::Hangs) | None => {}
        }
    }

    /// No kill is known to be complete, as with a pod, whose processes are killed one by one.
    fn kill(&mut self, id: CgroupId, node: &mut Node) {
        node.kill(id);
        self.ledger.note_kill(id, false);
    }
}
