//! Putting decisions into words.

use std::time::Duration;

use levee_policies::decision::{Case, Eviction, Figures, Rule};
use levee_policies::drop_off::Cause;
use levee_policies::settings::Mode;
use levee_policies::snapshot::Pool;
use levee_policies::units::Bytes;

use super::{Action, Record};
use crate::reflex::PoolStatus;

impl Record {
    pub fn of_eviction(eviction: &Eviction, reaction: Option<Duration>) -> Self {
        let Eviction { victim, rule, mode, case } = eviction;
        let dry_run = *mode != Mode::Enforce;
        let verb = if dry_run { "would have ended" } else { "ended" };
        let size = victim.relief().map_or("size unknown".into(), |bytes| bytes.to_string());
        let summary =
            format!("{verb} {} ({size}): {}", victim.workload.name, reason(*rule, &case.figures));
        let action = if rule.is_extreme() { Action::ExtremeKill } else { Action::Evict };
        Self {
            dry_run,
            risky: rule.is_extreme(),
            rule: Some(rule.to_string()),
            workload: Some(victim.workload.name.clone()),
            job: Some(victim.workload.job().clone()),
            reaction_seconds: reaction.map(|time| time.as_secs_f64()),
            ..Self::new(action, summary).on(case)
        }
    }

    pub fn of_no_relief(case: &Case) -> Self {
        let summary =
            format!("{}, and no eviction would help; held work goes on", standing(&case.figures));
        Self {
            rule: Some(Rule::Reserve.to_string()),
            ..Self::new(Action::NoRelief, summary).on(case)
        }
    }

    pub fn of_drop_off(PoolStatus { pool, outlook, .. }: &PoolStatus) -> Self {
        let falling = outlook.falling_bytes_per_second;
        let why = match outlook.drop_off {
            None => "memory is no longer short".into(),
            Some(Cause::Reserve) => "the reserve is reached".into(),
            Some(Cause::HighUse) => format!("{} of memory is in use", pool.used()),
            Some(Cause::Slope) => format!(
                "at {falling} a second the reserve is {:.1} s away",
                outlook.seconds_left.unwrap_or_default()
            ),
        };
        let action =
            if outlook.drop_off.is_some() { Action::DropOff } else { Action::DropOffEnded };
        let figures = Figures {
            pool: Some(pool.clone()),
            falling_bytes_per_second: Some(falling),
            ..Figures::default()
        };
        Self {
            rule: outlook.drop_off.map(|cause| cause.to_string()),
            figures,
            ..Self::new(action, format!("{why}: {}", describe(pool)))
        }
    }

    pub fn of_undo(resumed: usize) -> Self {
        Self::new(
            Action::Undo,
            format!("resumed {resumed} process(es) that an agent had left stopped"),
        )
    }

    fn on(self, case: &Case) -> Self {
        Self { figures: case.figures.clone(), candidates: case.candidates.clone(), ..self }
    }
}

fn reason(rule: Rule, figures: &Figures) -> String {
    let standing = standing(figures);
    match rule {
        Rule::Reserve => standing,
        Rule::Slope => format!(
            "{standing}, falling by {} a second with nothing to hold it",
            figures.falling_bytes_per_second.unwrap_or_default()
        ),
        Rule::Stall => format!(
            "it grew while {} spent {} of its time stalled on memory",
            figures.stalled_workload.as_ref().map_or("online work", |name| name.as_str()),
            figures.stalled_percent.unwrap_or_default()
        ),
        Rule::Overrun => format!("it went on allocating while held, and {standing}"),
        Rule::ExtremeKill => format!("{standing}, and ending unprotected work would not help"),
        Rule::LastResort => format!(
            "it went on allocating while held, so the probe killed it {} past the line",
            figures.needed_bytes.unwrap_or_default()
        ),
    }
}

fn standing(figures: &Figures) -> String {
    let mut text = figures.pool.as_ref().map(describe).unwrap_or_default();
    if let Some(returning) = figures.returning_bytes.filter(|bytes| *bytes > Bytes::ZERO) {
        text += &format!(", with {returning} to come from earlier victims");
    }
    text
}

fn describe(pool: &Pool) -> String {
    let Pool { name, available_bytes, reserve_bytes, .. } = pool;
    format!("{name} has {available_bytes} available against a reserve of {reserve_bytes}")
}
