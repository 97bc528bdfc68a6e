//! The HighLoad taint.
//!
//! The kernel's load average counts threads that a limit is holding back, which are no burden on
//! the node. So load is worked out here, in threads for each core: those that ran, those that
//! waited for a CPU in workloads that no quota held back, and those that wait for IO. It is
//! averaged as the kernel does it, with exponential decay.

use serde::{Deserialize, Serialize};

use super::{Cause, Reading, TaintInfo, TaintInput, TaintRule, would_flap};
use crate::contention::Resource;
use crate::interval::Interval;
use crate::settings::{Conflict, Mode, parsed, parsed_some};
use crate::units::{Factor, Span};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "parsed")]
    pub mode: Mode,
    /// The load per core above which the taint is set.
    #[serde(deserialize_with = "parsed")]
    pub above: Factor,
    #[serde(deserialize_with = "parsed_some")]
    pub clear_below: Option<Factor>,
    #[serde(deserialize_with = "parsed")]
    pub clear_after: Span,
    #[serde(deserialize_with = "parsed")]
    pub average_over: Span,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            above: Factor(3.0),
            clear_below: None,
            clear_after: Span::secs(30),
            average_over: Span::secs(300),
        }
    }
}

impl Settings {
    pub fn clear_below(&self) -> Factor {
        self.clear_below.unwrap_or(Factor(self.above.0 * 2.0 / 3.0))
    }

    /// How many more threads may become runnable while the load stays well below the taint's
    /// threshold. Returns `None` unless the taint is enforced.
    pub fn spare_threads(&self, runnable: u32, cores: f64) -> Option<usize> {
        let spare = self.clear_below().0 * cores - f64::from(runnable);
        (self.mode == Mode::Enforce).then_some(spare.ceil() as usize)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub load_per_core: f64,
}

impl State {
    /// Returns the state after a restart with the taint set. The average is lost in a restart, so
    /// it begins at the threshold, which keeps the taint from clearing.
    pub fn tainted(settings: &Settings) -> Self {
        Self { load_per_core: settings.above.0 }
    }

    pub fn read(&mut self, settings: &Settings, interval: &Interval<'_>) -> Reading {
        let Some((cpu, running)) = interval.after.cpu.zip(interval.busy_cores()) else {
            return Reading::Between;
        };
        let free = interval.pairs.iter().filter(|pair| !pair.hit_cpu_limit());
        let waiting: f64 = free.filter_map(|pair| pair.rate(|it| it.signals.waited_seconds)).sum();
        let load = (running + waiting + f64::from(cpu.blocked)) / cpu.cores.max(1.0);
        let kept = libm::exp(-interval.seconds / settings.average_over.0.as_secs_f64());
        self.load_per_core = self.load_per_core * kept + load * (1.0 - kept);
        if self.load_per_core > settings.above.0 {
            Reading::Above(Cause::Load)
        } else {
            Reading::calm_if(self.load_per_core < settings.clear_below().0)
        }
    }
}

impl TaintRule for State {
    type Settings = Settings;
    const INFO: TaintInfo = TaintInfo {
        condition: "LeveeHighLoad",
        resource: Some(Resource::Cpu),
        needs_every_tick: false,
        withdraws_capacity: true,
        evicts: false,
    };

    fn mode_and_calm(settings: &Settings) -> (Mode, Span) {
        (settings.mode, settings.clear_after)
    }

    fn measure(&mut self, settings: &Settings, input: &TaintInput<'_>) -> Reading {
        self.read(settings, input.interval)
    }

    fn restored(settings: &Settings, cause: Cause) -> Self {
        if cause == Cause::Load { Self::tainted(settings) } else { Self::default() }
    }

    fn conflict(settings: &Settings) -> Option<Conflict> {
        (settings.clear_below() >= settings.above).then(|| would_flap("high_load.clear_below"))
    }
}
