//! What latency each online stream is used to on one disk, and whether it has been slower.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Settings;
use super::traffic::{Stream, StreamId, Traffic};
use crate::units::{Moment, Name};

/// The weight of a new interval in a baseline when latency falls. A baseline rises more slowly (`RISE`),
/// and by a bounded step, since a flood's first requests slow others down before any of them has completed.
const FALL: f64 = 0.3;
const RISE: f64 = 0.1;
/// A stream that has been silent for this long is forgotten.
const MEMORY: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Baselines(#[serde(with = "super::as_pairs")] BTreeMap<StreamId, (f64, Moment)>);

/// An online stream that is too slow, or may be. Times are seconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Slow {
    pub id: StreamId,
    pub name: Name,
    pub latency: f64,
    /// The stream's usual latency, or `None` if it has never been seen on a quiet disk.
    pub baseline: Option<f64>,
}

impl Baselines {
    /// Updates the baselines from one interval. `loaded` is whether offline work has a large share
    /// of the disk's work, and `is_flooded` whether that keeps the disk busy with no cap on it.
    pub fn learn(
        &mut self,
        settings: &Settings,
        traffic: &Traffic<'_>,
        (loaded, is_flooded): (bool, bool),
        now: Moment,
    ) {
        self.0.retain(|_, (_, seen)| now.since(*seen) < MEMORY);
        for stream in &traffic.online {
            let Some(latency) = stream.latency else { continue };
            match self.0.get_mut(&stream.id()) {
                Some((baseline, seen)) => {
                    // Beside offline work a baseline may only fall, or harm would become the norm.
                    if latency < *baseline {
                        *baseline += (latency - *baseline) * FALL;
                    } else if !loaded {
                        *baseline += (latency - *baseline).min(*baseline) * RISE;
                    }
                    *seen = now;
                }
                None if !(is_flooded && settings.is_slow(latency, 0.0)) => {
                    self.set(stream.id(), latency, now);
                }
                None => {}
            }
        }
    }

    pub fn set(&mut self, id: StreamId, latency: f64, now: Moment) {
        self.0.insert(id, (latency, now));
    }

    /// Returns the slowest of the online streams that are too slow. One that has a baseline is
    /// preferred to one that has none.
    pub fn slowest(&self, settings: &Settings, traffic: &Traffic<'_>) -> Option<Slow> {
        let slow = |stream: &Stream<'_>| {
            let (id, latency) = (stream.id(), stream.latency?);
            let baseline = self.0.get(&id).map(|(baseline, _)| *baseline);
            let name = stream.sample.workload.name.clone();
            let is_slow = settings.is_slow(latency, baseline.unwrap_or(0.0));
            is_slow.then_some(Slow { id, name, latency, baseline })
        };
        traffic.online.iter().filter_map(slow).max_by(|a, b| {
            (a.baseline.is_some().cmp(&b.baseline.is_some())).then(a.latency.total_cmp(&b.latency))
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
