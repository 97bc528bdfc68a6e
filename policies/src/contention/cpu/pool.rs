//! The pool of CPUs that offline work is confined to.
//!
//! Idle priority keeps a service's mean wait low, but not its longest waits: the scheduler still
//! gives offline work whole time slices, and does not preempt it inside the kernel. So once more
//! than one in a hundred of a service's waits behind offline work are long, offline work is confined
//! to what online work's recent peak and a buffer leave. Each new spell of long waits shrinks the
//! pool at once, and it grows back one step at a time. It is lifted when those services are idle.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Settings;
use super::placement::{self, Preference};
use crate::contention::blame::{blame, offline_parts};
use crate::decision::{Case, Figures};
use crate::interval::{Interval, Pair};
use crate::settings::Mode;
use crate::snapshot::{Core, CpuLayout, Limit, Workload};
use crate::throttle::{Lift, Notice, Throttle};
use crate::units::{CgroupId, CpuList, Millicores, Moment};

/// Fewer long waits than this in a second are no harm, so a daemon that seldom runs has no tail.
pub const LEAST_LONG_WAITS: u64 = 5;
const PEAK_WINDOW: Duration = Duration::from_secs(30);
/// A pool is lifted after this long without harm, to find out whether it is still needed.
const LONGEST_WITHOUT_HARM: Duration = Duration::from_secs(600);
/// A workload is idle while it uses fewer cores than this, and has fewer time slices a second than
/// `IDLE_SLICES`.
const IDLE_CORES: f64 = 0.02;
const IDLE_SLICES: f64 = 20.0;
/// Harm takes one part in this many of the pool, and a calm spell gives back one in twice as many
/// of the node's CPUs.
const STEPS: usize = 8;

/// The probe's report that a service has just had [`LEAST_LONG_WAITS`] long waits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LongWaits {
    pub service: Workload,
    /// The offline workload that the service last waited behind.
    pub blocker: Workload,
    /// The CPU of that wait.
    pub cpu: u16,
    /// How many CPUs the waiting thread may run on.
    pub allowed_cpus: usize,
    /// Whether a CPU quota has held the service back since the last tick.
    pub hit_cpu_limit: bool,
    pub at: Moment,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct State {
    layout: Option<Arc<CpuLayout>>,
    /// The cores that online work used in each recent interval, leaving out dedicated workloads.
    online_use: VecDeque<(Moment, f64)>,
    /// When each dedicated workload was last busy, if that was lately.
    busy_dedicated: BTreeMap<CgroupId, Moment>,
    /// The services that a CPU quota held back in the last interval.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    at_quota: BTreeSet<CgroupId>,
    harm: Option<Harm>,
    in_force: Option<Throttle>,
}

/// What long waits have led to.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Harm {
    services: BTreeSet<CgroupId>,
    most_cpus: usize,
    preference: Preference,
    last_at: Moment,
    resized_at: Moment,
    /// When one of `services` was last seen not to be idle.
    busy_at: Moment,
}

impl State {
    pub fn limit(&self) -> Option<Limit> {
        self.in_force.as_ref().map(|throttle| throttle.limit.clone())
    }

    /// Returns the figures of any long waits that go on although the pool is down to one core.
    pub fn step(
        &mut self,
        settings: &Settings,
        interval: &Interval<'_>,
        notices: &mut Vec<Notice>,
    ) -> Option<Figures> {
        let (now, long_wait) = (interval.now(), settings.long_wait());
        self.layout = interval.after.cpu_layout.clone().filter(|it| it.cores.len() > 1);
        let Some(long_wait) = long_wait.filter(|_| self.layout.is_some()) else {
            notices.extend(
                std::mem::take(self).in_force.map(|it| Notice::Lifted(it, Lift::NeedEnded)),
            );
            return None;
        };
        self.follow_online_use(settings, interval);
        let at_quota = interval.services().filter(|pair| pair.hit_cpu_limit());
        self.at_quota = at_quota.map(|pair| pair.after.workload.id).collect();
        let lift = self.ease(settings, interval);

        let sensitive = interval.online().filter(|it| is_latency_sensitive(it, interval));
        let waits = sensitive.filter_map(|it| Some((it, long_share(it, long_wait, interval)?)));
        let harmed =
            waits.max_by(|(_, a), (_, b)| a.total_cmp(b)).map(|(pair, _)| &pair.after.workload);
        let parts = offline_parts(interval, |it| it.rate(|it| it.signals.wait_caused_seconds));
        let Some(service) = harmed.filter(|_| !parts.is_empty()) else {
            let grounds = self.grounds_of_dedicated(interval);
            self.resize(grounds, lift, notices);
            return None;
        };
        let figures = self.figures(service, long_wait);
        let has_one_core = self.in_force.as_ref().is_some_and(|it| {
            self.is_one_core(&it.limit) && !interval.after.has_failed(it.workload.id, &it.limit)
        });
        // Waits from before the pool last shrank have been answered already.
        if self.harm.as_ref().is_none_or(|harm| harm.last_at <= interval.before.at) {
            self.shrink(settings, service.id, now);
        }
        self.resize(blame(&parts, &figures), lift, notices);
        // A pool that is only observed cannot show whether it would have been enough.
        (has_one_core && settings.mode == Mode::Enforce).then_some(figures)
    }

    pub fn on_long_waits(
        &mut self,
        settings: &Settings,
        waits: &LongWaits,
        notices: &mut Vec<Notice>,
    ) {
        let (Some(layout), Some(long_wait)) = (self.layout.clone(), settings.long_wait()) else {
            return;
        };
        // A report that comes just after a tick is mostly of waits from before it.
        if waits.hit_cpu_limit || self.at_quota.contains(&waits.service.id) {
            return;
        }
        let is_first = self.harm.is_none();
        let preference = &mut self.shrink(settings, waits.service.id, waits.at).preference;
        if is_first {
            let position = layout.cores.iter().position(|core| core.cpus.0.contains(&waits.cpu));
            preference.starts_low = position >= Some(layout.cores.len() / 2);
        }
        if waits.allowed_cpus <= layout.cpus().len() / 2 {
            preference.avoided.0.insert(waits.cpu);
        }
        let case =
            Case { figures: self.figures(&waits.service, long_wait), candidates: Vec::new() };
        self.resize(Some((waits.blocker.clone(), case)), Lift::NeedEnded, notices);
    }

    pub fn can_shrink(&self, settings: &Settings) -> bool {
        let Some(harm) = &self.harm else { return self.layout.is_some() };
        self.cpus(self.smaller_size(settings), &harm.preference)
            != self.cpus(harm.most_cpus, &harm.preference)
    }

    fn follow_online_use(&mut self, settings: &Settings, interval: &Interval<'_>) {
        let (now, dedicated) = (interval.now(), self.layout.iter().flat_map(|it| &it.dedicated));
        let dedicated = BTreeSet::from_iter(dedicated.map(|(id, _)| *id));
        let (own, sharing): (Vec<_>, Vec<_>) =
            interval.online().partition(|pair| dedicated.contains(&pair.after.workload.id));
        self.online_use.retain(|(at, _)| now.since(*at) < PEAK_WINDOW);
        self.online_use.push_back((now, sharing.into_iter().filter_map(Pair::cores_used).sum()));
        let busy = own
            .into_iter()
            .filter(|it| is_latency_sensitive(it, interval) && is_busy(it, interval));
        self.busy_dedicated.extend(busy.map(|pair| (pair.after.workload.id, now)));
        self.busy_dedicated.retain(|_, at| *at == now || now.since(*at) < settings.ease_every.0);
    }

    /// Lets the pool follow online use, and returns why it would be lifted now.
    fn ease(&mut self, settings: &Settings, interval: &Interval<'_>) -> Lift {
        let (now, size, step) =
            (interval.now(), self.usual_size(settings), self.node_cpus() / (2 * STEPS));
        let Some(harm) = &mut self.harm else { return Lift::NeedEnded };
        let mut services =
            interval.services().filter(|it| harm.services.contains(&it.after.workload.id));
        if services.any(|pair| is_busy(pair, interval)) {
            harm.busy_at = now;
        }
        if now.since(harm.resized_at.max(harm.last_at)) >= settings.ease_every.0 {
            (harm.most_cpus, harm.resized_at) = (harm.most_cpus.saturating_add(step.max(1)), now);
        }
        harm.most_cpus = harm.most_cpus.min(size);
        let is_idle = harm.busy_at < now && now.since(harm.busy_at) >= settings.ease_every.0;
        let has_expired = now.since(harm.last_at) >= LONGEST_WITHOUT_HARM;
        self.harm.take_if(|_| is_idle || has_expired);
        if has_expired { Lift::Expired } else { Lift::NeedEnded }
    }

    fn shrink(&mut self, settings: &Settings, service: CgroupId, now: Moment) -> &mut Harm {
        let most_cpus = self.smaller_size(settings);
        let (mut services, preference) =
            self.harm.take().map(|harm| (harm.services, harm.preference)).unwrap_or_default();
        services.insert(service);
        self.harm.insert(Harm {
            services,
            most_cpus,
            preference,
            last_at: now,
            resized_at: now,
            busy_at: now,
        })
    }

    fn node_cpus(&self) -> usize {
        self.layout.iter().flat_map(|layout| &layout.cores).map(|core| core.cpus.len()).sum()
    }

    fn dedicated_cpus(&self, picks: impl Fn(&CgroupId) -> bool) -> CpuList {
        let dedicated = self.layout.iter().flat_map(|layout| &layout.dedicated);
        CpuList::union(dedicated.filter(|(id, _)| picks(id)).map(|(_, cpus)| cpus))
    }

    fn online_peak(&self) -> f64 {
        self.online_use.iter().map(|(_, cores)| *cores).fold(0.0, f64::max)
    }

    /// The number of CPUs that online work's recent peak and the buffer leave.
    fn usual_size(&self, settings: &Settings) -> usize {
        let buffer = settings.buffer.of(Millicores::of_cores(self.node_cpus() as f64));
        let for_online = (self.online_peak() + buffer.cores()).ceil().max(1.0) as usize;
        self.node_cpus()
            .saturating_sub(self.dedicated_cpus(|_| true).len())
            .saturating_sub(for_online)
    }

    /// The size that the next harm leads to. It is never under half of the usual size: the
    /// scheduler also wakes services on the pool's CPUs, so some waits remain however small it is.
    fn smaller_size(&self, settings: &Settings) -> usize {
        let usual = self.usual_size(settings);
        let Some(harm) = &self.harm else { return usual };
        let present = self.cpus(harm.most_cpus, &harm.preference).len().min(harm.most_cpus);
        present.saturating_sub((present / STEPS).max(1)).clamp(usual / 2, usual).min(harm.most_cpus)
    }

    fn eligible_cores(&self) -> Vec<&Core> {
        let busy = self.dedicated_cpus(|id| self.busy_dedicated.contains_key(id));
        self.layout.iter().flat_map(|layout| placement::eligible(layout, &busy)).collect()
    }

    fn cpus(&self, most: usize, preference: &Preference) -> CpuList {
        placement::choose(self.eligible_cores(), most, preference)
    }

    fn is_one_core(&self, limit: &Limit) -> bool {
        let mut cores = self.layout.iter().flat_map(|layout| &layout.cores);
        matches!(limit, Limit::CpuPool { cpus } if cores.any(|core| core.cpus == *cpus))
    }

    /// The CPUs that offline work should have, or `None` if it need not be confined.
    fn wanted(&self) -> Option<CpuList> {
        if let Some(harm) = &self.harm {
            return Some(self.cpus(harm.most_cpus, &harm.preference));
        }
        // Harm from an SMT sibling or a NUMA neighbour shows in no wait, so it is prevented instead.
        let cpus = self.cpus(usize::MAX, &Preference::default());
        let not_dedicated = self.node_cpus().saturating_sub(self.dedicated_cpus(|_| true).len());
        (!self.busy_dedicated.is_empty() && cpus.len() < not_dedicated).then_some(cpus)
    }

    /// Brings the pool up to date. A new pool needs `grounds`: whom to blame for it, and why.
    fn resize(&mut self, grounds: Option<(Workload, Case)>, lift: Lift, notices: &mut Vec<Notice>) {
        match (self.wanted().map(|cpus| Limit::CpuPool { cpus }), &mut self.in_force, grounds) {
            (None, in_force, _) => {
                notices.extend(in_force.take().map(|it| Notice::Lifted(it, lift)))
            }
            (Some(limit), Some(throttle), _) => throttle.limit = limit,
            (Some(limit), in_force, Some((workload, case))) => {
                let throttle = in_force.insert(Throttle { workload, limit });
                notices.push(Notice::Throttled(throttle.clone(), case));
            }
            (Some(_), None, None) => {}
        }
    }

    fn grounds_of_dedicated(&self, interval: &Interval<'_>) -> Option<(Workload, Case)> {
        let mut services = interval.services().map(|pair| &pair.after.workload);
        let busy = services.find(|service| self.busy_dedicated.contains_key(&service.id))?;
        let figures = Figures { dedicated_workload: Some(busy.name.clone()), ..Figures::default() };
        blame(
            &offline_parts(interval, |it| it.cores_used().filter(|cores| *cores >= IDLE_CORES)),
            &figures,
        )
    }

    fn figures(&self, service: &Workload, long_wait: Duration) -> Figures {
        Figures {
            harmed_workload: Some(service.name.clone()),
            tail_wait_seconds: Some(long_wait.as_secs_f64()),
            online_peak_cores: Some(self.online_peak()),
            ..Figures::default()
        }
    }
}

/// Returns the share of a service's time slices that followed a long wait behind offline work, if
/// that is harm. It is none if a CPU quota held the service back.
fn long_share(pair: &Pair<'_>, long_wait: Duration, interval: &Interval<'_>) -> Option<f64> {
    let waits = pair.waits().filter(|_| !pair.hit_cpu_limit())?;
    let long = waits.behind_offline.longer_than(long_wait) as f64;
    let share = long / waits.all.count().max(1) as f64;
    (long >= LEAST_LONG_WAITS as f64 * interval.seconds.round().max(1.0) && share > 0.01)
        .then_some(share)
}

fn is_latency_sensitive(pair: &Pair<'_>, interval: &Interval<'_>) -> bool {
    interval.after.is_latency_sensitive(&pair.after.workload)
}

fn is_busy(pair: &Pair<'_>, interval: &Interval<'_>) -> bool {
    let slices = pair.waits().map_or(0, |waits| waits.all.count()) as f64;
    pair.cores_used() >= Some(IDLE_CORES) || slices >= IDLE_SLICES * interval.seconds
}
