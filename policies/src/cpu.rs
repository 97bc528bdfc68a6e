//! Online work that waits for a CPU behind offline work.
//!
//! Idle priority prevents nearly all of it, but ranks a cgroup only among its siblings. So the rule
//! watches the wait itself, in cores, as a share of what the online workload asks for. Once that
//! has lasted, it cuts the quota of the workloads that ran meanwhile, in proportion to the excess.
//! A quota doubles again whenever the wait has stayed under half of the threshold, so between half
//! and the whole of it nothing moves.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::decision::{Figures, Rule};
use crate::eviction::{Docket, Escalation, throttling_case};
use crate::interval::{Interval, Pair};
use crate::settings::{Mode, parsed};
use crate::snapshot::Workload;
use crate::throttle::{Lift, Limit, Notice, Outcome, Part, Throttle, culprits, material};
use crate::units::{CgroupId, Millicores, Moment, Percent, Span};

/// A cut aims at this share of the threshold.
const AIM: f64 = 0.75;
const MILDEST_CUT: f64 = 0.5;
/// The kernel's, with the usual period.
const LEAST_QUOTA: Millicores = Millicores(10);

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
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    quotas: BTreeMap<CgroupId, (Workload, Millicores)>,
    harmed_since: Option<Moment>,
    calm_since: Option<Moment>,
    escalation: Escalation,
}

pub fn step(
    state: &mut State,
    settings: &Settings,
    interval: &Interval<'_>,
    docket: &Docket<'_>,
) -> Outcome {
    let (mut outcome, now) = (Outcome::default(), interval.now());
    if settings.mode == Mode::Off {
        *state = State::default();
        return outcome;
    }
    let offline: BTreeMap<_, _> = interval.offline().map(|it| (it.after.workload.id, it)).collect();
    state.quotas.retain(|id, _| offline.contains_key(id));

    let waits = interval.online().filter_map(|pair| Some((pair, wait(pair)?)));
    let worst = waits.max_by(|(_, a), (_, b)| a.0.total_cmp(&b.0));
    let harmed = worst.filter(|(_, share)| *share > settings.above);
    let calm = worst.is_none_or(|(_, share)| share.0 <= settings.above.0 / 2.0);
    let has_lasted = |since: &mut Option<Moment>, holds: bool, span: Span| {
        *since = holds.then(|| since.unwrap_or(interval.before.at));
        since.take_if(|since| now.since(*since) >= span.0).is_some()
    };
    if has_lasted(&mut state.harmed_since, harmed.is_some(), settings.lasting)
        && let Some((waiter, share)) = harmed
    {
        let figures = Figures {
            harmed_workload: Some(waiter.after.workload.name.clone()),
            waited_percent: Some(share),
            ..Figures::default()
        };
        state.squeeze(settings, (share, figures), &offline, docket, &mut outcome);
    }
    if has_lasted(&mut state.calm_since, calm, settings.ease_every) {
        let cores = interval.after.cpu.map_or(0.0, |cpu| cpu.cores);
        state.ease(cores, &offline, &mut outcome);
    }
    state.escalation.watch(harmed.is_some(), now);
    outcome.unrelieved = state.escalation.has_given_up();
    outcome.throttles = state.quotas.values().map(throttle).collect();
    outcome
}

/// Its wait behind offline work, against the cores that it asked for, or one if that is more.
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
    fn squeeze(
        &mut self,
        settings: &Settings,
        (share, figures): (Percent, Figures),
        offline: &Offline<'_>,
        docket: &Docket<'_>,
        outcome: &mut Outcome,
    ) {
        let part = |pair: &&Pair<'_>| pair.rate(|it| it.signals.wait_caused_seconds);
        let parts: Vec<_> = (offline.values())
            .filter_map(|pair| Some(Part { sample: pair.after, amount: part(pair)? }))
            .collect();
        let culprits = culprits(&parts);
        let least = material(parts.iter().map(|part| part.amount));
        let factor = (AIM * settings.above.0 / share.0).min(MILDEST_CUT);
        let (floor, mut at_floor) = (settings.floor.max(LEAST_QUOTA), true);
        for Part { sample, .. } in &culprits {
            let id = sample.workload.id;
            let Some(used) = offline[&id].cores_used().map(Millicores::of_cores) else { continue };
            let old = self.quotas.get(&id).map(|(_, quota)| *quota);
            at_floor &= old.is_some_and(|old| old <= floor);
            let quota = used.min(old.unwrap_or(used)).times(factor).max(floor);
            let entry = (sample.workload.clone(), quota);
            if old.is_none() {
                let case = throttling_case(&parts, least, &figures);
                outcome.notices.push(Notice::Throttled(throttle(&entry), case));
            }
            self.quotas.insert(id, entry);
        }
        outcome.harm = !culprits.is_empty();

        // The wait that victims cause ends when they do.
        let blame = |staying: bool| -> f64 {
            let counted = parts.iter().filter(|it| !staying || !docket.is_leaving(it.sample));
            counted.map(|part| part.amount).sum()
        };
        let will_last = share.0 * blame(true) > settings.above.0 * blame(false);
        // A throttle that is only observed cannot show whether it would have been enough.
        if at_floor && will_last && settings.mode == Mode::Enforce {
            self.escalation.breach(docket, (Rule::Cpu, figures), &culprits, outcome);
        }
    }

    fn ease(&mut self, cores: f64, offline: &Offline<'_>, outcome: &mut Outcome) {
        self.quotas.retain(|id, entry| {
            let quota = entry.1.cores();
            let binds = offline[id].cores_used().is_some_and(|used| used >= quota / 2.0);
            let stays = binds && quota * 2.0 < cores;
            if stays {
                entry.1 = entry.1.times(2.0);
            } else {
                outcome.notices.push(Notice::Lifted(throttle(entry), Lift::NeedEnded));
            }
            stays
        });
    }
}
