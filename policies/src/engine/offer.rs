//! Feeding the capacity rule from a tick's input and from what the contention rules have found.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{NodeFacts, SchedulerSize};
use crate::capacity::{self, Alarm, Capacity, Input, Resources, Use};
use crate::contention::{Resource, TickRules};
use crate::interval::{Interval, Pair};
use crate::settings::Mode;
use crate::units::{Amount, Millicores, Moment, Quantity};

/// A change in what the node offers its scheduler.
#[derive(Clone, Debug)]
pub struct OfferChange {
    pub old: Capacity,
    pub new: Capacity,
    pub is_tainted: bool,
    pub mode: Mode,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Offer {
    pub state: capacity::State,
    /// The latest capacity, or `None` until it has been worked out and while the rule is off.
    pub capacity: Option<Capacity>,
    /// The capacity that a restart should begin from. `None` unless the rule enforces.
    pub earned: Option<Resources>,
}

pub(super) struct OfferInput<'a> {
    pub interval: &'a Interval<'a>,
    pub node: &'a NodeFacts,
    pub contention: &'a TickRules,
    pub is_tainted: bool,
}

impl Offer {
    pub fn restored(earned: Option<Resources>, now: Moment) -> Self {
        let state = earned.map(|earned| capacity::State::restored(earned, now));
        Self { state: state.unwrap_or_default(), capacity: None, earned }
    }

    /// Runs the capacity rule, and returns any change in the offer. While the node cannot be read,
    /// or its scheduler's own size is not known, capacity stays as it was.
    pub fn step(
        &mut self,
        settings: &capacity::Settings,
        input: &OfferInput<'_>,
    ) -> Option<OfferChange> {
        let settings = &mut settings.clone();
        match input.node.scheduler_size {
            SchedulerSize::Unknown if settings.mode != Mode::Off => return None,
            SchedulerSize::Known(size) => {
                settings.cpu.configured.get_or_insert(Amount::Size(size.cpu_millicores));
                settings.memory.configured.get_or_insert(Amount::Size(size.memory_bytes));
            }
            SchedulerSize::Unknown | SchedulerSize::Absent => {}
        }
        let new = capacity::step(&mut self.state, settings, &input.usage()?, input.interval.now());
        self.earned = new.as_ref().filter(|_| settings.mode == Mode::Enforce).map(|new| new.earned);
        let (old, new) = std::mem::replace(&mut self.capacity, new.clone()).zip(new)?;
        let (is_tainted, mode) = (input.is_tainted, settings.mode);
        (old.offered != new.offered).then_some(OfferChange { old, new, is_tainted, mode })
    }
}

impl OfferInput<'_> {
    fn usage(&self) -> Option<Input<'_>> {
        let Self { interval, node, contention, is_tainted } = *self;
        let memory = node.memory.as_ref()?;
        let own_cores =
            |pair: &Pair<'_>| pair.after.cpu.map(|cpu| cpu.dedicated_millicores.cores());
        let dedicated = || interval.online().filter(|pair| own_cores(pair) > Some(0.0));
        let offline = interval.after.workloads.iter().filter(|it| it.workload.offline.is_some());
        // A scheduler has no capacity for disks, so fewer jobs means less of both CPU and memory.
        let harm = |resource| {
            (contention.finds_harm(resource) || contention.finds_harm(Resource::Disk))
                .then_some(Alarm::Harm)
        };
        let cores = Millicores::of_cores(interval.after.cpu?.cores);
        Some(Input {
            physical: Resources { cpu_millicores: cores, memory_bytes: memory.total_bytes },
            architecture: &node.architecture,
            reserve: memory.reserve_bytes,
            cpu: Use {
                node: interval.busy_cores()?,
                offline: interval.offline().filter_map(Pair::cores_used).sum(),
                dedicated: dedicated().filter_map(own_cores).sum(),
                dedicated_used: dedicated().filter_map(Pair::cores_used).sum(),
            },
            memory: Use {
                node: (memory.total_bytes - memory.available_bytes).value(),
                offline: offline.filter_map(|sample| Some(sample.memory?.total().value())).sum(),
                ..Use::default()
            },
            seconds: interval.seconds,
            cpu_alarm: harm(Resource::Cpu),
            memory_alarm: node.memory_alarm.max(harm(Resource::Memory)),
            tainted: is_tainted,
            time: Timestamp::from_second(node.unix_seconds).ok()?,
        })
    }
}
