//! How much memory each job has needed before.

use serde::{Deserialize, Serialize};

use crate::units::{Bytes, Name};

const MAX_JOBS: usize = 256;
/// Memory is read once a second, which misses the very top of a peak.
const MARGIN: f64 = 1.1;

/// The peak memory of the jobs that have finished most recently, the newest last.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSizes(Vec<(Name, Bytes)>);

impl JobSizes {
    /// A larger peak than the known one is believed at once, and a smaller one only halfway.
    pub(super) fn note_peak(&mut self, job: &Name, peak: Bytes) {
        let earlier = self.0.extract_if(.., |(name, _)| name == job).next();
        let size = earlier.map_or(peak, |(_, size)| (size + peak).times(0.5).max(peak));
        self.0.push((job.clone(), size));
        self.0.drain(..self.0.len().saturating_sub(MAX_JOBS));
    }

    /// The memory that the job's next run is expected to need, if it has run before.
    pub(super) fn expected(&self, job: &Name) -> Option<Bytes> {
        self.0.iter().find(|(name, _)| name == job).map(|(_, size)| size.times(MARGIN))
    }
}
