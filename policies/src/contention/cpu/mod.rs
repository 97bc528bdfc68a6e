//! Online work that waits for a CPU behind offline work.
//!
//! Idle priority comes first. A service that still has long waits gets CPUs to itself, by confining
//! offline work to a [pool](pool). Where that is not enough or not possible, the workloads that
//! cause the waits get a [quota](quota).

mod placement;
mod pool;
mod quota;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{ContentionInput, ContentionRule, Controller, Resource, RuleInfo, WakeLevels};
use crate::decision::Figures;
use crate::eviction::{Escalation, EvictionContext};
use crate::interval::Interval;
use crate::settings::{Mode, parsed};
use crate::snapshot::{Histogram, Workload};
use crate::throttle::Outcome;
use crate::units::{Amount, CgroupId, Millicores, Moment, Percent, Span};

pub use pool::{LEAST_LONG_WAITS, LongWaits};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "parsed")]
    pub mode: Mode,
    /// Whether offline work runs at idle priority.
    pub idle: bool,
    /// The share of its time that an online workload may wait behind offline work.
    #[serde(deserialize_with = "parsed")]
    pub above: Percent,
    #[serde(deserialize_with = "parsed")]
    pub lasting: Span,
    #[serde(deserialize_with = "parsed")]
    pub floor: Millicores,
    #[serde(deserialize_with = "parsed")]
    pub ease_every: Span,
    /// Whether offline work is confined to a pool of CPUs when that is needed.
    pub pool: bool,
    /// The longest that a service should wait behind offline work, 99 times in 100.
    #[serde(deserialize_with = "parsed")]
    pub tail: Span,
    /// The CPUs that the pool leaves free beyond online work's recent peak.
    #[serde(deserialize_with = "parsed")]
    pub buffer: Amount<Millicores>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            idle: true,
            above: Percent(5.0),
            lasting: Span::secs(3),
            floor: Millicores(50),
            ease_every: Span::secs(5),
            pool: true,
            tail: Span::millis(2),
            buffer: Amount::Share(Percent(10.0)),
        }
    }
}

impl Settings {
    /// Returns how long a wait must be to count against the pool, or `None` if there is no pool.
    pub fn long_wait(&self) -> Option<Duration> {
        (self.mode != Mode::Off && self.pool).then(|| Histogram::bound_for(self.tail.0))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    quotas: BTreeMap<CgroupId, (Workload, Millicores)>,
    harmed_since: Option<Moment>,
    calm_since: Option<Moment>,
    escalation: Escalation,
    /// The quota for new jobs, and the harm that it was learned from.
    #[serde(default)]
    learned: Option<(Millicores, Figures)>,
    /// The workloads in `quotas` that got their quota when they started, and have not yet been reported.
    #[serde(default)]
    provisional: BTreeSet<CgroupId>,
    /// The workloads in `quotas` whose quota has been reported as having no effect.
    #[serde(default)]
    unaffected: BTreeSet<CgroupId>,
    #[serde(default)]
    pool: pool::State,
}

impl ContentionRule for State {
    type Settings = Settings;
    const INFO: RuleInfo = RuleInfo {
        name: "cpu",
        resource: Resource::Cpu,
        controller: Some(Controller { name: "cpu", is_for_all_work: false }),
        judges_idle_spells: false,
    };

    fn step(&mut self, settings: &Settings, input: &ContentionInput<'_>) -> Outcome {
        step(self, settings, input.interval, input.context)
    }

    fn lower_wake_levels(settings: &Settings, levels: &mut WakeLevels) {
        levels.wait = Percent(levels.wait.0.min(settings.above.0));
    }

    fn describe_harm(harmed: &str, figures: &Figures) -> Option<String> {
        let of_mean = (figures.waited_percent)
            .map(|share| format!("{harmed} waited behind offline work for {share} of its time"));
        let of_tail = figures.tail_wait_seconds.map(|seconds| {
            let time = seconds * 1e3;
            format!("more than 1% of the time slices of {harmed} began over {time} ms late because of offline work")
        });
        let of_dedicated = (figures.dedicated_workload.as_ref()).map(|name| {
            format!(
                "{name} is busy on CPUs of its own, whose cores or NUMA node offline work shared"
            )
        });
        of_mean.or(of_tail).or(of_dedicated)
    }
}

pub fn step(
    state: &mut State,
    settings: &Settings,
    interval: &Interval<'_>,
    context: &EvictionContext<'_>,
) -> Outcome {
    if settings.mode == Mode::Off {
        *state = State::default();
        return Outcome::default();
    }
    let mut notices = Vec::new();
    let unanswered = state.pool.step(settings, interval, &mut notices);
    let mut outcome = quota::step(state, settings, interval, context, unanswered);
    outcome.notices.splice(..0, notices);
    outcome.shared = Vec::from_iter(state.pool.limit());
    outcome
}

impl State {
    /// Answers long waits at once, and brings the last step's outcome up to date.
    pub fn on_long_waits(&mut self, settings: &Settings, waits: &LongWaits, outcome: &mut Outcome) {
        self.pool.on_long_waits(settings, waits, &mut outcome.notices);
        outcome.shared = Vec::from_iter(self.pool.limit());
    }

    /// Whether more long waits would make the pool smaller.
    pub fn can_shrink_pool(&self, settings: &Settings) -> bool {
        self.pool.can_shrink(settings)
    }
}
