//! Explaining a limit that all offline work shares.

use crate::decision::{Case, Figures};
use crate::eviction::throttling_case;
use crate::interval::{Interval, Pair};
use crate::snapshot::Workload;
use crate::throttle::{Part, material};

/// Returns the offline workloads that have any part in a shortage.
pub(super) fn offline_parts<'a>(
    interval: &Interval<'a>,
    amount: impl Fn(&Pair<'_>) -> Option<f64>,
) -> Vec<Part<'a>> {
    let part = |pair: &Pair<'a>| Some(Part { sample: pair.after, amount: amount(pair)? });
    interval.offline().filter_map(part).filter(|part| part.amount > 0.0).collect()
}

/// Returns the workload with the largest part, and the grounds for a limit.
pub(super) fn blame(parts: &[Part<'_>], figures: &Figures) -> Option<(Workload, Case)> {
    let largest = parts.iter().max_by(|a, b| a.amount.total_cmp(&b.amount))?;
    let least = material(parts.iter().map(|part| part.amount));
    Some((largest.sample.workload.clone(), throttling_case(parts, least, figures)))
}
