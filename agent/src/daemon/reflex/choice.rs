//! Running the memory rule until its choice rests on figures that can be trusted.

use levee_policies::memory::ranking::{Choice, Verdict};
use levee_policies::memory::{self, Outcome};

use super::candidates::{Measured, OfflineWork, Shortage};
use super::pass::MemoryGuard;
use super::shortlist::Breadth;
use crate::record::flight::Pass;

impl MemoryGuard {
    /// Runs the memory rule. Returns its new state, its outcome, and the workloads that were
    /// measured for it. `at_hand` are the workloads, if this pass has measured them already.
    pub(super) fn run_memory_rule(
        &mut self,
        shortage: &Shortage<'_>,
        pass: Pass,
        mut at_hand: Option<OfflineWork>,
    ) -> (memory::State, Outcome, Vec<Measured>) {
        let (settings, protect) = (self.settings.clone(), self.protect.clone());
        let expected = pass.pool.headroom() + pass.pending.returning - pass.alerts.lead;
        let mut breadth = Breadth::Shortlist { need: expected.deficit(), wanted: &[] };
        let worthwhile = settings.min_relief.of(pass.pool.reserve_bytes);
        let mut has_listed_more = false;
        loop {
            let (mut state, mut offline, mut seen) = (pass.state.clone(), None, None);
            let investigate = || {
                let measure = || self.measure_offline(shortage.pool_state, breadth, pass.at);
                let offline = offline.insert(at_hand.take().unwrap_or_else(measure));
                seen.insert(self.describe(offline, shortage)).clone()
            };
            let input = pass.input(&settings, &protect);
            let outcome = memory::step_with(&mut state, &input, pass.alerts, investigate, pass.at);
            let (measured, unlisted) =
                offline.map(|it| (it.measured, it.unlisted)).unwrap_or_default();
            let is_victim = |it: &&Measured| {
                let id = it.member.workload.id;
                outcome.evictions.iter().any(|eviction| eviction.victim.workload.id == id)
            };
            let first = outcome.evictions.first();
            let choice = Choice {
                rule: first.map(|eviction| eviction.rule),
                needed: first.and_then(|it| it.case.figures.needed_bytes).unwrap_or(worthwhile),
                gives_up: state.has_lowered_line_below(&pass.state),
            };
            let verdict = unlisted.map_or(Verdict::Stands, |it| choice.verdict(it.reach));
            if let Verdict::ListMore(need) = verdict
                && !has_listed_more
            {
                (breadth, has_listed_more) = (Breadth::Shortlist { need, wanted: &[] }, true);
            } else if verdict != Verdict::Stands {
                breadth = Breadth::All;
            } else if measured.iter().filter(is_victim).any(Measured::has_shrunk) {
                measured.iter().for_each(|it| self.usage_cache.forget(it.member.workload.id));
            } else {
                let (candidates, evidence) = seen.unzip();
                let pass = Pass { candidates, evidence: evidence.unwrap_or_default(), ..pass };
                self.link.record(pass, &outcome);
                return (state, outcome, measured);
            }
        }
    }
}
