//! The record of each kind of decision.

use std::time::Duration;

use levee_policies::contention::describe_harm;
use levee_policies::decision::{Case, Eviction, Figures, Rule};
use levee_policies::engine::OfferChange;
use levee_policies::eviction;
use levee_policies::settings::Mode;
use levee_policies::snapshot::{Limit, Workload};
use levee_policies::taints::{Taint, TaintChange, TaintDecision};
use levee_policies::throttle::{Lift, Notice, Throttle};
use levee_policies::units::{Bytes, Name};

use super::grounds::{reason, standing};
use super::{Action, Record};
use crate::model::audit::Undone;

impl Record {
    pub fn of_eviction(eviction: &Eviction, reaction: Option<Duration>) -> Self {
        let Eviction { victim, rule, mode, grace, case } = eviction;
        let dry_run = *mode != Mode::Enforce;
        let verb = if dry_run { "would have evicted" } else { "evicted" };
        let size = victim.relief().map_or("size unknown".into(), |bytes| bytes.to_string());
        let grace = if grace.is_zero() {
            String::new()
        } else {
            format!(", with {} to exit", humantime::format_duration(*grace))
        };
        let why = reason(*rule, &case.figures);
        let summary = format!("{verb} {} ({size}{grace}): {why}", victim.workload.name);
        let action = if rule.is_extreme() { Action::ExtremeKill } else { Action::Evict };
        Self {
            dry_run,
            risky: rule.is_risky(),
            rule: Some(rule.to_string()),
            workload: Some(victim.workload.name.clone()),
            job: Some(victim.workload.job().clone()),
            reaction_seconds: reaction.map(|time| time.as_secs_f64()),
            ..Self::new(action, summary).on(case)
        }
    }

    pub fn of_no_relief(case: &Case, mode: Mode) -> Self {
        let summary = format!(
            "{}, and no eviction would help, so held work is resumed",
            standing(&case.figures)
        );
        Self {
            dry_run: mode != Mode::Enforce,
            rule: Some(Rule::Reserve.to_string()),
            ..Self::new(Action::NoRelief, summary).on(case)
        }
    }

    pub fn of_over_budget(eviction: &Eviction, settings: &eviction::Settings) -> Self {
        let summary = format!(
            "spared {}, as the budget of {} eviction(s) in {} is used up: {}",
            eviction.victim.workload.name,
            settings.budget,
            settings.budget_period,
            reason(eviction.rule, &eviction.case.figures)
        );
        Self { action: Action::OverBudget, summary, ..Self::of_eviction(eviction, None) }
    }

    /// Records that a platform has refused an eviction. `why` is in the platform's words.
    pub fn of_platform_refusal(eviction: &Eviction, why: &str) -> Self {
        let summary = format!(
            "spared {}, as its platform refused the eviction ({}): {}",
            eviction.victim.workload.name,
            Name::new(why),
            reason(eviction.rule, &eviction.case.figures)
        );
        Self { action: Action::Refused, summary, risky: false, ..Self::of_eviction(eviction, None) }
    }

    pub fn of_override(workload: Name, why: &str) -> Self {
        let summary = format!(
            "removed {workload} in a memory emergency, although its platform refused ({})",
            Name::new(why)
        );
        Self { risky: true, workload: Some(workload), ..Self::new(Action::Override, summary) }
    }

    pub fn of_blame(workload: &Workload, why: &str) -> Self {
        let summary =
            format!("the eviction of {} may count as a failure: {}", workload.name, Name::new(why));
        let (job, workload) = (Some(workload.job().clone()), Some(workload.name.clone()));
        Self { workload, job, ..Self::new(Action::Blamed, summary) }
    }

    pub fn of_notice(notice: &Notice, mode: Mode) -> Self {
        let dry_run = mode != Mode::Enforce;
        let mood = if dry_run { "would have " } else { "" };
        let about = |Throttle { workload, limit }: &Throttle, record: Self| Self {
            dry_run,
            rule: Some(limit.kind().into()),
            workload: Some(workload.name.clone()),
            job: Some(workload.job().clone()),
            figures: Figures { limit: Some(limit.clone()), ..record.figures },
            ..record
        };
        match notice {
            Notice::Throttled(it, case) => {
                let why = describe_harm(&case.figures);
                let since = if case.figures.inherited.is_some() {
                    " from its start, because earlier jobs had needed a limit"
                } else {
                    ""
                };
                let summary =
                    format!("{mood}limited {} to {}{since}: {why}", subject(it), it.limit);
                about(it, Self::new(Action::Throttle, summary).on(case))
            }
            Notice::Lifted(it, lift) => {
                let why = match lift {
                    Lift::NeedEnded => "it is no longer needed",
                    Lift::Expired => "it has expired, and is set again if the harm returns",
                    Lift::NoHelp => "online work did no better under it",
                    Lift::MadeItWorse => {
                        "it delays online writes, as happens when both share a filesystem's journal"
                    }
                };
                let summary =
                    format!("{mood}lifted the limit of {} on {}: {why}", it.limit, subject(it));
                // The network allowance stays in force when nothing reaches it.
                let summary = match it.limit {
                    Limit::Network(_) => {
                        format!("offline work no longer reaches its allowance of {}", it.limit)
                    }
                    _ => summary,
                };
                about(it, Self::new(Action::Unthrottle, summary))
            }
            Notice::NoEffect(it, figures) => {
                let (name, why) = (subject(it), describe_harm(figures));
                let summary =
                    format!("the limit of {} has no effect on {name}, and {why}", it.limit);
                about(
                    it,
                    Self { figures: figures.clone(), ..Self::new(Action::NotThrottled, summary) },
                )
            }
            Notice::NoRelief(rule, figures) => {
                let record = Self::new(Action::NoRelief, reason(Rule::StopAll, figures));
                Self { rule: Some(rule.to_string()), figures: figures.clone(), ..record }
            }
        }
    }

    /// Records that a throttle which a rule has asked for could not be set.
    pub fn of_failed_throttle(throttle: &Throttle, case: &Case, why: &str) -> Self {
        let summary = format!(
            "could not limit {} to {} ({why}): {}",
            subject(throttle),
            throttle.limit,
            describe_harm(&case.figures)
        );
        let made =
            Self::of_notice(&Notice::Throttled(throttle.clone(), case.clone()), Mode::Enforce);
        Self { action: Action::NotThrottled, summary, ..made }
    }

    pub fn of_left_behind(workload: &Workload, left: Bytes, is_surprise: bool) -> Self {
        let why = match is_surprise {
            true => "it should have been freed, so another process must still be using it",
            false => "files on a tmpfs and shared memory segments outlive a job",
        };
        Self {
            workload: Some(workload.name.clone()),
            job: Some(workload.job().clone()),
            figures: Figures { left_bytes: Some(left), ..Figures::default() },
            ..Self::new(
                Action::LeftBehind,
                format!("{left} of the memory of {} has not come back: {why}", workload.name),
            )
        }
    }

    pub(crate) fn of_offer(OfferChange { old, new, is_tainted, mode }: &OfferChange) -> Self {
        let taint = if *is_tainted { ", and the node is tainted" } else { "" };
        let summary = format!(
            "the offer to batch work went from {} to {}: {}{taint}",
            old.offered,
            new.offered,
            new.grounds()
        );
        let (dry_run, rule) = (*mode != Mode::Enforce, Some(new.model.to_string()));
        Self { dry_run, rule, ..Self::new(Action::Capacity, summary) }
    }

    pub fn of_taint(taint: Taint, action: Action, why: &str, dry_run: bool) -> Self {
        let mood = if dry_run { "would be " } else { "" };
        let verb = if action == Action::Taint { "set" } else { "cleared" };
        let summary = format!("the {taint} taint {mood}{verb}: {why}");
        Self { dry_run, rule: Some(taint.to_string()), ..Self::new(action, summary) }
    }

    pub(crate) fn of_taint_decision(decision: &TaintDecision) -> Self {
        let (action, why) = match decision.change {
            TaintChange::Set(cause) => (Action::Taint, cause.to_string()),
            TaintChange::Clear(reason) => (Action::Untaint, reason.to_string()),
        };
        Self::of_taint(decision.taint, action, &why, decision.is_observed)
    }

    /// A drain has finished, and `words` are the command that the operator has set for then.
    pub(crate) fn of_stop_command(words: &[String], mode: Mode) -> Self {
        let dry_run = mode != Mode::Enforce;
        let summary = match dry_run {
            true => format!("would have run {words:?}"),
            false => format!("no offline work is left, so {words:?} was started"),
        };
        Self { dry_run, ..Self::new(Action::StopCommand, summary) }
    }

    pub fn of_pause(paused: bool) -> Self {
        match paused {
            true => Self::new(
                Action::Pause,
                "an operator paused every hold, throttle and eviction".into(),
            ),
            false => Self::new(Action::Resume, "an operator ended the pause".into()),
        }
    }

    /// Returns `None` if there was nothing to undo.
    pub fn of_undo(undone: Undone) -> Option<Self> {
        let Undone { processes, throttles } = undone;
        let summary = format!(
            "resumed {processes} process(es) and lifted {throttles} throttle(s) that an agent had left"
        );
        (undone != Undone::default()).then(|| Self::new(Action::Undo, summary))
    }

    fn on(self, case: &Case) -> Self {
        Self { figures: case.figures.clone(), candidates: case.candidates.clone(), ..self }
    }
}

/// Names the work that a throttle applies to.
fn subject(Throttle { workload, limit }: &Throttle) -> String {
    match limit.is_shared() {
        true => format!("all offline work (mostly {})", workload.name),
        false => workload.name.to_string(),
    }
}
