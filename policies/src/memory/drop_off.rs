//! DropOff for memory: saying that the node should take less offline work.
//!
//! It is raised at once when the reserve is reached, when the slope will reach it within the
//! horizon, or when use is high. It ends when none of those has held for a while. Nothing is
//! evicted here.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::memory::slope::Slope;
use crate::settings;
use crate::snapshot::Pool;
use crate::units::{Bytes, Headroom, Moment};

/// The window over which the slope is measured. It is long enough that one allocation of under a
/// quarter of the headroom is not a trend.
const WINDOW: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Reserve,
    Slope,
    HighUse,
}

impl Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug)]
pub struct State {
    slope: Slope,
    latest: Option<(Cause, Moment)>,
}

impl Default for State {
    fn default() -> Self {
        Self { slope: Slope::over(WINDOW), latest: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outlook {
    pub falling_bytes_per_second: Bytes,
    /// The time until the reserve is reached at the present rate. `None` while headroom is not falling.
    pub seconds_left: Option<f64>,
    /// The latest cause, for as long as the DropOff lasts.
    pub drop_off: Option<Cause>,
}

pub fn step(state: &mut State, settings: &settings::DropOff, pool: &Pool, now: Moment) -> Outlook {
    let headroom = pool.headroom();
    let falling = state.slope.step(headroom, now);
    let seconds_left =
        (falling > Bytes::ZERO).then(|| headroom.surplus().0 as f64 / falling.0 as f64);
    let cause = if headroom <= Headroom::ZERO {
        Some(Cause::Reserve)
    } else if seconds_left.is_some_and(|left| left < settings.horizon.0.as_secs_f64()) {
        Some(Cause::Slope)
    } else {
        (pool.used() >= settings.high_use).then_some(Cause::HighUse)
    };
    state.latest = cause
        .map(|cause| (cause, now))
        .or(state.latest.filter(|(_, seen)| now.since(*seen) < settings.clear_after.0));
    Outlook {
        falling_bytes_per_second: falling,
        seconds_left,
        drop_off: state.latest.map(|(cause, _)| cause),
    }
}
