//! CPU quotas for the offline workloads that keep online work waiting.
//!
//! Idle priority prevents nearly all of it, but ranks a cgroup only among its siblings. So the rule
//! watches the wait itself, in cores, as a share of what the online workload asks for. Once that
//! has lasted, it cuts the quota of the workloads that ran meanwhile, in proportion to the excess.
//! A quota doubles again whenever the wait has stayed under half of the threshold. While the wait
//! is between half of the threshold and the threshold, quotas do not change.
//!
//! Long waits that a pool of one core has not ended lead to quotas too, but never to an eviction.

use std::collections::BTreeMap;

use super::{Settings, State};
use crate::decision::{Figures, Rule};
use crate::eviction::{EvictionContext, inherited_case, throttling_case};
use crate::interval::{Interval, Pair};
use crate::settings::Mode;
use crate::snapshot::{Limit, Workload};
use crate::throttle::{Lift, Notice, Outcome, Part, Throttle, culprits, material};
use crate::units::{CgroupId, Millicores, Moment, Percent, Span};

/// A cut aims at this share of the threshold.
const AIM: f64 = 0.75;
const MILDEST_CUT: f64 = 0.5;
/// The smallest quota that the kernel accepts with the usual period.
const LEAST_QUOTA: Millicores = Millicores(10);
/// The smallest quota for each CPU of the node. The kernel hands a quota out in slices of 5 ms, and
/// a throttled thread may keep a kernel lock until its CPU gets one. With this much for each CPU,
/// that takes half a second at most.
const LEAST_PER_CORE: Millicores = Millicores(10);
/// A quota is judged to have no effect if its workload uses this many cores beyond twice the quota.
const TOLERATED_EXCESS: f64 = 0.1;

/// `tail` is a service's long waits, if the pool can do no more about them.
pub(super) fn step(
    state: &mut State,
    settings: &Settings,
    interval: &Interval<'_>,
    context: &EvictionContext<'_>,
    tail: Option<Figures>,
) -> Outcome {
    let (mut outcome, now) = (Outcome::default(), interval.now());
    let offline: BTreeMap<_, _> = interval.offline().map(|it| (it.after.workload.id, it)).collect();
    state.quotas.retain(|id, _| offline.contains_key(id));
    state.pass_on(&offline, &mut outcome);

    let waits = interval.services().filter_map(|pair| Some((pair, wait(pair)?)));
    let worst = waits.max_by(|(_, a), (_, b)| a.0.total_cmp(&b.0));
    let harmed = worst.filter(|(_, share)| *share > settings.above);
    let calm = tail.is_none() && worst.is_none_or(|(_, share)| share.0 <= settings.above.0 / 2.0);
    let of_mean = harmed.map(|(waiter, share)| {
        let harmed_workload = Some(waiter.after.workload.name.clone());
        (share, Figures { harmed_workload, waited_percent: Some(share), ..Figures::default() })
    });
    // With no mean wait to go by, the cut is the mildest, and there is no reason to evict.
    let harm = of_mean.or(tail.map(|figures| (Percent(0.0), figures)));
    let has_lasted = |since: &mut Option<Moment>, holds: bool, span: Span| {
        *since = holds.then(|| since.unwrap_or(interval.before.at));
        since.take_if(|since| now.since(*since) >= span.0).is_some()
    };
    if has_lasted(&mut state.harmed_since, harm.is_some(), settings.lasting)
        && let Some(harm) = harm
    {
        state.squeeze(settings, harm, &offline, context, &mut outcome);
    }
    if has_lasted(&mut state.calm_since, calm, settings.ease_every) {
        state.ease(cores(context), &offline, &mut outcome);
    }
    state.provisional.retain(|id| state.quotas.contains_key(id));
    state.unaffected.retain(|id| state.quotas.contains_key(id));
    state.escalation.watch(harmed.is_some(), now);
    outcome.unrelieved = state.escalation.has_given_up();
    outcome.throttles = state.quotas.values().map(throttle).collect();
    let learned = state.learned.iter();
    outcome.for_newborns =
        learned.map(|(quota, _)| Limit::Cpu { quota_millicores: *quota }).collect();
    outcome
}

fn cores(context: &EvictionContext<'_>) -> f64 {
    context.snapshot.cpu.map_or(0.0, |cpu| cpu.cores)
}

fn wait_caused(pair: &Pair<'_>) -> Option<f64> {
    pair.rate(|it| it.signals.wait_caused_seconds)
}

fn binds(quota: Millicores, pair: &Pair<'_>) -> bool {
    pair.cores_used().is_some_and(|used| used >= quota.cores() / 2.0)
}

/// Returns a workload's wait behind offline work, as a share of the cores that it asked for, or of
/// one core if that is more. Returns `None` if a CPU quota held it back.
fn wait(pair: &Pair<'_>) -> Option<Percent> {
    let behind = pair.rate(|it| it.signals.waited_behind_offline_seconds)?;
    let demand = pair.cores_used()? + pair.rate(|it| it.signals.waited_seconds)?;
    (!pair.hit_cpu_limit()).then(|| Percent::ratio(behind, demand.max(1.0)))
}

fn throttle((workload, quota): &(Workload, Millicores)) -> Throttle {
    Throttle { workload: workload.clone(), limit: Limit::Cpu { quota_millicores: *quota } }
}

type Offline<'a> = BTreeMap<CgroupId, &'a Pair<'a>>;

impl State {
    /// Gives each new job the learned quota. After its first whole interval, a job loses that quota
    /// if it did not cause the waits.
    fn pass_on(&mut self, offline: &Offline<'_>, outcome: &mut Outcome) {
        let Some((quota, figures)) = &self.learned else { return };
        let caused = || offline.values().filter_map(|pair| wait_caused(pair));
        let (least, is_anyone_blamed) = (material(caused()), caused().any(|time| time > 0.0));
        for (id, pair) in offline {
            let entry = self.quotas.get(id);
            if pair.is_newborn() && entry.is_none() {
                self.quotas.insert(*id, (pair.after.workload.clone(), *quota));
                self.provisional.insert(*id);
            } else if let Some(entry) =
                entry.filter(|it| self.provisional.contains(id) && binds(it.1, pair))
            {
                self.provisional.remove(id);
                if is_anyone_blamed && wait_caused(pair) < Some(least) {
                    self.quotas.remove(id);
                } else {
                    outcome
                        .notices
                        .push(Notice::Throttled(throttle(entry), inherited_case(figures)));
                }
            }
        }
    }

    fn squeeze(
        &mut self,
        settings: &Settings,
        (share, figures): (Percent, Figures),
        offline: &Offline<'_>,
        context: &EvictionContext<'_>,
        outcome: &mut Outcome,
    ) {
        let parts: Vec<_> = (offline.values())
            .filter_map(|pair| Some(Part { sample: pair.after, amount: wait_caused(pair)? }))
            .collect();
        let least = material(parts.iter().map(|part| part.amount));
        let factor = (AIM * settings.above.0 / share.0).min(MILDEST_CUT);
        let floor = settings.floor.max(LEAST_QUOTA).max(LEAST_PER_CORE.times(cores(context)));
        let (mut at_floor, mut limited, mut largest) = (true, Vec::new(), None);
        for part in culprits(&parts) {
            outcome.harm = true;
            let id = part.sample.workload.id;
            // Without a CPU cgroup of its own, as on cgroup v1, its quota will be reported as failed.
            let used = offline[&id].cores_used().map_or(floor, Millicores::of_cores);
            let old = self.quotas.get(&id).map(|(_, quota)| *quota);
            let entry = (
                part.sample.workload.clone(),
                used.min(old.unwrap_or(used)).times(factor).max(floor),
            );
            if self.provisional.remove(&id) || old.is_none() {
                let case = throttling_case(&parts, least, &figures);
                outcome.notices.push(Notice::Throttled(throttle(&entry), case));
            }
            let has_failed = context.snapshot.has_failed(id, &throttle(&entry).limit);
            let is_ignored = settings.mode == Mode::Enforce
                && old.is_some_and(|old| used.cores() > 2.0 * old.cores() + TOLERATED_EXCESS);
            if has_failed || is_ignored {
                self.escalation.give_up();
                let kept = self.quotas.entry(id).or_insert(entry);
                if !has_failed && self.unaffected.insert(id) {
                    outcome.notices.push(Notice::NoEffect(throttle(kept), figures.clone()));
                }
                continue;
            }
            at_floor &= old.is_some_and(|old| old <= floor);
            largest = largest.max(Some(entry.1));
            limited.push(part);
            self.quotas.insert(id, entry);
        }
        self.learned = largest.map(|quota| (quota, figures.clone())).or(self.learned.take());

        // The wait that victims cause ends when they exit, and a quota that does not work is no
        // reason to evict.
        let is_blamed = |part: &&Part<'_>| {
            let id = part.sample.workload.id;
            !context.is_leaving(part.sample)
                && (part.amount < least || limited.iter().any(|it| it.sample.workload.id == id))
        };
        let blamed: f64 = parts.iter().filter(is_blamed).map(|part| part.amount).sum();
        let will_last =
            share.0 * blamed > settings.above.0 * parts.iter().map(|it| it.amount).sum::<f64>();
        // A throttle that is only observed cannot show whether it would have been enough.
        if at_floor && will_last && !limited.is_empty() && settings.mode == Mode::Enforce {
            self.escalation.breach(context, (Rule::Cpu, figures), &limited, outcome);
        }
    }

    fn ease(&mut self, cores: f64, offline: &Offline<'_>, outcome: &mut Outcome) {
        let doubled = |quota: Millicores| Some(quota.times(2.0)).filter(|it| it.cores() < cores);
        self.learned = self.learned.take().and_then(|(quota, why)| Some((doubled(quota)?, why)));
        self.quotas.retain(|id, entry| {
            let is_needed = offline[id].is_newborn() || binds(entry.1, offline[id]);
            let eased = doubled(entry.1).filter(|_| is_needed);
            if eased.is_none() && !self.provisional.contains(id) {
                outcome.notices.push(Notice::Lifted(throttle(entry), Lift::NeedEnded));
            }
            eased.map(|quota| entry.1 = quota).is_some()
        });
    }
}
