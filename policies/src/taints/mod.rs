//! Taints: named states that keep new offline work off the node.
//!
//! Each has one level at which it is set and a lower one at which it clears, and it clears only
//! after an unbroken calm, so it cannot flap. What cannot be read changes nothing.

pub mod high_disk;
pub mod high_load;
pub mod low_resource;
pub mod oom;

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::drain;
use crate::settings::{Conflict, Mode, one_of};
use crate::units::{Moment, Span};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub oom: oom::Settings,
    pub high_load: high_load::Settings,
    pub high_disk: high_disk::Settings,
    pub low_resource: low_resource::Settings,
    pub need_to_stop: drain::Settings,
}

impl Settings {
    /// The mode of the rule that sets the taint, and the calm that clears it.
    pub fn of(&self, taint: Taint) -> (Mode, Span) {
        match taint {
            Taint::Oom => (self.oom.mode, self.oom.clear_after),
            Taint::HighLoad => (self.high_load.mode, self.high_load.clear_after),
            Taint::HighDisk => (self.high_disk.mode, self.high_disk.clear_after),
            Taint::LowResource => (self.low_resource.mode, self.low_resource.clear_after),
            Taint::NeedToStop => (Mode::Off, Span::secs(0)),
        }
    }

    pub fn conflict(&self) -> Option<Conflict> {
        let (load, disk) = (&self.high_load, &self.high_disk);
        let key = if load.clear_below() >= load.above {
            "high_load.clear_below"
        } else if disk.clear_below() >= disk.above && disk.clear_below.is_some() {
            "high_disk.clear_below"
        } else {
            return None;
        };
        Some((key, "it must be lower than `above`, or the taint would flap".into()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Taint {
    Oom,
    HighLoad,
    HighDisk,
    LowResource,
    NeedToStop,
}

impl Taint {
    pub const ALL: [Self; 5] =
        [Self::Oom, Self::HighLoad, Self::HighDisk, Self::LowResource, Self::NeedToStop];
}

impl Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for Taint {
    type Err = String;

    /// `need-to-stop`, `need_to_stop` and `NeedToStop` are the same.
    fn from_str(text: &str) -> Result<Self, String> {
        one_of(Self::ALL, Self::to_string, text)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    KernelOom,
    ExtremeKill,
    NoRelief,
    Load,
    DiskFull,
    DiskSaturated,
    /// Evictions for CPU or for a disk did not help.
    Interference,
    LowCapacity,
    Operator,
}

impl Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::KernelOom => "the kernel's OOM killer ran",
            Self::ExtremeKill => "an ExtremeKill was needed",
            Self::NoRelief => "no eviction can restore the reserve",
            Self::Load => "the load is high",
            Self::DiskFull => "scratch space is nearly full",
            Self::DiskSaturated => "disk IO has stayed saturated",
            Self::Interference => "evictions brought online work no relief",
            Self::LowCapacity => "capacity is too small to be useful",
            Self::Operator => "an operator asked",
        })
    }
}

/// Where a taint's signal lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    Above(Cause),
    /// Between the two levels, or unknown.
    Between,
    Calm,
}

impl Reading {
    fn calm_if(calm: bool) -> Self {
        if calm { Self::Calm } else { Self::Between }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Set(Cause),
    Cleared,
}

#[derive(Debug, Default)]
pub struct Latch {
    set: bool,
    calm_since: Option<Moment>,
}

impl Latch {
    /// The state after a restart. The wait to clear begins again.
    pub fn restored(set: bool) -> Self {
        Self { set, calm_since: None }
    }

    pub fn step(&mut self, reading: Reading, clear_after: Span, now: Moment) -> Option<Change> {
        let calm_since = self.calm_since.take().unwrap_or(now);
        match reading {
            Reading::Above(cause) if !self.set => {
                self.set = true;
                Some(Change::Set(cause))
            }
            Reading::Calm if self.set => {
                self.set = now.since(calm_since) < clear_after.0;
                self.calm_since = self.set.then_some(calm_since);
                (!self.set).then_some(Change::Cleared)
            }
            _ => None,
        }
    }
}

/// How long something has held without a break.
#[derive(Debug, Default)]
pub struct Streak(Option<Moment>);

impl Streak {
    fn has_lasted(&mut self, holds: bool, span: Span, now: Moment) -> bool {
        self.0 = holds.then(|| self.0.unwrap_or(now));
        self.0.is_some_and(|since| now.since(since) >= span.0)
    }
}
