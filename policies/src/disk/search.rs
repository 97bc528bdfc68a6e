//! The search for the highest offline rate that keeps online work well, on one disk.
//!
//! Rates are bytes a second, which the kernel counts the same however requests are merged or split.
//! Each cap is a common level times the rate at which its stream last did harm. Every overshoot
//! costs online work seconds of queueing, so the search stops short of that rate, and tries beyond
//! it only after a long calm.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Settings;
use super::traffic::{Flow, Stream, StreamId, Traffic};
use crate::snapshot::Workload;
use crate::throttle::{Limit, Throttle};
use crate::units::{Bytes, Moment};

/// Leaves enough spare for a full queue to drain within seconds.
pub const CUT: f64 = 0.7;
/// Low enough that latency shows what it would be on a quiet disk.
pub const TRIAL: f64 = 0.25;
/// Where easing stops. Queues grow steeply beyond about this much of a disk's capacity.
const CEILING: f64 = 0.85;
const EASE: f64 = 1.07;
/// Below this, one large request would wait for many seconds.
const LEAST_RATE: f64 = 64.0 * 1024.0;
/// A queue drains in a few times its latency. Until then the cut cannot be judged.
const DRAIN: f64 = 4.0;
const LONGEST_DRAIN: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cap {
    workload: Workload,
    harmful: f64,
    floor: f64,
    /// When its stream last came near it.
    pub binding_at: Moment,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Search {
    #[serde(with = "super::as_pairs")]
    pub caps: BTreeMap<StreamId, Cap>,
    level: f64,
    cut_at: Moment,
    drain: Duration,
    eased_at: Moment,
    /// Online work's flow at the last cut, and the disk's.
    at_cut: (Flow, Flow),
}

impl Search {
    pub fn throttle(&self, device: &str, id: StreamId) -> Option<Throttle> {
        let cap = self.caps.get(&id)?;
        let bytes_per_second = Bytes(self.rate(cap) as u64);
        let limit = Limit::Disk { device: device.into(), direction: id.1, bytes_per_second };
        Some(Throttle { workload: cap.workload.clone(), limit })
    }

    fn rate(&self, cap: &Cap) -> f64 {
        (cap.harmful * self.level).max(cap.floor)
    }

    pub fn is_at_floor(&self, stream: &Stream<'_>) -> bool {
        self.caps.get(&stream.id()).is_some_and(|cap| self.rate(cap) <= cap.floor)
    }

    /// Whether an interval that began at `start` shows the effect of the last cut.
    pub fn has_settled(&self, start: Moment) -> bool {
        self.caps.is_empty() || start.since(self.cut_at) > self.drain
    }

    /// Cuts `culprits` to `level` times their present rate. Other caps stay as they are.
    pub fn cut(
        &mut self,
        settings: &Settings,
        (culprits, traffic): (&[&Stream<'_>], &Traffic<'_>),
        (level, latency): (f64, f64),
        now: Moment,
    ) {
        let old_level = std::mem::replace(&mut self.level, level);
        self.caps.values_mut().for_each(|cap| cap.harmful *= old_level / level);
        for stream in culprits {
            let rate = stream.flow.bytes;
            (self.caps.entry(stream.id()))
                .and_modify(|cap| cap.harmful = rate.min(cap.harmful * level))
                .or_insert_with(|| Cap {
                    workload: stream.sample.workload.clone(),
                    harmful: rate,
                    floor: (rate * settings.floor.0 / 100.0).max(LEAST_RATE),
                    binding_at: now,
                });
        }
        self.drain = Duration::from_secs_f64(latency * DRAIN).min(LONGEST_DRAIN);
        (self.cut_at, self.eased_at) = (now, now);
        self.at_cut = (traffic.online_flow(), traffic.total);
    }

    /// After a trial has shown that offline work does harm.
    pub fn end_trial(&mut self) {
        self.level = CUT;
    }

    pub fn note_use(&mut self, traffic: &Traffic<'_>, now: Moment) {
        for stream in &traffic.offline {
            let limit = self.caps.get(&stream.id()).map(|cap| self.rate(cap));
            if limit.is_some_and(|limit| stream.flow.bytes >= limit / 2.0) {
                self.caps.entry(stream.id()).and_modify(|cap| cap.binding_at = now);
            }
        }
    }

    /// One step after an interval in which online work was well.
    pub fn ease(&mut self, settings: &Settings, traffic: &Traffic<'_>, now: Moment) {
        // With no cap the level would rise for ever.
        if self.caps.is_empty() || now.since(self.eased_at) < settings.ease_every.0 {
            return;
        }
        self.eased_at = now;
        let ((starved, total), online) = (self.at_cut, traffic.online_flow());
        // Online work was starved when the harmful rates were measured, and now takes its share.
        let regained = Flow {
            bytes: online.bytes - starved.bytes,
            operations: online.operations - starved.operations,
        };
        let ceiling = if now.since(self.cut_at) < settings.retry_after.0 {
            (CEILING * (1.0 - regained.share_of(total).max(0.0))).max(self.level)
        } else {
            f64::INFINITY
        };
        self.level = (self.level * EASE).min(ceiling);
    }
}
