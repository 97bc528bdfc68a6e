//! Trying another configuration's selectors on the workloads of a recording.

use std::collections::HashMap;
use std::sync::Arc;

use levee_policies::snapshot::{OfflinePolicy, Snapshot, Workload};
use levee_policies::units::CgroupId;
use serde_json::Value;

use crate::model::config::Config;
use crate::platform::PLATFORMS;
use crate::record::flight::Recording;

/// The workloads that the other configuration treats differently from the recorded one.
pub struct Reclassification(HashMap<CgroupId, Change>);

struct Change {
    was_online: bool,
    /// The workload's policy under the other configuration, or `None` if it is online there.
    policy: Option<Arc<OfflinePolicy>>,
}

impl Reclassification {
    pub fn new(recording: &Recording, recorded: &Config, other: &Config) -> Self {
        let ticks = || recording.ticks().map(|(_, _, tick)| tick);
        let inputs: HashMap<_, _> = ticks().flat_map(|tick| &tick.inputs.selector_inputs).collect();
        let samples = ticks()
            .flat_map(|tick| &tick.changes.workloads)
            .chain(&recording.start.snapshot.workloads);
        let candidates = recording.passes().flat_map(|pass| pass.candidates.iter().flatten());
        let workloads = samples.map(|it| &it.workload).chain(candidates.map(|it| &it.workload));

        let classifiers = PLATFORMS
            .each_ref()
            .map(|it| (it.name, (it.classifier)(recorded), (it.classifier)(other)));
        let change = |workload: &Workload| {
            // A workload with no input is assumed to be the host's, whose selectors match the name alone.
            let (platform, input) = match inputs.get(&workload.id) {
                Some((platform, input)) => (platform.as_str(), input),
                None => (PLATFORMS[0].name, &Value::Null),
            };
            let (_, old, new) = classifiers.iter().find(|(name, ..)| *name == platform)?;
            let (old, policy) = (old(workload, input), new(workload, input));
            let explains_its_class = old.is_some() == workload.offline.is_some();
            (explains_its_class && old != policy)
                .then_some((workload.id, Change { was_online: old.is_none(), policy }))
        };
        Self(workloads.filter_map(change).collect())
    }

    pub fn apply(&self, workload: &mut Workload) {
        if let Some(change) = self.0.get(&workload.id) {
            workload.offline.clone_from(&change.policy);
        }
    }

    pub fn apply_to_snapshot(&self, mut snapshot: Arc<Snapshot>) -> Arc<Snapshot> {
        if !self.0.is_empty() {
            let samples = &mut Arc::make_mut(&mut snapshot).workloads;
            samples.iter_mut().for_each(|sample| self.apply(&mut sample.workload));
        }
        snapshot
    }

    pub fn is_newly_offline(&self, workload: &Workload) -> bool {
        self.0.get(&workload.id).is_some_and(|change| change.was_online)
    }
}
