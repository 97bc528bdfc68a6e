//! Choosing whom to evict.
//!
//! The problem is to cover a need, in bytes, with the least harm. Candidates are taken by lowest
//! priority, then those whose growth caused the shortage, then most relief for the work that is
//! lost, until the need is covered. Any that the others make unnecessary is then dropped. Online
//! workloads are never looked at.

use std::cmp::Reverse;

use crate::decision::{Considered, Verdict};
use crate::settings::Protect;
use crate::snapshot::{Candidate, OfflinePolicy};
use crate::units::{Bytes, CgroupId};

/// A decision lists no more candidates than this, which bounds an audit record.
pub(crate) const MAX_LISTED: usize = 32;
/// Any eviction costs at least this much, so jobs that have done less are ranked by size alone.
const LEAST_WORK_SECONDS: f64 = 1.0;

/// How much memory evictions must free.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    pub deficit: Bytes,
    /// Evictions that cannot cover the deficit are still worth it if they give back this much.
    pub worthwhile: Bytes,
}

impl Need {
    fn least(self) -> Bytes {
        self.deficit.min(self.worthwhile).max(Bytes(1))
    }
}

/// The unprotected workloads to evict, in order, with no regard to the work that they have done.
/// Empty if evicting would not help.
pub fn ordinary<'a>(all: &'a [Candidate], protect: &Protect, need: Need) -> Vec<&'a Candidate> {
    ordinary_among(all, |_| true, |_| 0.0, protect, need)
}

/// Chooses victims like [`ordinary`], but only among the candidates that `picks` accepts.
/// `work` gives the seconds of work that a candidate has done.
pub(crate) fn ordinary_among<'a>(
    all: &'a [Candidate],
    picks: impl Fn(&Candidate) -> bool,
    work: impl Fn(&Candidate) -> f64,
    protect: &Protect,
    need: Need,
) -> Vec<&'a Candidate> {
    let is_open = |candidate, policy| picks(candidate) && !protect.covers(policy);
    let mut ranked: Vec<_> = measured(all).filter(|(it, policy, _)| is_open(it, policy)).collect();
    ranked.sort_by_cached_key(|(it, policy, relief)| rank(it, policy, *relief, work(it)));
    let all_of_them: Bytes = ranked.iter().map(|(_, _, relief)| *relief).sum();
    if all_of_them < need.least() {
        // An unmeasured workload is evicted only if it is held at the line and nothing else will do.
        return offline(all)
            .filter(|(it, policy)| it.usage.is_none() && it.held && is_open(it, policy))
            .min_by_key(|(it, policy)| (policy.priority, it.workload.id))
            .map(|(candidate, _)| candidate)
            .into_iter()
            .collect();
    }
    let target = if all_of_them >= need.deficit { need.deficit } else { need.least() };

    let mut covered = Bytes::ZERO;
    let mut chosen = Vec::new();
    for (candidate, _, relief) in ranked {
        if covered >= target {
            break;
        }
        covered = covered + relief;
        chosen.push((candidate, relief));
    }
    // Go backwards, so that the most valued victims get the first chance to be spared.
    for index in (0..chosen.len()).rev() {
        if covered - chosen[index].1 >= target {
            covered = covered - chosen.remove(index).1;
        }
    }
    chosen.into_iter().map(|(candidate, _)| candidate).collect()
}

/// A candidate's place in the order of eviction. The lowest goes first.
pub(crate) fn rank(
    candidate: &Candidate,
    policy: &OfflinePolicy,
    relief: Bytes,
    work_seconds: f64,
) -> (bool, i32, bool, Reverse<Bytes>, CgroupId) {
    // Halving moves an often evicted job behind its equals, but not behind small bystanders.
    let Candidate { evicted_often, culprit, workload, .. } = candidate;
    let size = if *evicted_often && !culprit { relief.times(0.5) } else { relief };
    let worth = size.times(1.0 / work_seconds.max(LEAST_WORK_SECONDS));
    (candidate.goes_last(), policy.priority, !culprit, Reverse(worth), workload.id)
}

/// Returns ExtremeKill's victim: the workload that uses most, protected or not, if killing it would help.
pub fn extreme(all: &[Candidate], need: Need) -> Option<&Candidate> {
    measured(all)
        .filter(|(_, policy, relief)| !policy.never_kill && *relief >= need.least())
        .max_by_key(|(candidate, _, relief)| (*relief, candidate.workload.id))
        .map(|(candidate, ..)| candidate)
}

/// Why each candidate was chosen or skipped, the chosen and the largest first.
pub fn explain(all: &[Candidate], protect: &Protect, chosen: &[&Candidate]) -> Vec<Considered> {
    let verdict = |candidate: &Candidate, policy: &OfflinePolicy| {
        if chosen.iter().any(|victim| victim.workload.id == candidate.workload.id) {
            Verdict::Chosen
        } else if policy.never_kill {
            Verdict::NeverKill
        } else if protect.covers(policy) {
            Verdict::Protected
        } else if candidate.usage.is_none() {
            Verdict::Unmeasured
        } else if candidate.goes_last() {
            Verdict::Refused
        } else if chosen.is_empty() {
            Verdict::WouldNotHelp
        } else {
            Verdict::NotNeeded
        }
    };
    let mut listed: Vec<_> = offline(all)
        .map(|(candidate, policy)| Considered {
            name: candidate.workload.name.clone(),
            priority: policy.priority,
            relief_bytes: candidate.relief(),
            share_percent: None,
            verdict: verdict(candidate, policy),
        })
        .collect();
    listed.sort_by_key(|one| (one.verdict != Verdict::Chosen, Reverse(one.relief_bytes)));
    listed.truncate(MAX_LISTED);
    listed
}

/// The offline candidates, with their policy.
pub(crate) fn offline(all: &[Candidate]) -> impl Iterator<Item = (&Candidate, &OfflinePolicy)> {
    all.iter().filter_map(|candidate| Some((candidate, candidate.workload.offline.as_deref()?)))
}

fn measured(all: &[Candidate]) -> impl Iterator<Item = (&Candidate, &OfflinePolicy, Bytes)> {
    offline(all).filter_map(|(candidate, policy)| Some((candidate, policy, candidate.relief()?)))
}
