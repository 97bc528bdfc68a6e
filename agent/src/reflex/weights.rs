//! What the control loop last measured of each offline workload.
//!
//! Reading every workload is most of the time between an alarm and a kill. One that has charged
//! nothing since it was measured can only have shrunk, so the old figure serves to rank it. A
//! victim is always read again.

use std::collections::HashMap;

use levee_policies::snapshot::{Sample, Snapshot, Usage};
use levee_policies::units::{Bytes, CgroupId};

#[derive(Default)]
pub struct Weights(HashMap<CgroupId, (Bytes, Option<Usage>)>);

impl Weights {
    pub fn of(snapshot: &Snapshot) -> Self {
        let weight = |it: &Sample| {
            it.workload.offline.as_ref()?;
            let usage = if it.populated { Some(it.memory?) } else { None };
            Some((it.workload.id, (it.signals.charged_bytes?, usage)))
        };
        Self(snapshot.workloads.iter().filter_map(weight).collect())
    }

    /// `charged` is the workload's running total now. `Some(None)` if it had no processes.
    pub fn recall(&self, id: CgroupId, charged: Bytes) -> Option<Option<Usage>> {
        self.0.get(&id).filter(|(then, _)| *then == charged).map(|(_, usage)| *usage)
    }
}
