//! Taints: named states that keep new offline work off the node.
//!
//! Each has one level at which it is set and a lower one at which it clears, and it clears only
//! after an unbroken calm, so it cannot flap. What cannot be read changes nothing.
//!
//! To add a taint, write a module whose `State` implements [`TaintRule`] and whose `Settings` has a
//! `mode`, and name it in the list at the end of this file.

mod active;
pub mod high_disk;
pub mod high_load;
mod latch;
pub mod low_resource;
pub mod need_to_stop;
pub mod oom;

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::capacity::Capacity;
use crate::contention::Resource;
use crate::interval::Interval;
use crate::settings::{Conflict, Enforcement, Mode, one_of};
use crate::snapshot::{Pool, Volume};
use crate::units::Span;

pub(crate) use active::ActiveTaints;
pub use active::{ClearReason, TaintChange, TaintDecision};
pub use latch::{Change, Latch, Reading, Streak};

/// Implemented by the state that a taint's rule keeps between ticks.
pub(crate) trait TaintRule: Default {
    type Settings;
    const INFO: TaintInfo;

    /// The mode of the rule that sets the taint, and how long a calm must last to clear it.
    fn mode_and_calm(settings: &Self::Settings) -> (Mode, Span);

    fn measure(&mut self, settings: &Self::Settings, input: &TaintInput<'_>) -> Reading;

    /// The state with which to go on after a restart, given that the taint is set for `cause`.
    fn restored(_settings: &Self::Settings, _cause: Cause) -> Self {
        Self::default()
    }

    /// Returns the setting that conflicts with another, if there is one, by its key below `[taints]`.
    fn conflict(_settings: &Self::Settings) -> Option<Conflict> {
        None
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct TaintInfo {
    /// The type of the condition that shows the taint on a Kubernetes node.
    pub condition: &'static str,
    /// The resource whose contention rules also set the taint when they give up.
    pub resource: Option<Resource>,
    /// Whether the agent must measure the node at every tick while the taint is set.
    pub needs_every_tick: bool,
    /// Whether the node offers no capacity while the taint is set.
    pub withdraws_capacity: bool,
    /// Whether the taint's rule evicts workloads, which a pause must stop.
    pub evicts: bool,
}

pub(crate) struct TaintInput<'a> {
    pub interval: &'a Interval<'a>,
    /// The pools of memory that say how full the node is. `None` if any cannot be read.
    pub pools: Option<&'a [Pool]>,
    /// Whether a reserve is in use that no eviction can restore.
    pub is_memory_unrelieved: bool,
    /// The scratch disks, with a `None` for each that cannot be read.
    pub volumes: &'a [Option<Volume>],
    /// The node's capacity, or `None` until it has been worked out.
    pub capacity: Option<&'a Capacity>,
    pub capacity_mode: Mode,
}

/// The conflict of a taint that would clear at or above the level that sets it.
fn would_flap(key: &'static str) -> Conflict {
    (key, "it must be lower than `above`, or the taint would flap".into())
}

impl Taint {
    /// The type of the condition that shows the taint on a Kubernetes node.
    pub fn condition(self) -> &'static str {
        self.info().condition
    }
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

/// Why a taint is set.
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

/// Makes the types and the functions that name every taint.
macro_rules! taints {
    ($($taint:ident in $rule:ident),+ $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum Taint {
            $($taint,)+
        }

        impl Taint {
            pub const ALL: [Self; [$(Self::$taint),+].len()] = [$(Self::$taint),+];

            pub(crate) fn info(self) -> TaintInfo {
                match self {
                    $(Self::$taint => $rule::State::INFO,)+
                }
            }
        }

        /// The `[taints]` table.
        #[derive(Clone, Debug, Default, PartialEq, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Settings {
            $(pub $rule: $rule::Settings,)+
        }

        impl Settings {
            /// The mode of the rule that sets the taint, and how long a calm must last to clear it.
            pub fn of(&self, taint: Taint) -> (Mode, Span) {
                match taint {
                    $(Taint::$taint => $rule::State::mode_and_calm(&self.$rule),)+
                }
            }

            pub fn conflict(&self) -> Option<Conflict> {
                None$(.or_else(|| $rule::State::conflict(&self.$rule)))+
            }

            pub(crate) fn restrain(&mut self, enforcement: Enforcement) {
                $(match enforcement {
                    Enforcement::Full => {}
                    Enforcement::Paused if !$rule::State::INFO.evicts => {}
                    Enforcement::Paused | Enforcement::DryRun => self.$rule.mode.stop_enforcing(),
                })+
            }
        }

        /// The state of each taint's rule.
        #[derive(Clone, Default, Serialize, Deserialize)]
        #[serde(default)]
        pub(crate) struct TaintRules {
            $(pub $rule: $rule::State,)+
        }

        impl TaintRules {
            fn restore(&mut self, settings: &Settings, taint: Taint, cause: Cause) {
                match taint {
                    $(Taint::$taint => self.$rule = TaintRule::restored(&settings.$rule, cause),)+
                }
            }

            fn measure(&mut self, settings: &Settings, taint: Taint, input: &TaintInput<'_>) -> Reading {
                match taint {
                    $(Taint::$taint => self.$rule.measure(&settings.$rule, input),)+
                }
            }
        }
    };
}

taints![
    Oom in oom,
    HighLoad in high_load,
    HighDisk in high_disk,
    LowResource in low_resource,
    NeedToStop in need_to_stop,
];
