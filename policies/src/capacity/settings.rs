//! The settings of capacity.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::plan::Plan;
use crate::settings::{Conflict, Mode, one_of, parsed, parsed_some};
use crate::units::{Amount, Bytes, Factor, Millicores, Percent, Quantity, Span};

const LONGEST_HORIZON: Span = Span::secs(12 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Model {
    /// Capacity steps up and down by a share of its present value.
    Ratio,
    /// Capacity is what online work has lately left unused.
    Reclaimed,
    /// Capacity is what online work is expected to leave unused for as long as a job runs.
    Forecast,
}

impl Model {
    pub const ALL: [Self; 3] = [Self::Ratio, Self::Reclaimed, Self::Forecast];
}

impl Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for Model {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of(Self::ALL, Self::to_string, text)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "parsed")]
    pub mode: Mode,
    #[serde(deserialize_with = "parsed")]
    pub model: Model,
    /// The time over which use is averaged. There is one verdict in each period.
    #[serde(deserialize_with = "parsed")]
    pub period: Span,
    /// The least time between a change of capacity and the next increase.
    #[serde(deserialize_with = "parsed")]
    pub interval: Span,
    #[serde(deserialize_with = "parsed")]
    pub change_ratio: Percent,
    /// A change no larger than this share of the present capacity is not made.
    #[serde(deserialize_with = "parsed")]
    pub dead_band: Percent,
    /// Online use is estimated as this percentile of the periods within `window`.
    #[serde(deserialize_with = "parsed")]
    pub percentile: Percent,
    #[serde(deserialize_with = "parsed")]
    pub window: Span,
    /// How far ahead the forecast model looks.
    #[serde(deserialize_with = "parsed")]
    pub horizon: Span,
    pub cpu: Bounds<Millicores>,
    pub memory: Bounds<Bytes>,
    /// Overrides of `cpu.overcommit_below` for each architecture.
    pub cpu_by_arch: ByArchitecture,
    pub plan: Vec<Plan>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            model: Model::Reclaimed,
            period: Span::secs(10),
            interval: Span::secs(60),
            change_ratio: Percent(10.0),
            dead_band: Percent(2.0),
            percentile: Percent(95.0),
            window: Span::secs(600),
            horizon: Span::secs(1800),
            cpu: Bounds::default(),
            memory: Bounds::default(),
            cpu_by_arch: ByArchitecture::default(),
            plan: Vec::new(),
        }
    }
}

impl Settings {
    pub fn conflict(&self) -> Option<Conflict> {
        if self.horizon.0 > LONGEST_HORIZON.0 {
            return Some(("horizon", format!("it may be at most {LONGEST_HORIZON}")));
        }
        let key = if self.change_ratio == Self::default().change_ratio {
            "dead_band"
        } else {
            "change_ratio"
        };
        let why = "`change_ratio` must exceed `dead_band`, or no step could be made";
        (self.change_ratio <= self.dead_band).then(|| (key, why.into()))
    }

    /// Returns the CPU use below which the verdict is OverCommit. `architecture` is as `uname -m`
    /// prints it. The defaults are published figures.
    pub fn cpu_threshold(&self, architecture: &str) -> Percent {
        let (own, published) = match architecture {
            "x86_64" => (self.cpu_by_arch.x86_64, 70.0),
            "aarch64" => (self.cpu_by_arch.aarch64, 90.0),
            _ => (None, 70.0),
        };
        own.or(self.cpu.overcommit_below).unwrap_or(Percent(published))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ByArchitecture {
    #[serde(deserialize_with = "parsed_some", alias = "amd64")]
    pub x86_64: Option<Percent>,
    #[serde(deserialize_with = "parsed_some", alias = "arm64")]
    pub aarch64: Option<Percent>,
}

/// The capacity settings for one resource. An amount given as a percentage is a share of the node's
/// physical size.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, bound = "T: Quantity")]
pub struct Bounds<T> {
    #[serde(deserialize_with = "parsed_some")]
    pub overcommit_below: Option<Percent>,
    /// On a busy node, the verdict is DropOff if offline work's share of the node's use is above this.
    #[serde(deserialize_with = "parsed_some")]
    pub drop_off_above: Option<Percent>,
    /// What the scheduler would offer without Levee.
    #[serde(deserialize_with = "parsed_some")]
    pub configured: Option<Amount<T>>,
    #[serde(deserialize_with = "parsed_some")]
    pub floor: Option<Amount<T>>,
    /// The highest capacity, as a multiple of the physical size.
    #[serde(deserialize_with = "parsed_some")]
    pub ceiling: Option<Factor>,
    /// The amount that the reclaimed and forecast models keep back and never offer.
    #[serde(deserialize_with = "parsed_some")]
    pub reservation: Option<Amount<T>>,
}
