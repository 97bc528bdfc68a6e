//! The HighDisk taint: scratch space is nearly full, or IO has stayed saturated.
//!
//! A fast disk can be busy all the time and have plenty to spare, so saturation needs slow requests
//! as well. It is judged on the scratch disks or, where none is configured, on any disk.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Cause, Reading, Streak, TaintInfo, TaintInput, TaintRule, would_flap};
use crate::contention::Resource;
use crate::interval::Interval;
use crate::settings::{Conflict, Mode, one_of, parsed, parsed_some};
use crate::snapshot::Volume;
use crate::units::{Percent, Span};

/// Saturation has ended once a disk's busy time or latency is below this share of the level that
/// sets the taint.
const UNSATURATED: f64 = 0.75;

/// Which of the scratch disks decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// The worst disk decides, so any one of them can set the taint.
    Max,
    /// The best disk decides, so the taint is set only if all of them are over the level.
    Min,
}

impl FromStr for Policy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of([Self::Max, Self::Min], |it| format!("{it:?}").to_lowercase(), text)
    }
}

impl Policy {
    /// Whether a condition holds for the disks as a whole. `None` stands for a disk that cannot be
    /// read, and is returned if that disk could decide the result.
    fn holds(self, disks: impl Iterator<Item = Option<bool>>) -> Option<bool> {
        let (deciding, disks) = (self == Self::Max, disks.collect::<Vec<_>>());
        if disks.is_empty() {
            Some(false)
        } else if disks.contains(&Some(deciding)) {
            Some(deciding)
        } else {
            (!disks.contains(&None)).then_some(!deciding)
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "parsed")]
    pub mode: Mode,
    #[serde(deserialize_with = "parsed")]
    pub policy: Policy,
    #[serde(deserialize_with = "parsed")]
    pub above: Percent,
    #[serde(deserialize_with = "parsed_some")]
    pub clear_below: Option<Percent>,
    #[serde(deserialize_with = "parsed")]
    pub clear_after: Span,
    #[serde(deserialize_with = "parsed")]
    pub saturated_busy: Percent,
    #[serde(deserialize_with = "parsed")]
    pub saturated_latency: Span,
    #[serde(deserialize_with = "parsed")]
    pub saturated_for: Span,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            policy: Policy::Max,
            above: Percent(90.0),
            clear_below: None,
            clear_after: Span::secs(30),
            saturated_busy: Percent(90.0),
            saturated_latency: Span::millis(20),
            saturated_for: Span::secs(300),
        }
    }
}

impl Settings {
    pub fn clear_below(&self) -> Percent {
        self.clear_below.unwrap_or(Percent((self.above.0 - 5.0).max(self.above.0 / 2.0)))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State(Streak);

impl State {
    /// Takes a reading for the taint. `volumes` has a `None` for each disk that cannot be read.
    pub fn read(
        &mut self,
        settings: &Settings,
        volumes: &[Option<Volume>],
        interval: &Interval<'_>,
    ) -> Reading {
        let policy = settings.policy;
        let full = |level| policy.holds(volumes.iter().map(|it| Some(it.as_ref()?.used() > level)));
        let saturated = |share: f64| {
            let is_saturated = |device: &str| {
                let slow = settings.saturated_latency.0.as_secs_f64() * share;
                interval.device(device).is_some_and(|(busy, done)| {
                    busy.0 >= settings.saturated_busy.0 * share
                        && done.mean_latency().is_none_or(|latency| latency >= slow)
                })
            };
            if volumes.is_empty() {
                Some(interval.after.devices.keys().any(|device| is_saturated(device)))
            } else {
                policy.holds(
                    volumes
                        .iter()
                        .map(|it| Some(it.as_ref()?.disks.iter().any(|disk| is_saturated(disk)))),
                )
            }
        };
        let holds = saturated(1.0) == Some(true);
        let has_lasted = self.0.has_lasted(holds, settings.saturated_for, interval.now());
        if full(settings.above) == Some(true) {
            Reading::Above(Cause::DiskFull)
        } else if has_lasted {
            Reading::Above(Cause::DiskSaturated)
        } else {
            let levels = [full(settings.clear_below()), saturated(UNSATURATED)];
            Reading::calm_if(levels == [Some(false); 2])
        }
    }
}

impl TaintRule for State {
    type Settings = Settings;
    const INFO: TaintInfo = TaintInfo {
        condition: "LeveeHighDisk",
        resource: Some(Resource::Disk),
        needs_every_tick: false,
        withdraws_capacity: true,
        evicts: false,
    };

    fn mode_and_calm(settings: &Settings) -> (Mode, Span) {
        (settings.mode, settings.clear_after)
    }

    fn measure(&mut self, settings: &Settings, input: &TaintInput<'_>) -> Reading {
        self.read(settings, input.volumes, input.interval)
    }

    fn conflict(settings: &Settings) -> Option<Conflict> {
        let is_too_high = settings.clear_below.is_some_and(|level| level >= settings.above);
        is_too_high.then(|| would_flap("high_disk.clear_below"))
    }
}
