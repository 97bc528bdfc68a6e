//! A node whose running totals a test moves on, a second at a time.

use levee_policies::eviction::{EvictionContext, History, Settings};
use levee_policies::interval::Interval;
use levee_policies::settings::Protect;
use levee_policies::snapshot::{Limit, NodeCpu, OfflinePolicy, Sample, Snapshot};
use levee_policies::throttle::Outcome;
use levee_policies::units::CgroupId;

use crate::fixtures::{at, sample};

pub struct World {
    pub now: Snapshot,
    before: Snapshot,
    pub second: u32,
    pub eviction: Settings,
    pub history: History,
    pub leaving: Vec<CgroupId>,
    pub refused: Vec<CgroupId>,
    protect: Protect,
}

impl World {
    /// With four cores and an online `service`.
    pub fn with(jobs: &[(&str, OfflinePolicy)]) -> Self {
        let jobs = jobs.iter().map(|(name, policy)| sample(name, Some(policy.clone())));
        let now = Snapshot {
            at: at(0.0),
            cpu: Some(NodeCpu { cores: 4.0, busy_seconds: 0.0, blocked: 0 }),
            workloads: jobs.chain([sample("service", None)]).collect(),
            ..Snapshot::default()
        };
        let (before, eviction, history, leaving, refused, protect) = Default::default();
        Self { now, before, second: 0, eviction, history, leaving, refused, protect }
    }

    pub fn of(jobs: &[&str]) -> Self {
        Self::with(&jobs.iter().map(|name| (*name, OfflinePolicy::default())).collect::<Vec<_>>())
    }

    /// Begins the next second. Change the totals, and then judge it.
    pub fn tick(&mut self) {
        self.before = self.now.clone();
        self.second += 1;
        self.now.at = at(self.second.into());
    }

    /// Ends one job and begins another, as a queue does. Call it after [`Self::tick`].
    pub fn replace(&mut self, ended: &str, begun: &str) {
        *self.get(ended) = sample(begun, Some(OfflinePolicy::default()));
    }

    pub fn get(&mut self, name: &str) -> &mut Sample {
        let found = self.now.workloads.iter_mut().find(|it| it.workload.name.as_str() == name);
        found.unwrap_or_else(|| panic!("no workload {name}"))
    }

    pub fn context(&self) -> EvictionContext<'_> {
        let Self { eviction, protect, history, leaving, refused, now, .. } = self;
        EvictionContext {
            settings: eviction,
            protect,
            history,
            leaving,
            refused,
            budget: eviction.budget,
            snapshot: now,
        }
    }

    pub fn judge<T>(&self, rule: impl FnOnce(&Interval<'_>, &EvictionContext<'_>) -> T) -> T {
        let interval = Interval::between(&self.before, &self.now);
        rule(&interval.unwrap_or_else(|| panic!("no time has passed")), &self.context())
    }
}

pub fn add(total: &mut Option<f64>, amount: f64) {
    *total = total.map(|total| total + amount);
}

pub fn limit<'a>(outcome: &'a Outcome, name: &str) -> Option<&'a Limit> {
    outcome.throttles.iter().find(|it| it.workload.name.as_str() == name).map(|it| &it.limit)
}
