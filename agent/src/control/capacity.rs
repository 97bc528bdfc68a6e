//! Running the capacity rule, and keeping its result through restarts.

use levee_policies::capacity::{self, Alarm, Capacity, Input, Resources, Use};
use levee_policies::interval::{Interval, Pair};
use levee_policies::settings::Mode;
use levee_policies::taints::Taint;
use levee_policies::units::{Amount, Millicores, Quantity};

use super::store::Store;
use crate::audit::Record;
use crate::checkpoint::Checkpoint;
use crate::judge::Judge;
use crate::reflex::Report;
use crate::sys;

#[derive(Default)]
pub struct Offer {
    state: capacity::State,
    /// `None` until it has been worked out, and while the rule is off.
    pub capacity: Option<Capacity>,
}

impl Offer {
    pub fn restore(checkpoint: &Checkpoint) -> Self {
        let state = checkpoint.capacity.map(|earned| capacity::State::restored(earned, sys::now()));
        Self { state: state.unwrap_or_default(), capacity: None }
    }

    /// While the node cannot be read, or its scheduler's own size is not known, capacity stays as it was.
    pub fn step(
        &mut self,
        (settings, configured): (&capacity::Settings, Option<Option<Resources>>),
        (interval, report, rules): (&Interval<'_>, &Report, &Judge),
        store: &mut Store,
    ) {
        let settings = &mut settings.clone();
        match configured {
            Some(None) if settings.mode != Mode::Off => return,
            Some(Some(size)) => {
                settings.cpu.configured.get_or_insert(Amount::Size(size.cpu_millicores));
                settings.memory.configured.get_or_insert(Amount::Size(size.memory_bytes));
            }
            _ => {}
        }
        let tainted = store.checkpoint.taints.iter().any(|it| it.taint != Taint::LowResource);
        let Some(input) = input(interval, report, rules, tainted) else { return };
        let capacity = capacity::step(&mut self.state, settings, &input, interval.now());
        if let Some((old, new)) = self.capacity.as_ref().zip(capacity.as_ref())
            && old.offered != new.offered
        {
            store.audit(Record::of_capacity(old, new, tainted, settings.mode));
        }
        let enforced = capacity.as_ref().filter(|_| settings.mode == Mode::Enforce);
        store.checkpoint.capacity = enforced.map(|capacity| capacity.earned);
        self.capacity = capacity;
    }
}

fn input(
    interval: &Interval<'_>,
    report: &Report,
    Judge { cpu, disk, cache, .. }: &Judge,
    tainted: bool,
) -> Option<Input<'static>> {
    let node = report.node()?;
    let own_cores = |it: &Pair<'_>| it.after.cpu.map(|cpu| cpu.dedicated_millicores.cores());
    let dedicated = || interval.online().filter(|pair| own_cores(pair) > Some(0.0));
    let offline = interval.after.workloads.iter().filter(|it| it.workload.offline.is_some());
    let shortage = report.pools.iter().filter_map(|it| it.outlook.drop_off).map(Alarm::from);
    // A scheduler has no capacity for disks, so fewer jobs means less of both.
    let harm = |own: bool| (own || disk.outcome.harm).then_some(Alarm::Harm);
    let cores = Millicores::of_cores(interval.after.cpu?.cores);
    Some(Input {
        physical: Resources { cpu_millicores: cores, memory_bytes: node.total_bytes },
        architecture: std::env::consts::ARCH,
        reserve: node.reserve_bytes,
        cpu: Use {
            node: interval.busy_cores()?,
            offline: interval.offline().filter_map(Pair::cores_used).sum(),
            dedicated: dedicated().filter_map(own_cores).sum(),
            dedicated_used: dedicated().filter_map(Pair::cores_used).sum(),
        },
        memory: Use {
            node: (node.total_bytes - node.available_bytes).value(),
            offline: offline.filter_map(|it| Some(it.memory?.total().value())).sum(),
            ..Use::default()
        },
        seconds: interval.seconds,
        cpu_alarm: harm(cpu.outcome.harm),
        memory_alarm: shortage.max().max(harm(cache.outcome.harm)),
        tainted,
        time: jiff::Timestamp::now(),
    })
}
