//! The engine: all the rules that run about once a second, as one pure function.
//!
//! The agent's control loop measures the node, calls [`Engine::tick`], and carries out the [`Plan`].
//! `levee replay` and the simulation call the same function. The memory rule is not part of it,
//! since a shortage cannot wait for a tick.

mod drain;
pub mod idle;
mod input;
mod limits;
mod offer;
mod results;
mod settings;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::drain::Drain;
use self::offer::{Offer, OfferInput};
use crate::capacity::{self, Capacity, Resources, UsageHistory};
use crate::contention::network::LinkUse;
use crate::contention::{ContentionInput, TickDecisions, TickRules};
use crate::decision::Eviction;
use crate::eviction::{EvictionContext, Permits};
use crate::memory::stall;
use crate::scratch;
use crate::settings::Mode;
use crate::snapshot::{BothWays, Volume};
use crate::taints::{ActiveTaints, Reading, Taint, TaintDecision, TaintInput};
use crate::throttle::Notice;
use crate::units::CgroupId;

pub use input::{EngineEvent, NodeFacts, ReflexSummary, SchedulerSize, StoredTaints, TickInput};
pub use limits::{OfflineCgroup, OfflineTier, is_exempt};
pub use offer::OfferChange;
pub use results::{AttemptedThrottle, LimitResult, LimitResults};
pub use settings::RuleSettings;

/// Capacity, the load and the metrics need a measurement this often, even on an idle node.
const LONGEST_IDLE_SPELL: Duration = Duration::from_secs(10);

/// What the agent should do and report. The limits that it should set come from [`Engine::limits`].
#[derive(Default)]
pub struct Plan {
    /// Each notice comes with the mode of the rule that made it.
    pub notices: Vec<(Notice, Mode)>,
    /// The evictions to pass to the eviction ledger, which applies the budget and asks the platforms.
    pub evictions: Vec<Eviction>,
    pub taints: Vec<TaintDecision>,
    pub offer: Option<OfferChange>,
    /// Set when a drain has finished. The stop command is then run, or in `Observe` mode only reported.
    pub stop_command: Option<Mode>,
}

/// The state of every rule. Recordings store each part, so a new field needs a default.
#[derive(Clone, Default)]
pub struct Engine {
    pub rules: TickRules,
    pub scratch: scratch::State,
    pub node: NodeRules,
}

/// The state of the rules about the node as a whole: capacity, taints and a drain.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeRules {
    offer: Offer,
    taints: ActiveTaints,
    drain: Option<Drain>,
    /// The last victim of the scratch rule, if its platform has refused.
    refused_scratch_victim: Option<CgroupId>,
}

impl Engine {
    /// Creates an engine with the taints and the capacity that an earlier agent has stored.
    pub fn restored(
        settings: &RuleSettings,
        stored: &StoredTaints,
        earned: Option<Resources>,
    ) -> Self {
        let node = NodeRules {
            offer: Offer::restored(earned, stored.read_at),
            taints: ActiveTaints::restored(&settings.taints, &stored.taints),
            drain: Drain::of(stored),
            refused_scratch_victim: None,
        };
        Self { node, ..Self::default() }
    }

    /// Runs every rule once. The order matters: evictions are listed in the order in which they
    /// draw on the budget, capacity goes by the harm that was found, and taints go by both.
    pub fn tick(&mut self, settings: &RuleSettings, input: &TickInput<'_>) -> Plan {
        let context = &input.reflex.context(settings, input.snapshot);
        let mut plan = Plan::default();
        if let Some(drain) = self.node.drain.as_mut().filter(|_| input.node.is_some()) {
            drain.step(&settings.taints.need_to_stop, context, &mut plan);
        }
        let TickDecisions { notices, evictions } = self.step_rules(settings, input, context);
        plan.notices = notices;
        plan.evictions.extend(evictions);
        self.step_scratch(&settings.scratch, input, context, &mut plan.evictions);

        let Some(node) = input.node else { return plan };
        let NodeRules { offer, taints, .. } = &mut self.node;
        let (interval, contention) = (input.interval, &self.rules);
        let is_tainted = taints.iter().any(|taint| taint.info().withdraws_capacity);
        plan.offer =
            offer.step(&settings.capacity, &OfferInput { interval, node, contention, is_tainted });
        let with_inodes = |volume: &Option<Volume>| Some(volume.as_ref()?.or_fuller(&node.inodes));
        let taint_input = TaintInput {
            interval,
            pools: node.pools.as_deref(),
            is_memory_unrelieved: node.is_memory_unrelieved,
            volumes: &Vec::from_iter(node.volumes.iter().map(with_inodes)),
            capacity: offer.capacity.as_ref(),
            capacity_mode: settings.capacity.mode,
        };
        plan.taints = taints.step(&settings.taints, &taint_input, contention);
        plan
    }

    fn step_rules(
        &mut self,
        settings: &RuleSettings,
        input: &TickInput<'_>,
        context: &EvictionContext<'_>,
    ) -> TickDecisions {
        let mut decisions = TickDecisions::default();
        let (memory, protect) = (&settings.memory, &settings.protect);
        decisions.evictions.extend(stall::step(
            &mut self.rules.stall,
            memory,
            protect,
            input.snapshot,
        ));
        if let Some(memory) = &input.reflex.memory {
            let network_caps = &settings.planned_network_caps(input.node);
            let input = ContentionInput { interval: input.interval, context, memory, network_caps };
            self.rules.step_contention(&settings.contention, &input, &mut decisions);
        }
        decisions
    }

    fn step_scratch(
        &mut self,
        settings: &scratch::Settings,
        input: &TickInput<'_>,
        context: &EvictionContext<'_>,
        evictions: &mut Vec<Eviction>,
    ) {
        self.node.refused_scratch_victim.take_if(|id| context.refused.contains(id));
        if let Some(node) = input.node {
            self.scratch.watch(settings, node.volumes.iter().flatten());
            self.scratch.watch_inodes(settings, &node.inodes);
        }
        // Returns whether there are new victims, and all of them will really be evicted.
        let mut add = |new: Vec<Eviction>| {
            let are_real = !new.is_empty() && settings.mode == Mode::Enforce;
            evictions.extend(new);
            are_real && evictions.iter().filter(|it| it.is_budgeted()).count() <= context.budget
        };
        for scan in input.scans {
            if add(scratch::step(&self.scratch, settings, scan, context)) {
                self.scratch.evicted(scan.clone());
            }
        }
        for scan in input.inode_scans {
            if add(scratch::step_inodes(&self.scratch, settings, scan, context)) {
                self.scratch.evicted(scan.in_bytes());
            }
        }
    }

    /// Answers something that cannot wait for the next tick.
    pub fn on(&mut self, settings: &RuleSettings, event: &EngineEvent) -> Plan {
        let (mut plan, node) = (Plan::default(), &mut self.node);
        match *event {
            // What a rule only pretended to do must not lead to a real taint.
            EngineEvent::MemoryEmergency { is_observed: true, .. }
                if settings.taints.oom.mode == Mode::Enforce => {}
            EngineEvent::MemoryEmergency { cause, at, .. } => {
                let reading = Reading::Above(cause);
                plan.taints.extend(node.taints.apply(&settings.taints, Taint::Oom, reading, at));
            }
            EngineEvent::LongWaits(ref waits) => {
                plan.notices = self.rules.on_long_waits(&settings.contention.cpu, waits);
            }
            EngineEvent::ScratchVictimRefused(id) => {
                (self.scratch, node.refused_scratch_victim) = (scratch::State::default(), Some(id));
            }
            EngineEvent::OperatorCommand(ref stored) => {
                node.taints.replace(&stored.taints);
                node.drain = Drain::of(stored).map(|new| node.drain.take().unwrap_or(new));
            }
        }
        plan
    }

    /// Whether the next tick needs the last scans again, to choose another victim for one that was
    /// refused.
    pub fn wants_last_scans(&self, reflex: &ReflexSummary) -> bool {
        self.node.refused_scratch_victim.is_some_and(|id| reflex.refused.contains(&id))
    }

    /// Whether a tick may be skipped on a node where nothing is going on.
    pub fn may_skip_tick(&self, settings: &RuleSettings, since_last_tick: Duration) -> bool {
        let (capacity, taints) = (&settings.capacity, &settings.taints);
        let spans =
            [capacity.period, taints.high_load.average_over, taints.high_disk.saturated_for];
        since_last_tick
            < spans.into_iter().map(|span| span.0).fold(LONGEST_IDLE_SPELL, Duration::min)
            && settings.scratch.dirs.is_empty()
            && self.node.taints.iter().all(|taint| !taint.info().needs_every_tick)
            && self.rules.is_idle()
    }

    /// The evictions that are allowed at present.
    pub fn permits(&self, settings: &RuleSettings) -> Permits {
        settings.permits(self.node.drain.is_some())
    }

    /// Returns the node's capacity, or `None` until it has been worked out and while the capacity
    /// rule is off.
    pub fn capacity(&self) -> Option<&Capacity> {
        self.node.offer.capacity.as_ref()
    }

    /// The capacity rule's own state, for its outlook and its history.
    pub fn capacity_state(&self) -> &capacity::State {
        &self.node.offer.state
    }

    pub fn with_usage_history(mut self, history: UsageHistory) -> Self {
        self.node.offer.state.restore_history(history);
        self
    }

    /// The capacity that a restart should begin from.
    pub fn earned_capacity(&self) -> Option<Resources> {
        self.node.offer.earned
    }

    /// Whether the next report of long waits would make the CPU pool smaller.
    pub fn can_shrink_cpu_pool(&self, settings: &RuleSettings) -> bool {
        self.rules.cpu.state().can_shrink_pool(&settings.contention.cpu)
    }

    pub fn link_use(&self) -> BothWays<LinkUse> {
        self.rules.network.state().link_use()
    }

    pub fn load_per_core(&self) -> f64 {
        self.node.taints.rules.high_load.load_per_core
    }
}
