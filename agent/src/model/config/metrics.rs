//! The `[metrics]` table, which decides which workloads have series of their own.

use std::cmp::Reverse;

use levee_policies::settings::parsed;
use levee_policies::snapshot::Snapshot;
use levee_policies::units::{CgroupId, Moment, Span};
use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub max_workloads: usize,
    /// How long a workload keeps its series when its processes have exited but its cgroup remains.
    #[serde(deserialize_with = "parsed")]
    pub expire_after: Span,
}

impl Default for Settings {
    fn default() -> Self {
        Self { max_workloads: 500, expire_after: Span::secs(600) }
    }
}

impl Settings {
    /// Chooses the workloads that get series, and returns their indexes in the snapshot. If not all
    /// fit, those with processes come first, and then the largest.
    pub fn choose(
        &self,
        snapshot: &Snapshot,
        populated_at: impl Fn(CgroupId) -> Option<Moment>,
    ) -> Vec<usize> {
        let samples = &snapshot.workloads;
        let is_fresh = |index: &usize| {
            let (sample, is_recent) =
                (&samples[*index], |at| snapshot.at.since(at) < self.expire_after.0);
            sample.populated || populated_at(sample.workload.id).is_some_and(is_recent)
        };
        let mut chosen: Vec<_> = (0..samples.len()).filter(is_fresh).collect();
        if chosen.len() > self.max_workloads {
            let rank = |index: &usize| {
                let sample = &samples[*index];
                (!sample.populated, Reverse(sample.memory.map(|it| it.total())), sample.workload.id)
            };
            chosen.select_nth_unstable_by_key(self.max_workloads, rank);
            chosen.truncate(self.max_workloads);
        }
        chosen
    }
}
