//! The workload model: one node, its online curve, and an endless queue of batch jobs.

use std::f64::consts::TAU;
use std::ops::Range;

use fastrand::Rng;
use levee_policies::capacity::SLOT_SECONDS;
use levee_policies::capacity::trace::Series;

const DAY: u32 = 86_400;
pub const CORES: f64 = 48.0;
pub const GIB: f64 = 256.0;
/// What is left beside the online peak and its largest spike. Without overcommit, all there is.
pub const CONFIGURED: Size = Size { cores: 0.35 * CORES, gib: 0.43 * GIB };

const SLOT: u32 = SLOT_SECONDS as u32;
const SPIKES: usize = 12;
/// Seconds in which a spike rises or falls, and in which a job takes up its memory.
const RAMP: f64 = 30.0;

#[derive(Clone, Copy, Default)]
pub struct Size {
    pub cores: f64,
    pub gib: f64,
}

impl Size {
    pub fn sum(sizes: impl Iterator<Item = Self>) -> Self {
        sizes.fold(Self::default(), |a, b| Self { cores: a.cores + b.cores, gib: a.gib + b.gib })
    }

    fn times(self, factor: f64) -> Self {
        Self { cores: self.cores * factor, gib: self.gib * factor }
    }
}

fn between(rng: &mut Rng, low: f64, high: f64) -> f64 {
    low + (high - low) * rng.f64()
}

pub enum Online {
    /// A daily curve, with each spike's start, length and size.
    Spiky(Vec<(f64, f64, Size)>),
    /// A trace's value in each five minutes, as a share of its peak.
    Traced(Vec<f64>),
}

impl Online {
    pub fn new(rng: &mut Rng) -> Self {
        let slot = f64::from(DAY) / SPIKES as f64;
        let spike = |index| {
            let start = index as f64 * slot + between(rng, 0.0, slot - 900.0);
            let (cores, gib) = (between(rng, 0.1, 0.25) * CORES, between(rng, 0.04, 0.12) * GIB);
            (start, between(rng, 300.0, 900.0), Size { cores, gib })
        };
        Self::Spiky((0..SPIKES).map(spike).collect())
    }

    /// A gap in the trace keeps the value before it.
    pub fn following(trace: &Series) -> Self {
        let peak = trace.peak().max(f64::MIN_POSITIVE);
        let fill = |last: &mut f64, value: &Option<f64>| {
            *last = value.map_or(*last, |value| value / peak);
            Some(*last)
        };
        Self::Traced(trace.peaks.iter().scan(0.0, fill).collect())
    }

    pub fn counted_seconds(&self) -> Range<u32> {
        match self {
            Self::Spiky(_) => 0..DAY,
            Self::Traced(heights) => 3 * DAY..(heights.len() as u32 * SLOT).min(14 * DAY),
        }
    }

    pub fn at(&self, second: u32) -> Size {
        let spikes = match self {
            Self::Spiky(spikes) => spikes,
            Self::Traced(heights) => {
                let slot = (second / SLOT) as usize;
                let (from, to) = (heights[slot.saturating_sub(1)], heights[slot]);
                let height = from + (to - from) * (f64::from(second % SLOT) / RAMP).min(1.0);
                return Size { cores: 0.6 * height * CORES, gib: 0.6 * height * GIB };
            }
        };
        let time = f64::from(second);
        let height = (1.0 - (time / f64::from(DAY) * TAU).cos()) / 2.0;
        let curve = Size { cores: (0.1 + 0.3 * height) * CORES, gib: (0.25 + 0.15 * height) * GIB };
        let spikes = spikes.iter().map(|(start, length, size)| {
            size.times(((time - start).min(start + length - time) / RAMP).clamp(0.0, 1.0))
        });
        Size::sum(spikes.chain([curve]))
    }
}

pub struct Job {
    pub id: u64,
    pub asks: Size,
    needs: Size,
    age: f64,
    /// Seconds at full speed.
    pub work_left: f64,
}

impl Job {
    pub fn new(id: u64, rng: &mut Rng) -> Self {
        let cores = f64::from(rng.u8(1..=4));
        let asks = Size { cores, gib: 4.0 * cores };
        let needs =
            Size { cores: cores * between(rng, 0.2, 0.7), gib: asks.gib * between(rng, 0.3, 0.7) };
        Self { id, asks, needs, age: 0.0, work_left: between(rng, 120.0, 1200.0) }
    }

    pub fn wants(&self) -> Size {
        Size { gib: self.needs.gib * (self.age / RAMP).min(1.0), ..self.needs }
    }

    /// One second, with this share of the CPU that it wants.
    pub fn run(&mut self, speed: f64) {
        self.age += 1.0;
        self.work_left -= speed;
    }
}
