//! The search for the highest offline rate that does not harm online work, on one disk.
//!
//! Rates are bytes a second, which the kernel counts the same however requests are merged or split.
//! Each cap is a common level times the rate at which its stream last did harm. Every overshoot
//! costs online work seconds of queueing, so the search stops short of that rate, and tries beyond
//! it only after a long calm. A job that begins meanwhile gets a cap too, and the capped streams then
//! share what those of the last cut were allowed.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Settings;
use super::traffic::{Flow, Stream, StreamId, Traffic};
use crate::decision::Figures;
use crate::interval::Interval;
use crate::snapshot::{Direction, Limit, Workload};
use crate::throttle::Throttle;
use crate::units::{Bytes, Moment};

/// The share of the harmful rate that a cut allows. It leaves enough spare for a full queue to
/// drain within seconds.
pub const CUT: f64 = 0.7;
/// The share of its rate that a stream keeps in a trial. It is low enough that latency shows what
/// it would be on a quiet disk.
pub const TRIAL: f64 = 0.25;
/// The share of the harmful rate at which easing stops. Queues grow steeply beyond about this much
/// of a disk's capacity.
const CEILING: f64 = 0.85;
const EASE: f64 = 1.07;
/// The lowest cap, in bytes a second. Below it, one large request would wait for many seconds.
const LEAST_RATE: f64 = 64.0 * 1024.0;
/// A queue drains in about this many times its latency. Until then a cut cannot be judged.
const DRAIN: f64 = 4.0;
const LONGEST_DRAIN_SECONDS: f64 = 10.0;
/// A cap is judged to have no effect if its stream is this many requests a second beyond twice the cap.
const TOLERATED_EXCESS: f64 = 4.0;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cap {
    workload: Workload,
    harmful: f64,
    floor: f64,
    /// When the stream last came near this cap.
    pub binding_at: Moment,
    /// Whether the workload got the cap when it started, and the cap has not yet been reported.
    #[serde(default)]
    pub is_provisional: bool,
    /// Whether the cap has been reported as having no effect.
    #[serde(default)]
    pub is_ignored: bool,
}

/// What the last cut has taught about one direction.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Learned {
    /// The harmful rate of the largest capped stream. `floor` is that stream's too.
    harmful: f64,
    floor: f64,
    /// The sum of the harmful rates of all the streams that were capped.
    total: f64,
    /// When any stream last came near its cap.
    pub binding_at: Moment,
    pub grounds: Figures,
}

impl Cap {
    fn new(workload: &Workload, harmful: f64, floor: f64, now: Moment) -> Self {
        Self {
            workload: workload.clone(),
            harmful,
            floor,
            binding_at: now,
            is_provisional: false,
            is_ignored: false,
        }
    }
}

fn limit(device: &str, direction: Direction, rate: f64) -> Limit {
    Limit::Disk { device: device.into(), direction, bytes_per_second: Bytes(rate as u64) }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Search {
    #[serde(with = "super::as_pairs")]
    pub caps: BTreeMap<StreamId, Cap>,
    #[serde(default)]
    pub learned: BTreeMap<Direction, Learned>,
    level: f64,
    cut_at: Moment,
    drain: Duration,
    eased_at: Moment,
    /// Online work's flow at the last cut, and the disk's.
    at_cut: (Flow, Flow),
}

impl Search {
    /// Whether there are no caps, either on running jobs or for new ones.
    pub fn is_idle(&self) -> bool {
        self.caps.is_empty() && self.learned.is_empty()
    }

    pub fn limits_writes(&self) -> bool {
        self.caps
            .keys()
            .map(|(_, way)| way)
            .chain(self.learned.keys())
            .any(|it| *it == Direction::Write)
    }

    pub fn throttle(&self, device: &str, id: StreamId) -> Option<Throttle> {
        let limit = limit(device, id.1, self.rate(id)?);
        Some(Throttle { workload: self.caps.get(&id)?.workload.clone(), limit })
    }

    pub fn for_newborns(&self, device: &str) -> impl Iterator<Item = Limit> {
        self.learned.iter().map(move |(direction, it)| {
            limit(device, *direction, self.scaled(*direction, it.harmful).max(it.floor))
        })
    }

    fn rate(&self, id: StreamId) -> Option<f64> {
        self.caps.get(&id).map(|cap| self.scaled(id.1, cap.harmful).max(cap.floor))
    }

    fn scaled(&self, direction: Direction, harmful: f64) -> f64 {
        harmful * self.level * self.share(direction)
    }

    /// Returns the factor by which caps shrink to share the learned total. It is below one when
    /// more streams are capped than at the last cut.
    fn share(&self, direction: Direction) -> f64 {
        let in_use: f64 = self.announced(direction).map(|cap| cap.harmful).sum();
        self.learned
            .get(&direction)
            .filter(|it| it.total < in_use)
            .map_or(1.0, |it| it.total / in_use)
    }

    fn announced(&self, direction: Direction) -> impl Iterator<Item = &Cap> {
        let caps = self
            .caps
            .iter()
            .filter(move |((_, way), cap)| *way == direction && !cap.is_provisional);
        caps.map(|(_, cap)| cap)
    }

    pub fn is_announced(&self, id: StreamId) -> bool {
        self.caps.get(&id).is_some_and(|cap| !cap.is_provisional)
    }

    pub fn is_at_floor(&self, stream: &Stream<'_>) -> bool {
        let floor = self.caps.get(&stream.id()).map(|cap| cap.floor);
        self.is_announced(stream.id()) && self.rate(stream.id()) <= floor
    }

    /// Whether a stream goes on far above the cap that it has had for the whole interval.
    pub fn is_ignored_by(&self, stream: &Stream<'_>) -> bool {
        let Flow { bytes, operations } = stream.flow;
        let cap = self.rate(stream.id()).filter(|_| self.is_announced(stream.id()));
        cap.is_some_and(|cap| bytes > 2.0 * cap + TOLERATED_EXCESS * bytes / operations)
    }

    /// Whether an interval that began at `start` shows the effect of the last cut.
    pub fn has_settled(&self, start: Moment) -> bool {
        self.is_idle() || start.since(self.cut_at) > self.drain
    }

    /// Gives each job that has just begun the learned caps.
    pub fn pass_on(&mut self, interval: &Interval<'_>) {
        for pair in interval.offline().filter(|pair| pair.is_newborn()) {
            for (direction, Learned { harmful, floor, .. }) in &self.learned {
                let cap = Cap::new(&pair.after.workload, *harmful, *floor, interval.now());
                self.caps
                    .entry((cap.workload.id, *direction))
                    .or_insert(Cap { is_provisional: true, ..cap });
            }
        }
    }

    /// Cuts `culprits` to `level` times their present rate. Other caps stay as they are.
    pub fn cut(
        &mut self,
        settings: &Settings,
        (culprits, traffic): (&[&Stream<'_>], &Traffic<'_>),
        (level, grounds): (f64, &Figures),
        now: Moment,
    ) {
        for direction in Direction::ALL {
            let rescale = self.scaled(direction, 1.0) / level;
            let caps = self.caps.iter_mut().filter(|((_, way), _)| *way == direction);
            caps.for_each(|(_, cap)| cap.harmful *= rescale);
            if let Some(learned) = self.learned.get_mut(&direction) {
                (learned.harmful, learned.total) =
                    (learned.harmful * rescale, learned.total * self.level / level);
            }
        }
        self.level = level;
        for stream in culprits {
            let rate = stream.flow.bytes;
            let floor = (rate * settings.floor.0 / 100.0).max(LEAST_RATE);
            (self.caps.entry(stream.id()))
                .and_modify(|cap| {
                    (cap.harmful, cap.is_provisional) = (rate.min(cap.harmful * level), false)
                })
                .or_insert_with(|| Cap::new(&stream.sample.workload, rate, floor, now));
        }
        for direction in
            Direction::ALL.into_iter().filter(|way| culprits.iter().any(|it| it.direction == *way))
        {
            let largest = self.announced(direction).max_by(|a, b| a.harmful.total_cmp(&b.harmful));
            let learned = largest.map(|&Cap { harmful, floor, .. }| Learned {
                harmful,
                floor,
                total: self.announced(direction).map(|cap| cap.harmful).sum(),
                binding_at: now,
                grounds: grounds.clone(),
            });
            self.learned.extend(learned.map(|learned| (direction, learned)));
        }
        let seconds = grounds.latency_seconds.unwrap_or_default() * DRAIN;
        self.drain =
            Duration::try_from_secs_f64(seconds.min(LONGEST_DRAIN_SECONDS)).unwrap_or_default();
        (self.cut_at, self.eased_at) = (now, now);
        self.at_cut = (traffic.online_flow(), traffic.total);
    }

    /// Raises the caps from the trial level to that of an ordinary cut. Call it once a trial has
    /// shown that offline work does harm.
    pub fn end_trial(&mut self) {
        self.level = CUT;
    }

    /// Returns the provisional caps that have now been reached.
    pub fn note_use(&mut self, traffic: &Traffic<'_>, now: Moment) -> Vec<StreamId> {
        let mut reached = Vec::new();
        for stream in &traffic.offline {
            let is_near =
                self.rate(stream.id()).is_some_and(|limit| stream.flow.bytes >= limit / 2.0);
            if let Some(cap) = self.caps.get_mut(&stream.id()).filter(|_| is_near) {
                cap.binding_at = now;
                reached.extend(std::mem::take(&mut cap.is_provisional).then_some(stream.id()));
                self.learned.entry(stream.direction).and_modify(|it| it.binding_at = now);
            }
        }
        reached
    }

    /// Raises the caps by one step, if one is due. Call it after an interval in which online work
    /// was unharmed.
    pub fn ease(&mut self, settings: &Settings, traffic: &Traffic<'_>, now: Moment) {
        // With no cap the level would rise for ever.
        if self.is_idle() || now.since(self.eased_at) < settings.ease_every.0 {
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
