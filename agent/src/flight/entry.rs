//! What a recording holds. All of it is part of the stored format, the rules' state included.

use std::collections::HashMap;
use std::sync::Arc;

use levee_policies::decision::Eviction;
use levee_policies::interval::Interval;
use levee_policies::ledger::Pending;
use levee_policies::memory::{self, Alerts, Brake, Evidence};
use levee_policies::scratch;
use levee_policies::settings::{self, Mode, Protect};
use levee_policies::snapshot::{Candidate, Pool, Sample, Snapshot};
use levee_policies::units::{Bytes, CgroupId, Moment, Name};
use serde::{Deserialize, Serialize};

use crate::audit::{Action, Record};
use crate::config::Origin;
use crate::judge::{Circumstances, Judge, Ruling};

/// The first line.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Header {
    /// Of the record that began the incident.
    pub id: String,
    pub version: String,
    pub node: Option<Name>,
    /// When that was, in RFC 3339 and on the entries' clock.
    pub time: String,
    pub at: Moment,
    pub origin: Origin,
    pub dry_run: bool,
    pub paused: bool,
}

/// The second line: all that the first tick builds on.
#[derive(Default, Serialize, Deserialize)]
pub struct Start {
    pub rules: Judge,
    pub snapshot: Arc<Snapshot>,
}

/// Each further line.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Entry {
    Pass(Pass),
    Tick(Tick),
    Record(Moment, Box<Record>),
}

impl Entry {
    /// Its size, in units of about one sample.
    pub fn weight(&self) -> usize {
        2 + match self {
            Self::Pass(pass) => pass.candidate_count() / 2,
            Self::Tick(tick) => {
                tick.changes.workloads.len() + tick.order.as_ref().map_or(0, |it| it.len() / 32)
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

    pub fn of_ruling(Ruling { notices, evictions }: &Ruling) -> Vec<Self> {
        let notices = notices.iter().map(|(notice, mode)| Record::of_notice(notice, *mode).into());
        notices.chain(evictions.iter().map(Self::of_eviction)).collect()
    }

    pub fn of_outcome(outcome: &memory::Outcome, mode: Mode) -> Vec<Self> {
        let report = outcome.report.iter().map(|case| Record::of_no_relief(case, mode).into());
        outcome.evictions.iter().map(Self::of_eviction).chain(report).collect()
    }

    /// The same was done to the same workload, whatever the figures.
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
    /// A platform's, whose reserve the platform sets.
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
    /// Before the step.
    pub state: memory::State,
    /// If the rule asked for them.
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

/// What the slower rules were told in a tick beside its snapshot, and what they decided.
#[derive(Serialize, Deserialize)]
pub struct Judged {
    pub circumstances: Circumstances,
    /// Each with the scratch rule's state before it.
    pub scans: Vec<(scratch::State, scratch::Scan)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inode_scans: Vec<(scratch::State, scratch::InodeScan)>,
    pub decisions: Vec<Decision>,
}

#[derive(Serialize, Deserialize)]
pub struct Tick {
    /// The snapshot, with only the workloads that differ from the one before.
    pub changes: Snapshot,
    /// All workloads, if they are not those of the one before.
    order: Option<Vec<CgroupId>>,
    pub judged: Judged,
}

impl Tick {
    pub fn new(Interval { before, after, pairs, .. }: &Interval<'_>, judged: Judged) -> Self {
        // The pairs are in the order of `after`.
        let mut same = pairs
            .iter()
            .filter(|it| it.before == it.after)
            .map(|it| it.after.workload.id)
            .peekable();
        let has_changed = |it: &&Sample| same.next_if_eq(&it.workload.id).is_none();
        let workloads = after.workloads.iter().filter(has_changed).cloned().collect();
        let changes = after.with_workloads(workloads);
        Self { changes, order: ids(before).ne(ids(after)).then(|| ids(after).collect()), judged }
    }

    pub fn snapshot(&self, before: &Snapshot) -> Snapshot {
        let all = before.workloads.iter().chain(&self.changes.workloads);
        let latest: HashMap<_, _> = all.map(|it| (it.workload.id, it)).collect();
        let order = self.order.clone().unwrap_or_else(|| ids(before).collect());
        let workloads = order.iter().filter_map(|id| latest.get(id).copied().cloned()).collect();
        self.changes.with_workloads(workloads)
    }
}

fn ids(snapshot: &Snapshot) -> impl Iterator<Item = CgroupId> {
    snapshot.workloads.iter().map(|it| it.workload.id)
}
