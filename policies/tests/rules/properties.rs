//! What must hold of the memory rules for any workloads and any run of readings.

use levee_policies::decision::{Rule, Verdict};
use levee_policies::eviction::ledger::Pending;
use levee_policies::eviction::victims::{self, Need};
use levee_policies::memory::Brake;
use levee_policies::settings::Protect;
use levee_policies::snapshot::{Candidate, OfflinePolicy, Usage};
use levee_policies::units::Bytes;
use proptest::bool::weighted;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

use crate::fixtures::{Line, seeded, workload};

prop_compose! {
    pub fn policy()(priority in -2..3, protected in weighted(0.2), never_kill in weighted(0.1)) -> OfflinePolicy {
        OfflinePolicy { priority, protected, never_kill, ..OfflinePolicy::default() }
    }
}

prop_compose! {
    fn usage()(private in 0..400_u64, shared in 0..100_u64, mapped in 0..100_u64) -> Usage {
        Usage {
            private_bytes: Bytes::mib(private),
            shared_bytes: Bytes::mib(shared),
            shared_mapped_bytes: Bytes::mib(mapped.min(shared)),
        }
    }
}

/// Online workloads are named `online-N`. They have every mark that could draw suspicion.
fn candidates() -> impl Strategy<Value = Vec<Candidate>> {
    let one = (option::weighted(0.7, policy()), option::weighted(0.9, usage()), any::<[bool; 5]>());
    vec(one, 0..12).prop_map(|all| {
        let build =
            |(index, (policy, usage, flags)): (usize, (Option<OfflinePolicy>, _, [bool; 5]))| {
                let class = if policy.is_some() { "offline" } else { "online" };
                let [growing, held, overrunning, evicted_often, refused] = flags;
                let workload = workload(&format!("{class}-{index}"), policy);
                Candidate {
                    workload,
                    usage,
                    growing,
                    held,
                    overrunning,
                    evicted_often,
                    refused,
                    culprit: held,
                }
            };
        all.into_iter().enumerate().map(build).collect()
    })
}

fn relief<'a>(candidates: impl IntoIterator<Item = &'a Candidate>) -> Bytes {
    candidates.into_iter().filter_map(Candidate::relief).sum()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_decision_names_online_work_or_breaks_a_protection(
        jobs in candidates(),
        polling in any::<bool>(),
        readings in vec((0..700_u64, 0..3_u64, any::<bool>(), weighted(0.1)), 1..12),
    ) {
        let mut line = Line::over(jobs);
        line.brake = if polling { Brake::None } else { line.brake };
        for (step, (available, dying, overrun, stranded)) in readings.into_iter().enumerate() {
            line.pending =
                Pending { returning: Bytes::mib(50 * dying), dying: dying as usize, ..line.pending };
            (line.overrun_limit, line.stranded) = (overrun.then_some(Bytes::mib(32)), stranded);

            let outcome = line.step(available, step as f64 * 0.2);

            let cases = outcome.evictions.iter().map(|it| &*it.case).chain(&outcome.report);
            for listed in cases.flat_map(|case| &case.candidates) {
                prop_assert!(listed.name.as_str().starts_with("offline"));
            }
            for eviction in &outcome.evictions {
                let victim = &eviction.victim.workload;
                let policy = victim.offline.as_ref().expect("the victim is online");
                prop_assert!(!policy.never_kill);
                prop_assert!(!policy.protected || eviction.rule == Rule::ExtremeKill);
                prop_assert!(eviction.rule != Rule::ExtremeKill || outcome.evictions.len() == 1);
                let mut listed = eviction.case.candidates.iter();
                prop_assert!(listed.any(|it| it.name == victim.name && it.verdict == Verdict::Chosen));
            }
        }
    }

    #[test]
    fn no_victim_is_unnecessary(all in candidates(), deficit in 1..1500_u64) {
        let (protect, deficit) = (Protect::default(), Bytes::mib(deficit));
        let need = Need { deficit, worthwhile: Bytes::mib(75) };
        let is_open = |it: &&Candidate| it.workload.offline.as_ref().is_some_and(|it| !protect.covers(it));
        let possible = relief(all.iter().filter(is_open));

        let chosen = victims::ordinary(&all, &protect, need);

        let goal = if possible >= deficit { deficit } else { need.worthwhile.min(deficit) };
        let given = relief(chosen.iter().copied());
        if possible < goal {
            prop_assert!(chosen.len() <= 1 && chosen.iter().all(|it| it.usage.is_none() && it.held));
        } else {
            prop_assert!(given >= goal);
            prop_assert!(chosen.iter().all(|it| given - relief([*it]) < goal));
        }
    }

    #[test]
    fn nothing_is_evicted_above_the_line_while_growth_can_be_held(
        jobs in candidates(),
        readings in vec(301..2000_u64, 1..12),
    ) {
        let mut line = Line::over(jobs);
        for (step, available) in readings.into_iter().enumerate() {
            prop_assert!(line.step(available, step as f64 * 0.05).evictions.is_empty());
        }
    }

    #[test]
    fn the_order_of_the_roster_changes_nothing(all in candidates(), deficit in 1..1500_u64) {
        let need = Need { deficit: Bytes::mib(deficit), worthwhile: Bytes::mib(75) };
        let reversed: Vec<_> = all.iter().rev().cloned().collect();
        let protect = Protect::default();
        prop_assert_eq!(victims::ordinary(&all, &protect, need), victims::ordinary(&reversed, &protect, need));
    }
}
