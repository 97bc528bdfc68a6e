//! What the CPU, disk and cache rules have in common.
//!
//! Each returns, at every step, all the limits that it wants in force. One that it no longer lists
//! is undone, so a throttle cannot outlive its reason.
//!
//! A queue of short jobs does the same harm as one long job, and each would be gone before a rule
//! had judged it. So while a rule needs a limit, every job that begins gets it too. Such a limit is
//! provisional: it is announced once it holds the job back, and dropped if it never does.

use crate::decision::{Case, Eviction, Figures, Rule};
use crate::snapshot::{Sample, Workload};

pub use crate::snapshot::Limit;

/// A workload whose part is below this share of the largest part is a bystander.
const MATERIAL: f64 = 0.1;

#[derive(Clone, Debug, PartialEq)]
pub struct Throttle {
    pub workload: Workload,
    pub limit: Limit,
}

/// Something for the audit log. The steps between a throttle's start and its end are not.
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
    /// To find out whether it is still needed.
    Expired,
    /// It was a trial, and online work did no better under it.
    NoHelp,
    MadeItWorse,
}

#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub throttles: Vec<Throttle>,
    /// For each offline workload that begins before the next step.
    pub for_newborns: Vec<Limit>,
    pub notices: Vec<Notice>,
    pub evictions: Vec<Eviction>,
    /// Online work has just been found harmed, which is a DropOff.
    pub harm: bool,
    /// Evictions have brought no relief, or a limit does not work. That calls for a taint.
    pub unrelieved: bool,
}

/// An offline workload's part in a shortage, in whatever unit the rule measures.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub sample: &'a Sample,
    pub amount: f64,
}

/// The least amount that is not a bystander's.
pub(crate) fn material(amounts: impl Iterator<Item = f64>) -> f64 {
    (amounts.fold(0.0, f64::max) * MATERIAL).max(f64::MIN_POSITIVE)
}

/// Leaves out the bystanders.
pub(crate) fn culprits<'a>(parts: &[Part<'a>]) -> Vec<Part<'a>> {
    let least = material(parts.iter().map(|part| part.amount));
    parts.iter().filter(|part| part.amount >= least).copied().collect()
}
