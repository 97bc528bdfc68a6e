//! What the contention rules have in common.
//!
//! Each returns, at every step, all the limits that it wants in force. One that it no longer lists
//! is undone, so a throttle cannot outlive its reason.
//!
//! A queue of short jobs does the same harm as one long job, and each would be gone before a rule
//! had judged it. So while a rule needs a limit, every job that begins gets it too. Such a limit is
//! provisional: it is announced once it holds the job back, and dropped if it never does.

use serde::{Deserialize, Serialize};

use crate::decision::{Case, Eviction, Figures, Rule};
use crate::snapshot::{Sample, Workload};

pub use crate::snapshot::Limit;

/// A workload whose part is below this share of the largest part is a bystander.
const MATERIAL: f64 = 0.1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Throttle {
    /// The workload that is limited. For a shared limit, it is the one that did most to cause it.
    pub workload: Workload,
    pub limit: Limit,
}

/// An event for the audit log. Adjustments between a throttle's start and its end are not logged.
#[derive(Clone, Debug)]
pub enum Notice {
    Throttled(Throttle, Case),
    Lifted(Throttle, Lift),
    /// Evictions have not helped, and the rule makes no more.
    NoRelief(Rule, Figures),
    /// The limit has been set, but the workload goes on as if it had not.
    NoEffect(Throttle, Figures),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lift {
    NeedEnded,
    /// The throttle was lifted after its time limit, to find out whether it is still needed.
    Expired,
    /// The throttle was a trial, and online work did no better under it.
    NoHelp,
    MadeItWorse,
}

#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub throttles: Vec<Throttle>,
    /// The limits for each offline workload that starts before the next step.
    pub for_newborns: Vec<Limit>,
    /// The limits that all offline work shares.
    pub shared: Vec<Limit>,
    pub notices: Vec<Notice>,
    pub evictions: Vec<Eviction>,
    /// Whether online work has just been found harmed, which is a DropOff.
    pub harm: bool,
    /// Whether evictions have brought no relief, or a limit does not work. Either calls for a taint.
    pub unrelieved: bool,
}

/// An offline workload's part in a shortage, in whatever unit the rule measures.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub sample: &'a Sample,
    pub amount: f64,
}

/// Returns the smallest part in a shortage at which a workload is a culprit, and not a bystander.
pub(crate) fn material(amounts: impl Iterator<Item = f64>) -> f64 {
    (amounts.fold(0.0, f64::max) * MATERIAL).max(f64::MIN_POSITIVE)
}

/// Returns the parts that are large enough to blame, leaving out the bystanders.
pub(crate) fn culprits<'a>(parts: &[Part<'a>]) -> Vec<Part<'a>> {
    let least = material(parts.iter().map(|part| part.amount));
    parts.iter().filter(|part| part.amount >= least).copied().collect()
}
