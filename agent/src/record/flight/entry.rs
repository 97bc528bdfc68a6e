//! What a recording holds. All of it is part of the stored format, the rules' state included.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use levee_policies::contention::TickRules;
use levee_policies::decision::Eviction;
use levee_policies::engine::{
    Engine, EngineEvent, NodeFacts, NodeRules, Plan, ReflexSummary, RuleSettings,
};
use levee_policies::eviction::ledger::Pending;
use levee_policies::interval::Interval;
use levee_policies::memory::{self, Alerts, Brake, Evidence};
use levee_policies::scratch;
use levee_policies::settings::{self, Mode, Protect};
use levee_policies::snapshot::{Candidate, CpuTimes, Pool, Snapshot};
use levee_policies::units::{Bytes, CgroupId, Moment, Name};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::audit::{Action, Record};
use crate::model::config::Origin;

/// The first line of a recording.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Header {
    /// The id of the audit record that began the incident.
    pub id: String,
    pub version: String,
    pub node: Option<Name>,
    /// When the incident began, in RFC 3339. `at` is the same moment on the entries' clock.
    pub time: String,
    pub at: Moment,
    pub origin: Origin,
    pub dry_run: bool,
    pub paused: bool,
}

/// The second line of a recording: the rules' state and the snapshot from before the first tick.
#[derive(Default, Serialize, Deserialize)]
pub struct Start {
    rules: TickRules,
    #[serde(default)]
    node_rules: NodeRules,
    pub snapshot: Arc<Snapshot>,
}

impl Start {
    pub fn new(engine: &Engine, snapshot: Arc<Snapshot>) -> Self {
        Self { rules: engine.rules.clone(), node_rules: engine.node.clone(), snapshot }
    }

    /// Rebuilds the engine. The scratch rule's state is left out, since it is recorded with each scan.
    pub fn engine(&self) -> Engine {
        Engine { rules: self.rules.clone(), node: self.node_rules.clone(), ..Engine::default() }
    }
}

/// Each line of a recording after the first two.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Entry {
    Pass(Box<Pass>),
    Tick(Box<Tick>),
    Record(Moment, Box<Record>),
}

impl Entry {
    /// Estimates the entry's size, in units of about one workload sample. Each divisor is roughly how many
    /// items of that kind take the memory of one sample.
    pub fn weight(&self) -> usize {
        2 + match self {
            Self::Pass(pass) => pass.candidate_count() / 2,
            Self::Tick(tick) => {
                tick.changes.workloads.len()
                    + tick.cpu_times.len() / 3
                    + tick.inputs.decisions.len() / 2
                    + tick.order.as_ref().map_or(0, |it| it.len() / 32)
            }
            Self::Record(_, record) => record.candidates.len() / 4,
        }
    }
}

/// What a rule called for, before the budget or a platform had a say.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decision {
    pub action: Action,
    pub dry_run: bool,
    pub rule: Option<String>,
    pub workload: Option<Name>,
    pub summary: Name,
}

impl From<Record> for Decision {
    fn from(Record { action, dry_run, rule, workload, summary, .. }: Record) -> Self {
        Self { action, dry_run, rule, workload, summary: summary.into() }
    }
}

impl Decision {
    pub fn of_eviction(eviction: &Eviction) -> Self {
        Record::of_eviction(eviction, None).into()
    }

    pub(crate) fn of_plan(plan: &Plan, settings: &RuleSettings) -> Vec<Self> {
        // Every field is named, so that a replay cannot miss a new kind of decision.
        let Plan { notices, evictions, taints, offer, stop_command } = plan;
        let words = &settings.taints.need_to_stop.stop_command;
        (notices.iter().map(|(notice, mode)| Record::of_notice(notice, *mode)))
            .chain(evictions.iter().map(|eviction| Record::of_eviction(eviction, None)))
            .chain(stop_command.map(|mode| Record::of_stop_command(words, mode)))
            .chain(offer.iter().map(Record::of_offer))
            .chain(taints.iter().map(Record::of_taint_decision))
            .map(Self::from)
            .collect()
    }

    /// Whether the decision is about the node as a whole: its capacity, a taint or the stop command.
    pub(crate) fn is_about_the_node(&self) -> bool {
        matches!(
            self.action,
            Action::Capacity | Action::Taint | Action::Untaint | Action::StopCommand
        )
    }

    pub fn of_outcome(outcome: &memory::Outcome, mode: Mode) -> Vec<Self> {
        let report = outcome.report.iter().map(|case| Record::of_no_relief(case, mode).into());
        outcome.evictions.iter().map(Self::of_eviction).chain(report).collect()
    }

    /// Whether both decisions take the same action on the same workload by the same rule, whatever
    /// their figures.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.action, self.dry_run, &self.rule, &self.workload)
            == (other.action, other.dry_run, &other.rule, &other.workload)
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PoolKind {
    Node,
    Limit,
    /// A platform's eviction threshold, whose reserve the platform sets.
    Threshold,
    Numa,
    Commit,
}

/// One step of the memory rule for one pool.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pass {
    pub at: Moment,
    pub kind: PoolKind,
    pub pool: Pool,
    pub pending: Pending,
    pub brake: Brake,
    pub overrun_limit: Option<Bytes>,
    pub stranded: bool,
    #[serde(default)]
    pub alerts: Alerts,
    /// The rule's state before the step.
    pub state: memory::State,
    /// The candidates for eviction, if the rule asked for them.
    pub candidates: Option<Vec<Candidate>>,
    #[serde(default)]
    pub evidence: Evidence,
    pub decisions: Vec<Decision>,
}

impl Pass {
    pub fn candidate_count(&self) -> usize {
        self.candidates.as_ref().map_or(0, Vec::len)
    }

    pub fn input<'a>(
        &'a self,
        settings: &'a settings::Memory,
        protect: &'a Protect,
    ) -> memory::Input<'a> {
        let Self { ref pool, pending, brake, overrun_limit, stranded, .. } = *self;
        memory::Input { settings, protect, pool, pending, brake, overrun_limit, stranded }
    }
}

/// The engine's inputs for one tick, other than the snapshot, and what it decided.
#[derive(Default, Serialize, Deserialize)]
pub struct TickRecord {
    /// The events since the previous tick.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<EngineEvent>,
    #[serde(rename = "circumstances")]
    pub reflex: ReflexSummary,
    #[serde(default)]
    pub node: Option<NodeFacts>,
    /// Each scan comes with the scratch rule's state before the tick.
    pub scans: Vec<(scratch::State, scratch::Scan)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inode_scans: Vec<(scratch::State, scratch::InodeScan)>,
    /// The decisions that the events led to, followed by those of the tick itself.
    pub decisions: Vec<Decision>,
    /// The platform's name and selector input for each workload that is new to the recording.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub selector_inputs: BTreeMap<CgroupId, (String, Value)>,
}

#[derive(Serialize, Deserialize)]
pub struct Tick {
    /// The snapshot, without the workloads that are as in the previous snapshot, or are in `cpu_times`.
    pub changes: Snapshot,
    /// The workloads of which only the CPU times have changed.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    cpu_times: Box<[CpuTimes]>,
    /// Whether the CPU layout is left out of `changes`, because it is that of the previous snapshot.
    #[serde(default)]
    same_cpu_layout: bool,
    /// The ids of all workloads in order, if that list differs from the previous snapshot's.
    order: Option<Vec<CgroupId>>,
    #[serde(rename = "judged")]
    pub inputs: TickRecord,
}

impl Tick {
    pub fn new(Interval { before, after, pairs, .. }: &Interval<'_>, inputs: TickRecord) -> Self {
        let (mut changed, mut cpu_times) = (Vec::new(), Vec::new());
        // The pairs are in the order of `after`.
        let mut pairs = pairs.iter().peekable();
        for sample in &after.workloads {
            let pair = pairs.next_if(|pair| pair.after.workload.id == sample.workload.id);
            if pair.is_some_and(|pair| pair.before == sample) {
                continue;
            }
            match pair.and_then(|pair| CpuTimes::if_only_change(pair.before, sample)) {
                Some(times) => cpu_times.push(times),
                None => changed.push(sample),
            }
        }
        let mut changes = after.with_workloads(changed.into_iter().cloned().collect());
        let same_cpu_layout = changes
            .cpu_layout
            .take_if(|layout| Some(&*layout) == before.cpu_layout.as_ref())
            .is_some();
        Self {
            changes,
            cpu_times: cpu_times.into(),
            same_cpu_layout,
            order: ids(before).ne(ids(after)).then(|| ids(after).collect()),
            inputs,
        }
    }

    pub fn snapshot(&self, before: &Snapshot) -> Snapshot {
        let all = before.workloads.iter().chain(&self.changes.workloads);
        let mut latest: HashMap<_, _> = all.map(|it| (it.workload.id, it.clone())).collect();
        for times in &self.cpu_times {
            latest.entry(times.id).and_modify(|sample| times.write_into(sample));
        }
        let order = self.order.clone().unwrap_or_else(|| ids(before).collect());
        let workloads = order.iter().filter_map(|id| latest.remove(id)).collect();
        let cpu_layout =
            if self.same_cpu_layout { &before.cpu_layout } else { &self.changes.cpu_layout };
        Snapshot { cpu_layout: cpu_layout.clone(), ..self.changes.with_workloads(workloads) }
    }
}

fn ids(snapshot: &Snapshot) -> impl Iterator<Item = CgroupId> {
    snapshot.workloads.iter().map(|it| it.workload.id)
}
