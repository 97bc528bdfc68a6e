//! Running a recording through a configuration, and comparing the decisions with those recorded.
//!
//! A replay cannot change what the node did: the measurements reflect the recorded decisions. A
//! victim that only the replay chooses counts as gone from then on, as in a dry run.

mod memory;
mod selectors;

use anyhow::Result;
use levee_policies::decision::Eviction;
use levee_policies::engine::{ReflexSummary, TickInput};
use levee_policies::interval::Interval;
use levee_policies::units::Moment;
use serde::Serialize;

use self::selectors::Reclassification;
use super::{Decision, Recording};
use crate::model::config::{Config, Origin, Text};

/// How a decision differs between the recording and the replay.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Change {
    Same,
    Earlier,
    Later,
    Dropped,
    Added,
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub change: Change,
    /// When the decision was recorded. This and `replayed_seconds` count from the incident's first record.
    pub recorded_seconds: Option<f64>,
    pub replayed_seconds: Option<f64>,
    /// The replayed decision, or the recorded one if the replay did not make it.
    #[serde(flatten)]
    pub decision: Decision,
}

impl Comparison {
    pub fn differs(&self) -> bool {
        self.change != Change::Same
    }

    pub(crate) fn count_differing(all: &[Self]) -> usize {
        all.iter().filter(|it| it.differs()).count()
    }

    pub fn seconds(&self) -> f64 {
        self.replayed_seconds.or(self.recorded_seconds).unwrap_or_default()
    }

    pub fn describe(&self) -> String {
        let shift = (self.seconds() - self.recorded_seconds.unwrap_or_default()).abs();
        match self.change {
            Change::Same => "same".into(),
            Change::Earlier => format!("{shift:.3} s earlier"),
            Change::Later => format!("{shift:.3} s later"),
            Change::Dropped => "would not happen".into(),
            Change::Added => "would be new".into(),
        }
    }
}

type Decisions = Vec<(Moment, Decision)>;

/// Replays a recording with the configuration `other`, or with its own if that is `None`.
pub fn replay(recording: &Recording, other: Option<Text>) -> Result<Vec<Comparison>> {
    let configs = Configs::new(recording, other)?;
    let mut replayed = memory::replay(recording, &configs);
    replayed.extend(replay_ticks(recording, &configs));
    let passes = recording.passes().map(|pass| (pass.at, &pass.decisions));
    let ticks = recording.ticks().map(|(_, after, tick)| (after.at, &tick.inputs.decisions));
    let recorded =
        passes.chain(ticks).flat_map(|(at, all)| all.iter().map(move |it| (at, it.clone())));
    Ok(compare(recording, recorded.collect(), replayed))
}

struct Configs {
    recorded: Config,
    other: Config,
    classes: Reclassification,
}

impl Configs {
    /// Builds both configurations. The recorded agent's flags override the other file too, unless
    /// that file changes the memory reserve, which then replaces `--memory-reserve`.
    fn new(recording: &Recording, other: Option<Text>) -> Result<Self> {
        let header = &recording.header;
        let mut origin = header.origin.clone();
        if let Some(text) = other {
            let (old, new) = (origin.text.parse()?, text.parse()?);
            origin.memory_reserve.take_if(|_| {
                new.memory.reserve.is_some() && new.memory.reserve != old.memory.reserve
            });
            origin.text = text;
        }
        let in_effect = |origin: &Origin| {
            anyhow::Ok(
                Config { dry_run: header.dry_run, ..origin.config()? }.in_effect(header.paused),
            )
        };
        let (recorded, other) = (in_effect(&header.origin)?, in_effect(&origin)?);
        let classes = Reclassification::new(recording, &recorded, &other);
        Ok(Self { recorded, other, classes })
    }
}

fn replay_ticks(recording: &Recording, configs: &Configs) -> Decisions {
    let (mut engine, settings) = (recording.start.engine(), &configs.other.rules());
    // `replay_only_victims` are the victims that only the replay has chosen, and that really kept running.
    let (mut decisions, mut replay_only_victims) = (Vec::new(), Vec::new());
    for (before, after, tick) in recording.ticks() {
        let [before, after] = [before, after].map(|it| configs.classes.apply_to_snapshot(it));
        let (Some(interval), recorded) = (Interval::between(&before, &after), &tick.inputs) else {
            continue;
        };
        let mut plans: Vec<_> =
            recorded.events.iter().map(|event| engine.on(settings, event)).collect();

        let (states, scans): (Vec<_>, Vec<_>) = recorded.scans.iter().cloned().unzip();
        let (more_states, inode_scans): (Vec<_>, Vec<_>) =
            recorded.inode_scans.iter().cloned().unzip();
        engine.scratch = states.into_iter().chain(more_states).next().unwrap_or_default();
        let leaving = [&recorded.reflex.leaving[..], &replay_only_victims].concat();
        let input = TickInput {
            interval: &interval,
            snapshot: &after,
            reflex: &ReflexSummary { leaving, ..recorded.reflex.clone() },
            node: recorded.node.as_ref(),
            scans: &scans,
            inode_scans: &inode_scans,
        };
        let mut plan = engine.tick(settings, &input);
        plan.evictions
            .retain(|eviction| !replay_only_victims.contains(&eviction.victim.workload.id));
        let new = plan.evictions.iter().filter(|eviction| is_new(eviction, &recorded.decisions));
        replay_only_victims.extend(new.map(|eviction| eviction.victim.workload.id));
        plans.push(plan);
        let made = plans.iter().flat_map(|plan| Decision::of_plan(plan, settings));
        decisions.extend(made.map(|decision| (after.at, decision)));
    }
    decisions
}

fn is_new(eviction: &Eviction, recorded: &[Decision]) -> bool {
    let decision = Decision::of_eviction(eviction);
    !recorded.iter().any(|it| it.is_like(&decision))
}

/// Pairs each recorded decision with a matching replayed one, at the same moment if possible.
fn compare(
    recording: &Recording,
    mut recorded: Decisions,
    mut replayed: Decisions,
) -> Vec<Comparison> {
    let mut all = Vec::new();
    let mut note = |then: Option<Moment>, now: Option<Moment>, decision| {
        let change = match (then, now) {
            (_, None) => Change::Dropped,
            (None, _) => Change::Added,
            _ if now < then => Change::Earlier,
            _ if now > then => Change::Later,
            _ => Change::Same,
        };
        let [recorded_seconds, replayed_seconds] =
            [then, now].map(|it| it.map(|at| recording.seconds(at)));
        all.push(Comparison { change, recorded_seconds, replayed_seconds, decision });
    };
    for is_exact in [true, false] {
        recorded.retain(|(then, old)| {
            let fits =
                |(now, new): &(Moment, Decision)| new.is_like(old) && (now == then || !is_exact);
            let found = replayed.iter().position(fits).map(|index| replayed.remove(index));
            found.map(|(now, new)| note(Some(*then), Some(now), new)).is_none()
        });
    }
    recorded.into_iter().for_each(|(at, decision)| note(Some(at), None, decision));
    replayed.into_iter().for_each(|(at, decision)| note(None, Some(at), decision));
    all.sort_by(|a, b| a.seconds().total_cmp(&b.seconds()));
    all
}
