//! Online IO that queues behind offline IO on one disk.
//!
//! Nothing is calibrated. Each online workload's mean latency, for reads and for writes, is held
//! against its own baseline. When it stays well above that while offline work keeps the disk busy,
//! the offline streams that load the disk are capped, and a search finds how much they may have.
//! Without a baseline, a short trial throttle shows whether offline work is the cause.

mod as_pairs;
mod baseline;
mod search;
mod shared_journal;
mod traffic;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::baseline::{Baselines, Slow};
use self::search::{Learned, Search};
use self::shared_journal::{Tally, Watch};
use self::traffic::{Stream, StreamId, Traffic};
use super::{ContentionInput, ContentionRule, Controller, Resource, RuleInfo, WakeLevels};
use crate::decision::{Figures, Rule};
use crate::eviction::{Escalation, EvictionContext, inherited_case, throttling_case};
use crate::interval::Interval;
use crate::settings::{Mode, parsed};
use crate::snapshot::{Direction, Sample};
use crate::throttle::{Lift, Notice, Outcome, Part, culprits, material};
use crate::units::{Factor, Moment, Percent, Span};

/// The least time between trials on one disk, so that short-lived services cannot keep them going.
const TRIAL_GAP: Duration = Duration::from_secs(60);
/// How busy a disk must be for an eviction. It is more than a throttle needs by default.
const CONGESTED: Percent = Percent(50.0);
/// The seconds that each second of good latency takes off the time for which slowness has lasted.
const RECOVERY_PER_SECOND: f64 = 0.34;
/// A duration counts as reached at this share of it, since intervals are never exactly a second long.
const SHARE_THAT_COUNTS_AS_REACHED: f64 = 0.9;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "parsed")]
    pub mode: Mode,
    /// Latency is too high beyond this times the baseline, plus `slack`.
    #[serde(deserialize_with = "parsed")]
    pub above: Factor,
    #[serde(deserialize_with = "parsed")]
    pub slack: Span,
    #[serde(deserialize_with = "parsed")]
    pub lasting: Span,
    /// The disk must have requests for this share of the time.
    #[serde(deserialize_with = "parsed")]
    pub min_busy: Percent,
    /// Offline work must make up this share of the disk's work before it is throttled.
    #[serde(deserialize_with = "parsed")]
    pub min_offline_share: Percent,
    /// The lowest cap, as a share of the rate at which a workload was first throttled.
    #[serde(deserialize_with = "parsed")]
    pub floor: Percent,
    #[serde(deserialize_with = "parsed")]
    pub ease_every: Span,
    /// How long to wait before trying again a rate that did harm, or a throttle that did.
    #[serde(deserialize_with = "parsed")]
    pub retry_after: Span,
    /// A cap ends once it has not been reached, or online work has left the disk, for this long.
    #[serde(deserialize_with = "parsed")]
    pub lift_after: Span,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            above: Factor(2.0),
            slack: Span::millis(1),
            lasting: Span::secs(2),
            min_busy: Percent(20.0),
            min_offline_share: Percent(25.0),
            floor: Percent(5.0),
            ease_every: Span::secs(3),
            retry_after: Span::secs(300),
            lift_after: Span::secs(30),
        }
    }
}

impl Settings {
    fn is_slow(&self, latency: f64, baseline: f64) -> bool {
        latency > baseline * self.above.0 + self.slack.0.as_secs_f64()
    }

    fn is_loaded(&self, share: f64) -> bool {
        share * 100.0 >= self.min_offline_share.0
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State(BTreeMap<String, Disk>);

impl ContentionRule for State {
    type Settings = Settings;
    const INFO: RuleInfo = RuleInfo {
        name: "disk",
        resource: Resource::Disk,
        controller: Some(Controller { name: "io", is_for_all_work: true }),
        judges_idle_spells: false,
    };

    fn step(&mut self, settings: &Settings, input: &ContentionInput<'_>) -> Outcome {
        step(self, settings, input.interval, input.context)
    }

    /// Any offline IO wakes the agent, so there is no level to lower.
    fn lower_wake_levels(_: &Settings, _: &mut WakeLevels) {}

    fn describe_harm(harmed: &str, figures: &Figures) -> Option<String> {
        let (device, latency) = (figures.device.as_ref()?, figures.latency_seconds? * 1e3);
        let usual = match figures.baseline_seconds {
            Some(baseline) => format!("usually {:.1} ms", baseline * 1e3),
            None => "no baseline yet".into(),
        };
        Some(format!("{harmed} saw {latency:.1} ms a request on {device} ({usual})"))
    }
}

pub fn step(
    state: &mut State,
    settings: &Settings,
    interval: &Interval<'_>,
    context: &EvictionContext<'_>,
) -> Outcome {
    let mut outcome = Outcome::default();
    if settings.mode == Mode::Off {
        state.0.clear();
        return outcome;
    }
    let mut traffic = Traffic::by_disk(interval);
    for device in traffic.keys() {
        state.0.entry((*device).into()).or_default();
    }
    for (device, disk) in &mut state.0 {
        let traffic = &traffic.remove(device.as_str()).unwrap_or_default();
        disk.step(&DiskInputs { settings, interval, context, device, traffic }, &mut outcome);
    }
    state
        .0
        .retain(|_, it| !it.baselines.is_empty() || !it.search.is_idle() || it.suspicion.is_some());
    outcome
}

struct DiskInputs<'a> {
    settings: &'a Settings,
    interval: &'a Interval<'a>,
    context: &'a EvictionContext<'a>,
    device: &'a str,
    traffic: &'a Traffic<'a>,
}

/// Slowness that has been seen, but has not yet lasted long enough to act on.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Suspicion {
    slow: Slow,
    lasted: f64,
    writes: Tally,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Disk {
    baselines: Baselines,
    search: Search,
    suspicion: Option<Suspicion>,
    trial: Option<Slow>,
    tried_at: Option<Moment>,
    journal: Watch,
    withdrawn_at: Option<Moment>,
    online_at: Moment,
    escalation: Escalation,
}

impl Disk {
    fn step(&mut self, scene: &DiskInputs<'_>, outcome: &mut Outcome) {
        let DiskInputs { settings, interval, traffic, .. } = scene;
        let now = interval.now();
        let loaded = settings.is_loaded(traffic.offline_share(|_| true));
        let busy = traffic.busy >= settings.min_busy;
        self.withdrawn_at.take_if(|at| now.since(*at) >= settings.retry_after.0);
        self.follow_jobs(scene, outcome);
        self.lift_the_needless(scene, outcome);

        if self.search.has_settled(interval.before.at) {
            self.judge_trial(scene, outcome);
            if self.journal.has_backfired(traffic.online_writes(), interval.seconds) {
                self.withdrawn_at = Some(now);
                self.search.learned.remove(&Direction::Write);
                self.lift(scene, |id| id.1 == Direction::Write, Lift::MadeItWorse, outcome);
            } else if !loaded && !busy && self.search.is_idle() {
                self.journal.learn(traffic.online_writes());
            }
            // No trial is run while there are caps, since its failure would lift those that are needed.
            let is_flooded = loaded && busy && self.search.is_idle();
            self.baselines.learn(settings, traffic, (loaded, is_flooded), now);
            let may_try = self.tried_at.is_none_or(|at| now.since(at) >= TRIAL_GAP);
            let slow = self.baselines.slowest(settings, traffic);
            let slow = slow.filter(|it| loaded && busy && (it.baseline.is_some() || may_try));
            self.escalation.watch(slow.is_some(), now);
            self.suspect(scene, slow, loaded && busy);
            let enough = settings.lasting.0.as_secs_f64() * SHARE_THAT_COUNTS_AS_REACHED;
            if let Some(suspicion) =
                self.suspicion.take_if(|it| loaded && busy && it.lasted >= enough)
            {
                self.answer(scene, suspicion, outcome);
            } else if self.suspicion.is_none() && self.trial.is_none() {
                self.search.ease(settings, traffic, now);
            }
        }
        outcome.unrelieved |= self.escalation.has_given_up();
        let capped = self.search.caps.keys();
        outcome.throttles.extend(capped.filter_map(|id| self.search.throttle(scene.device, *id)));
        outcome.for_newborns.extend(self.search.for_newborns(scene.device));
    }

    /// Drops the caps of jobs that have ended, and gives the learned caps to jobs that have begun.
    fn follow_jobs(&mut self, scene: &DiskInputs<'_>, outcome: &mut Outcome) {
        let DiskInputs { interval, traffic, device, .. } = scene;
        let runs = |id| interval.offline().any(|pair| pair.after.workload.id == id);
        self.search.caps.retain(|(id, _), _| runs(*id));
        self.search.pass_on(interval);
        for id in self.search.note_use(traffic, interval.now()) {
            let announced = self.search.throttle(device, id).zip(self.search.learned.get(&id.1));
            let notice = |(it, learned): (_, &Learned)| {
                Notice::Throttled(it, inherited_case(&learned.grounds))
            };
            outcome.notices.extend(announced.map(notice));
        }
    }

    /// Whether a stream's cap could not be set, or has no effect. A cap with no effect is reported
    /// here, once.
    fn is_uncapped(
        &mut self,
        scene: &DiskInputs<'_>,
        stream: &Stream<'_>,
        figures: &Figures,
        outcome: &mut Outcome,
    ) -> bool {
        let Some(throttle) = self.search.throttle(scene.device, stream.id()) else { return false };
        if scene.context.snapshot.has_failed(throttle.workload.id, &throttle.limit) {
            return true;
        }
        // A new job may have run for part of the interval without its cap.
        let is_newborn = scene
            .interval
            .offline()
            .any(|it| it.is_newborn() && it.after.workload.id == stream.id().0);
        let is_ignored = scene.settings.mode == Mode::Enforce
            && !is_newborn
            && self.search.is_ignored_by(stream);
        if let Some(cap) =
            self.search.caps.get_mut(&stream.id()).filter(|it| is_ignored && !it.is_ignored)
        {
            cap.is_ignored = true;
            outcome.notices.push(Notice::NoEffect(throttle, figures.clone()));
        }
        is_ignored
    }

    /// Updates how long slowness has lasted. A starved stream completes nothing, so its silence on
    /// a contended disk counts as slowness. Writeback comes in bursts, so a good interval only
    /// shortens the time, and does not reset it.
    fn suspect(&mut self, scene: &DiskInputs<'_>, slow: Option<Slow>, contended: bool) {
        let (seconds, online) = (scene.interval.seconds, &scene.traffic.online);
        let earlier = self.suspicion.take();
        let is_silent = |it: &Slow| online.iter().all(|stream| stream.id() != it.id);
        let lasts =
            slow.is_some() || (contended && earlier.as_ref().is_some_and(|it| is_silent(&it.slow)));
        let (lasted, mut writes) =
            earlier.as_ref().map(|it| (it.lasted, it.writes)).unwrap_or_default();
        writes.add(scene.traffic.online_writes(), seconds);
        let lasted = lasted + if lasts { seconds } else { -seconds * RECOVERY_PER_SECOND };
        let slow = slow.or(earlier.map(|it| it.slow)).filter(|_| lasted > 0.0);
        self.suspicion = slow.map(|slow| Suspicion { slow, lasted, writes });
    }

    fn answer(&mut self, scene: &DiskInputs<'_>, suspicion: Suspicion, outcome: &mut Outcome) {
        let Suspicion { slow, writes, .. } = suspicion;
        let DiskInputs { settings, traffic, context, device, .. } = scene;
        let now = scene.interval.now();
        let share = |stream: &Stream<'_>| stream.flow.share_of(traffic.total);
        let least = material(traffic.offline.iter().map(share));
        let may_cap =
            |it: &Stream<'_>| it.direction == Direction::Read || self.withdrawn_at.is_none();
        let mut streams: Vec<_> =
            traffic.offline.iter().filter(|it| share(it) >= least && may_cap(it)).collect();
        outcome.harm |= slow.baseline.is_some();
        if streams.is_empty() || !settings.is_loaded(traffic.offline_share(may_cap)) {
            return;
        }
        let figures = Figures {
            harmed_workload: Some(slow.name.clone()),
            device: Some((*device).into()),
            latency_seconds: Some(slow.latency),
            baseline_seconds: slow.baseline,
            ..Figures::default()
        };
        let uncapped = streams.extract_if(.., |it| self.is_uncapped(scene, it, &figures, outcome));
        let uncapped: Vec<_> = uncapped.map(|stream| stream.sample.workload.id).collect();
        if !uncapped.is_empty() {
            self.escalation.give_up();
        }
        let parts = parts(traffic);
        if streams.iter().all(|stream| self.search.is_at_floor(stream)) {
            // A cap that does not work is no reason to evict its workload.
            let is_blamed = |sample: &Sample| !uncapped.contains(&sample.workload.id);
            let will_last =
                traffic.offline_share(|it| is_blamed(it.sample) && !context.is_leaving(it.sample));
            // A throttle that is only observed cannot show whether it would have been enough.
            if settings.is_loaded(will_last)
                && traffic.busy >= CONGESTED
                && settings.mode == Mode::Enforce
                && !streams.is_empty()
            {
                let blamed =
                    Vec::from_iter(culprits(&parts).into_iter().filter(|it| is_blamed(it.sample)));
                self.escalation.breach(context, (Rule::Disk, figures), &blamed, outcome);
            }
            return;
        }

        let new: Vec<_> = (streams.iter().map(|stream| stream.id()))
            .filter(|id| !self.search.is_announced(*id))
            .collect();
        let level = if slow.baseline.is_some() { search::CUT } else { search::TRIAL };
        self.search.cut(settings, (&streams, traffic), (level, &figures), now);
        if new.iter().any(|(_, direction)| *direction == Direction::Write) {
            self.journal.cap.get_or_insert((
                writes,
                Tally::default(),
                slow.id.1 == Direction::Write,
            ));
        }
        let case = throttling_case(&parts, least, &figures);
        let throttles = new.into_iter().filter_map(|id| self.search.throttle(device, id));
        outcome.notices.extend(throttles.map(|it| Notice::Throttled(it, case.clone())));
        if slow.baseline.is_none() {
            (self.trial, self.tried_at) = (Some(slow), Some(now));
        }
    }

    fn judge_trial(&mut self, scene: &DiskInputs<'_>, outcome: &mut Outcome) {
        let Some(trial) = &self.trial else { return };
        let stream = scene.traffic.online.iter().find(|stream| stream.id() == trial.id);
        let Some(latency) = stream.and_then(|stream| stream.latency) else { return };
        self.baselines.set(trial.id, latency, scene.interval.now());
        if scene.settings.is_slow(trial.latency, latency) {
            self.search.end_trial();
            outcome.harm = true;
        } else {
            self.fail_trial(scene, outcome);
        }
        self.trial = None;
    }

    fn lift_the_needless(&mut self, scene: &DiskInputs<'_>, outcome: &mut Outcome) {
        let DiskInputs { settings, interval, traffic, .. } = scene;
        let now = interval.now();
        if !traffic.online.is_empty() {
            self.online_at = now;
        }
        let needed = |binding_at: Moment| now.since(binding_at.min(self.online_at));
        self.search.learned.retain(|_, it| needed(it.binding_at) < settings.lift_after.0);
        let needless: Vec<_> = (self.search.caps.iter())
            .filter(|(_, cap)| needed(cap.binding_at) >= settings.lift_after.0)
            .map(|(id, _)| *id)
            .collect();
        self.lift(scene, |id| needless.contains(&id), Lift::NeedEnded, outcome);
        if self.tried_at.is_some_and(|at| now.since(at) >= settings.lift_after.0)
            && self.trial.is_some()
        {
            self.fail_trial(scene, outcome);
        }
    }

    fn fail_trial(&mut self, scene: &DiskInputs<'_>, outcome: &mut Outcome) {
        self.search.learned.clear();
        self.lift(scene, |_| true, Lift::NoHelp, outcome);
    }

    fn lift(
        &mut self,
        scene: &DiskInputs<'_>,
        picks: impl Fn(StreamId) -> bool,
        why: Lift,
        outcome: &mut Outcome,
    ) {
        for id in self.search.caps.keys().copied().filter(|id| picks(*id)).collect::<Vec<_>>() {
            let throttle =
                self.search.throttle(scene.device, id).filter(|_| self.search.is_announced(id));
            outcome.notices.extend(throttle.map(|it| Notice::Lifted(it, why)));
            self.search.caps.remove(&id);
        }
        self.journal.cap.take_if(|_| !self.search.limits_writes());
        self.trial.take_if(|_| self.search.is_idle());
    }
}

/// Each offline workload's share of the disk's work.
fn parts<'a>(traffic: &Traffic<'a>) -> Vec<Part<'a>> {
    let mut parts = BTreeMap::new();
    for Stream { sample, flow, .. } in &traffic.offline {
        let part = parts.entry(sample.workload.id).or_insert(Part { sample, amount: 0.0 });
        part.amount += flow.share_of(traffic.total);
    }
    parts.into_values().collect()
}
