//! What the rules decide. Each decision carries its own explanation.

use std::fmt::{self, Display};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::settings::Mode;
use crate::snapshot::{Candidate, Pool};
use crate::units::{Bytes, Name, Percent};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    /// The reserve was reached.
    Reserve,
    /// It would be before anything else could stop the growth.
    Slope,
    /// Online work stalled while the victim grew.
    Stall,
    /// The victim went on allocating through its hold.
    Overrun,
    ExtremeKill,
    /// The probe killed an overrunning process before the reflex could act.
    LastResort,
}

impl Rule {
    pub const ALL: [Self; 6] = [
        Self::Reserve,
        Self::Slope,
        Self::Stall,
        Self::Overrun,
        Self::ExtremeKill,
        Self::LastResort,
    ];

    /// Whether it may end a protected workload, which makes it a risky action.
    pub fn is_extreme(self) -> bool {
        matches!(self, Self::ExtremeKill | Self::LastResort)
    }
}

impl Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug)]
pub struct Eviction {
    pub victim: Candidate,
    pub rule: Rule,
    /// `Observe` or `Enforce`.
    pub mode: Mode,
    pub case: Arc<Case>,
}

/// The grounds for a decision.
#[derive(Clone, Debug, Default)]
pub struct Case {
    pub figures: Figures,
    pub candidates: Vec<Considered>,
}

/// The measurements behind a decision. Each rule fills in those that it used.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Figures {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<Pool>,
    /// What had to be given back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub needed_bytes: Option<Bytes>,
    /// On its way back from earlier victims.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub returning_bytes: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub falling_bytes_per_second: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stalled_workload: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stalled_percent: Option<Percent>,
}

/// One offline workload that a rule weighed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Considered {
    pub name: Name,
    pub priority: i32,
    pub relief_bytes: Option<Bytes>,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Chosen,
    NotNeeded,
    WouldNotHelp,
    Protected,
    NeverKill,
    Unmeasured,
}

impl Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Chosen => "chosen",
            Self::NotNeeded => "not needed",
            Self::WouldNotHelp => "would not help",
            Self::Protected => "protected",
            Self::NeverKill => "may never be killed",
            Self::Unmeasured => "its memory cannot be read",
        })
    }
}
