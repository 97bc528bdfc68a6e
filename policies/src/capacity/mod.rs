//! Capacity: what the node offers its scheduler for offline work.
//!
//! CPU and memory are judged separately, once a period, or at once on an alarm. Low use is an
//! OverCommit, and raises what the resource has earned. High use to which offline work adds much is
//! a DropOff, and lowers it. Anything else is a Keep. Plans and taints then cap what is offered,
//! without touching what was earned, so it is back as soon as they end.

pub mod backtest;
mod forecast;
mod gauge;
mod outlook;
mod plan;
mod scheduler_size;
mod settings;
pub mod trace;

use std::fmt::{self, Display};
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use self::forecast::{Forecast, Learned};
use self::gauge::{Gauge, Limits};
use crate::memory::drop_off;
use crate::settings::Mode;
use crate::units::{Amount, Bytes, Millicores, Moment, Name, Percent, Quantity};

pub use forecast::{Expected, SLOT_SECONDS};
pub use outlook::{Chance, Outlook};
pub use plan::Plan;
pub use scheduler_size::with_cpu_as_memory;
pub use settings::{Bounds, ByArchitecture, Model, Settings};

/// The default CPU ceiling, as a multiple of the physical size. It and `MEMORY_CEILING` are
/// published figures.
const CPU_CEILING: f64 = 2.0;
const MEMORY_CEILING: f64 = 1.5;
const MEMORY_THRESHOLD: Percent = Percent(80.0);
const DROP_OFF_SHARE: Percent = Percent(30.0);
const CPU_RESERVATION: f64 = 0.05;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub cpu_millicores: Millicores,
    pub memory_bytes: Bytes,
}

impl Resources {
    fn of(cores: f64, bytes: f64) -> Self {
        Self { cpu_millicores: Millicores::of_cores(cores), memory_bytes: Bytes(bytes as u64) }
    }
}

impl Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} and {}", self.cpu_millicores, self.memory_bytes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    OverCommit,
    Keep,
    DropOff,
}

impl Verdict {
    pub const ALL: [Self; 3] = [Self::OverCommit, Self::Keep, Self::DropOff];
}

impl Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A reason for a DropOff that does not wait for the period to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Alarm {
    /// Memory is high, or will soon be short.
    Warning,
    /// The reserve is reached, or online work suffers. Capacity may then go below its floor.
    Harm,
}

impl From<drop_off::Cause> for Alarm {
    fn from(cause: drop_off::Cause) -> Self {
        if cause == drop_off::Cause::Reserve { Self::Harm } else { Self::Warning }
    }
}

/// The use of one resource, in cores or in bytes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Use {
    pub node: f64,
    pub offline: f64,
    /// The amount set aside for online workloads with cores of their own. `dedicated_used` is how
    /// much of it they use.
    pub dedicated: f64,
    pub dedicated_used: f64,
}

impl Use {
    fn online(self) -> f64 {
        (self.node - self.offline - self.dedicated_used).max(0.0)
    }

    fn zip(self, other: Self, join: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            node: join(self.node, other.node),
            offline: join(self.offline, other.offline),
            dedicated: join(self.dedicated, other.dedicated),
            dedicated_used: join(self.dedicated_used, other.dedicated_used),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Input<'a> {
    pub physical: Resources,
    pub architecture: &'a str,
    /// The default reservation of memory.
    pub reserve: Bytes,
    /// The mean CPU use over the last `seconds`. `memory` covers the same time.
    pub cpu: Use,
    pub memory: Use,
    pub seconds: f64,
    pub cpu_alarm: Option<Alarm>,
    pub memory_alarm: Option<Alarm>,
    /// Whether a taint is set, other than LowResource, which capacity itself causes.
    pub tainted: bool,
    pub time: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Capacity {
    pub model: Model,
    pub physical: Resources,
    pub configured: Resources,
    /// The capacity that measured use allows.
    pub earned: Resources,
    /// The earned capacity, capped by the plans in force.
    pub planned: Resources,
    /// The capacity that the scheduler is offered: `planned`, or nothing while the node is tainted.
    pub offered: Resources,
    pub offline_use: Resources,
    pub cpu_verdict: Verdict,
    pub memory_verdict: Verdict,
    pub plans: Vec<Name>,
}

impl Capacity {
    /// Says in words which way each offer is moving, and which capacity plans apply.
    pub fn grounds(&self) -> String {
        let plans: String = self.plans.iter().map(|name| format!(", plan {name}")).collect();
        let trend = |verdict| match verdict {
            Verdict::OverCommit => "rising",
            Verdict::Keep => "steady",
            Verdict::DropOff => "falling",
        };
        format!(
            "CPU offer {}, memory offer {}{plans}",
            trend(self.cpu_verdict),
            trend(self.memory_verdict)
        )
    }

    /// Returns the part of offline use that overcommit has made possible, given what the scheduler
    /// has allocated.
    pub fn gain(&self, allocated: Resources) -> Resources {
        let gain = |of: fn(&Resources) -> f64| {
            let extra = Percent::ratio(of(&allocated) - of(&self.configured), of(&allocated));
            (extra.0 / 100.0 * of(&self.offline_use)).max(0.0)
        };
        Resources::of(gain(|it| it.cpu_millicores.value()), gain(|it| it.memory_bytes.value()))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    cpu: Gauge,
    memory: Gauge,
    #[serde(default)]
    stranded_millicores: Millicores,
}

/// What the forecast model has learned of each resource, to be kept through a restart.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UsageHistory {
    cpu: Option<Arc<Learned>>,
    memory: Option<Arc<Learned>>,
}

impl State {
    pub fn restored(earned: Resources, now: Moment) -> Self {
        Self {
            cpu: Gauge::restored(earned.cpu_millicores.value(), now),
            memory: Gauge::restored(earned.memory_bytes.value(), now),
            ..Self::default()
        }
    }

    pub fn history(&self) -> UsageHistory {
        let [cpu, memory] = [&self.cpu, &self.memory].map(|gauge| gauge.forecast.learned.clone());
        UsageHistory { cpu, memory }
    }

    pub fn restore_history(&mut self, UsageHistory { cpu, memory }: UsageHistory) {
        self.cpu.forecast = Forecast::restored(cpu);
        self.memory.forecast = Forecast::restored(memory);
    }

    pub fn outlook(&self) -> Outlook {
        let (cpu, memory) = (self.cpu.expected, self.memory.expected);
        Outlook { cpu, memory, stranded_millicores: self.stranded_millicores }
    }
}

/// Updates both resources and returns the node's capacity, or `None` while the rule is off.
pub fn step(
    state: &mut State,
    settings: &Settings,
    input: &Input<'_>,
    now: Moment,
) -> Option<Capacity> {
    if settings.mode == Mode::Off {
        let history = state.history();
        *state = State::default();
        state.restore_history(history);
        return None;
    }
    let plans: Vec<_> = settings.plan.iter().filter(|it| it.is_in_force(input.time)).collect();
    let Resources { cpu_millicores: cores, memory_bytes: size } = input.physical;
    // The forecast has a margin of its own for bursts.
    let margin = if state.cpu.expected.is_some() { 0.0 } else { CPU_RESERVATION };
    let cpu_defaults = (CPU_CEILING, cores.value() * margin);
    let mut cpu =
        limits(settings, &settings.cpu, cores, cpu_defaults, plans.iter().map(|it| it.cpu));
    cpu.overcommit_below = settings.cpu_threshold(input.architecture);
    let memory_defaults = (MEMORY_CEILING, input.reserve.value());
    let memory =
        limits(settings, &settings.memory, size, memory_defaults, plans.iter().map(|it| it.memory));
    let configured = Resources::of(cpu.configured, memory.configured);

    let step = |gauge: &mut Gauge, limits: Limits, used, alarm| {
        let planned = limits.cap;
        let limits = Limits { cap: if input.tainted { 0.0 } else { planned }, ..limits };
        let earned = gauge.step((settings, &limits), (used, input), alarm, now);
        (earned, earned.min(planned))
    };
    let cpu = step(&mut state.cpu, cpu, input.cpu, input.cpu_alarm);
    let memory = step(&mut state.memory, memory, input.memory, input.memory_alarm);
    let planned = Resources::of(cpu.1, memory.1);
    state.stranded_millicores = outlook::stranded_cpu(input, state.cpu.used, state.memory.used);
    Some(Capacity {
        model: settings.model,
        physical: input.physical,
        configured,
        earned: Resources::of(cpu.0, memory.0),
        planned,
        offered: if input.tainted { Resources::default() } else { planned },
        offline_use: Resources::of(state.cpu.used.offline, state.memory.used.offline),
        cpu_verdict: state.cpu.verdict?,
        memory_verdict: state.memory.verdict?,
        plans: plans.iter().map(|plan| plan.name.clone()).collect(),
    })
}

fn limits<T: Quantity>(
    settings: &Settings,
    bounds: &Bounds<T>,
    size: T,
    (ceiling, reservation): (f64, f64),
    caps: impl Iterator<Item = Option<Amount<T>>>,
) -> Limits {
    let (physical, value) = (size.value(), |amount: Amount<T>| amount.of(size).value());
    // A scheduler of reclaimed resources has nothing to offer without Levee.
    let configured = if settings.model == Model::Ratio { physical } else { 0.0 };
    Limits {
        physical,
        overcommit_below: bounds.overcommit_below.unwrap_or(MEMORY_THRESHOLD),
        drop_off_above: bounds.drop_off_above.unwrap_or(DROP_OFF_SHARE),
        configured: bounds.configured.map_or(configured, value),
        floor: bounds.floor.map(value),
        ceiling: physical * bounds.ceiling.map_or(ceiling, |factor| factor.0),
        reservation: bounds.reservation.map_or(reservation, value),
        cap: caps.flatten().map(value).fold(f64::INFINITY, f64::min),
    }
}
