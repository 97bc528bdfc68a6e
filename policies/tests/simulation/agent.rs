//! A stand-in for the agent's control loop: observe, tick the engine, and apply its plan.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use levee_policies::contention::cache;
use levee_policies::engine::{
    Engine, EngineEvent, LimitResult, LimitResults, NodeFacts, OfflineCgroup, OfflineTier, Plan,
    ReflexSummary, RuleSettings, StoredTaints, TickInput, is_exempt,
};
use levee_policies::interval::Interval;
use levee_policies::settings::{Enforcement, Mode};
use levee_policies::snapshot::{Limit, Snapshot};
use levee_policies::taints::TaintChange;
use levee_policies::throttle::Notice;
use levee_policies::units::CgroupId;

use crate::node::{LogEntry, Node, TOTAL};
use crate::reflex::Reflex;

const TICK: Duration = Duration::from_secs(1);

/// A mistake that is planted to show that the simulation would catch it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bug {
    /// Neither the rules nor the audit log learn that a limit could not be written.
    IgnoresFailedWrites,
    /// After a start, each workload is taken to have grown from nothing.
    StartsFromZero,
    /// A victim that is slow to die is killed again, whatever the operator has done since.
    KeepsKilling,
}

pub struct Agent {
    bug: Option<Bug>,
    /// The configured settings, as a pause restrains them.
    settings: RuleSettings,
    engine: Engine,
    reflex: Reflex,
    limit_results: LimitResults,
    /// The snapshot of the last tick.
    snapshot: Arc<Snapshot>,
}

fn settings_in_effect(node: &Node) -> RuleSettings {
    node.settings.clone().restrained(Enforcement::new(false, node.checkpoint.is_paused))
}

fn stored_taints(node: &Node) -> StoredTaints {
    StoredTaints {
        taints: node.checkpoint.taints.clone().into_iter().collect(),
        drain_age: node.now.since(node.checkpoint.draining_since),
        has_run_stop_command: false,
        read_at: node.now,
    }
}

impl Agent {
    pub fn start(node: &mut Node, bug: Option<Bug>) -> Self {
        node.undo_everything();
        node.log.push(LogEntry::Start);
        let settings = settings_in_effect(node);
        let engine = Engine::restored(&settings, &stored_taints(node), None);
        let reflex = Reflex::new(engine.permits(&settings), bug, node.now);
        let (limit_results, snapshot) = Default::default();
        Self { bug, settings, engine, reflex, limit_results, snapshot }
    }

    pub fn on_operator_change(&mut self, node: &mut Node) {
        self.settings = settings_in_effect(node);
        self.tell_engine(&EngineEvent::OperatorCommand(stored_taints(node)), node);
        self.reflex.set_permits(self.engine.permits(&self.settings), node);
        self.set_limits(node);
    }

    /// The reflex's first pass comes before the first tick, as it does in the agent.
    pub fn step(&mut self, node: &mut Node) {
        if let Some(emergency) = self.reflex.pass(&self.settings, node) {
            self.tell_engine(&emergency, node);
        }
        if node.now.since(self.snapshot.at) >= TICK {
            self.tick(node);
        }
    }

    fn tell_engine(&mut self, event: &EngineEvent, node: &mut Node) {
        let plan = self.engine.on(&self.settings, event);
        self.apply(plan, node);
    }

    fn tick(&mut self, node: &mut Node) {
        let failed_limits = self.limit_results.failed().to_vec();
        let snapshot = Arc::new(Snapshot { failed_limits, ..node.snapshot() });
        self.reflex.growth.note(&snapshot, node.used());
        let previous = std::mem::replace(&mut self.snapshot, snapshot.clone());
        if let Some(interval) = Interval::between(&previous, &snapshot) {
            let (ledger, eviction) = (&self.reflex.ledger, &self.settings.eviction);
            let reflex = ReflexSummary {
                history: ledger.history.clone(),
                leaving: ledger.victims(),
                refused: ledger.refused(),
                spent: eviction.budget - ledger.budget().left(eviction, node.now),
                memory: Some(cache::Memory {
                    total: TOTAL,
                    free: TOTAL - node.used(),
                    crowded: None,
                }),
            };
            let facts = NodeFacts {
                memory: Some(node.pool()),
                pools: Some(vec![node.pool()]),
                is_memory_unrelieved: self.reflex.is_unrelieved,
                ..NodeFacts::default()
            };
            let input = TickInput {
                interval: &interval,
                snapshot: &snapshot,
                reflex: &reflex,
                node: Some(&facts),
                scans: &[],
                inode_scans: &[],
            };
            let plan = self.engine.tick(&self.settings, &input);
            self.apply(plan, node);
        }
        self.set_limits(node);
    }

    fn apply(&mut self, plan: Plan, node: &mut Node) {
        plan.evictions.into_iter().for_each(|eviction| self.reflex.evict(eviction, node));
        for (notice, mode) in plan.notices {
            let audited = self.limit_results.admit(notice, mode, &self.snapshot);
            if let (Some(Notice::Throttled(throttle, _)), Mode::Enforce) = (audited, mode) {
                node.log.push(LogEntry::Throttle(throttle.workload.id));
            }
        }
        for decision in plan.taints.into_iter().filter(|decision| !decision.is_observed) {
            match decision.change {
                TaintChange::Set(cause) => node.checkpoint.taints.insert(decision.taint, cause),
                TaintChange::Clear(_) => node.checkpoint.taints.remove(&decision.taint),
            };
            node.log.push(LogEntry::Taint(decision));
        }
    }

    fn set_limits(&mut self, node: &mut Node) {
        let tier = OfflineTier {
            workloads: Vec::from_iter(node.offline().map(|job| OfflineCgroup {
                id: job.workload.id,
                idle: Limit::Idle,
                requested: &[],
            })),
            groups: node.offline().map(|job| job.workload.id).collect(),
        };
        let mut wanted = self.engine.limits(&self.settings, &tier, &self.snapshot);
        self.limit_results.keep_only(&wanted);
        let path =
            |id: &CgroupId| Some(PathBuf::from(node.cgroups.get(id)?.workload.name.as_str()));
        let dying = Vec::from_iter(self.reflex.ledger.dying().iter().filter_map(path));
        wanted.retain(|(id, _)| !path(id).is_some_and(|cgroup| is_exempt(&cgroup, &dying)));

        node.cgroups.values_mut().for_each(|cgroup| cgroup.limits.clear());
        let mut results = Vec::new();
        for (cgroup, limit) in wanted {
            let writable = node.cgroups.get_mut(&cgroup).filter(|it| !it.nature.refuses_limits);
            let has_failed = writable.map(|it| it.limits.push(limit.clone())).is_none();
            let is_reported = has_failed && self.bug != Some(Bug::IgnoresFailedWrites);
            let failure = is_reported.then(|| "the controller is not enabled".into());
            results.push(LimitResult { cgroup, limit, failure });
        }
        for attempt in self.limit_results.take_results(&results) {
            node.log.push(match attempt.failure {
                None => LogEntry::Throttle(attempt.throttle.workload.id),
                Some(_) => LogEntry::FailedThrottle,
            });
        }
    }
}
