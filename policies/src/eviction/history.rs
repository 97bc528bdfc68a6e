//! Which jobs have been evicted lately, so that the same one is not chosen every time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::units::{Moment, Name};

/// A job is "evicted often" after this many evictions within [`LATELY`].
const OFTEN: usize = 2;
const LATELY: Duration = Duration::from_secs(3600);
const MAX_HISTORY: usize = 256;

/// The latest evictions that were not for the victim's own growth. A clone shares the list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History(Arc<VecDeque<(Name, Moment)>>);

impl History {
    pub fn note(&mut self, job: &Name, now: Moment) {
        let evictions = Arc::make_mut(&mut self.0);
        if evictions.len() == MAX_HISTORY {
            evictions.pop_front();
        }
        evictions.push_back((job.clone(), now));
    }

    /// Every job that is [`evicted_often`](Self::evicted_often).
    pub fn often_evicted(&self, now: Moment) -> BTreeSet<&Name> {
        let mut counts = BTreeMap::<_, usize>::new();
        for job in self.evicted_lately(now) {
            *counts.entry(job).or_default() += 1;
        }
        counts.into_iter().filter(|(_, count)| *count >= OFTEN).map(|(job, _)| job).collect()
    }

    pub fn evicted_often(&self, job: &Name, now: Moment) -> bool {
        self.evicted_lately(now).filter(|evicted| *evicted == job).count() >= OFTEN
    }

    /// The job of each eviction within [`LATELY`].
    fn evicted_lately(&self, now: Moment) -> impl Iterator<Item = &Name> {
        self.0.iter().filter(move |(_, at)| now.since(*at) < LATELY).map(|(job, _)| job)
    }
}
