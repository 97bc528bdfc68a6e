use levee_policies::decision::Rule;
use levee_policies::eviction::victims::{self, Need};
use levee_policies::memory::growth::{History, Reading, Size};
use levee_policies::memory::ranking::{Choice, Entrant, Ranking, Reach, Verdict};
use levee_policies::settings::Protect;
use levee_policies::snapshot::{Candidate, OfflinePolicy, Sample, Snapshot};
use levee_policies::units::{Bytes, CgroupId};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::Config;

use crate::fixtures::{at, id, priority, private, protected, sample, seeded};

fn job(number: usize, size: u64, policy: OfflinePolicy) -> Sample {
    Sample { memory: private(size), ..sample(&format!("job-{number}"), Some(policy)) }
}

fn crowd(count: usize, size: u64) -> Vec<Sample> {
    (0..count).map(|number| job(number, size, priority(0))).collect()
}

fn rank(samples: &[Sample], history: &History) -> Ranking {
    let entrant =
        |sample| Entrant { sample, work_seconds: 0.0, evicted_often: false, refused: false };
    Ranking::of(samples.iter().map(entrant), history, &Protect::default())
}

fn listed(ranking: &Ranking, need: u64) -> Vec<CgroupId> {
    let mut ids = ranking.shortlist(Bytes::mib(need), |_| true).workloads;
    ids.sort_unstable();
    ids.dedup();
    ids
}

fn history(snapshots: [&[Sample]; 2]) -> History {
    let mut history = History::default();
    for (second, workloads) in snapshots.into_iter().enumerate() {
        let (at, workloads) = (at(second as f64), workloads.to_vec());
        history.note(&Snapshot { at, workloads, ..Snapshot::default() }, Bytes::ZERO);
    }
    history
}

proptest! {
    #![proptest_config(Config { cases: 200, ..seeded() })]

    #[test]
    fn a_shortlist_leads_to_the_same_victims_as_the_whole_list(
        jobs in vec((1..200_u64, 0..3_i32, any::<bool>()), 65..400),
        deficit in 1..3000_u64,
    ) {
        let describe = |(number, (size, rank, is_protected))| {
            job(number, size, if is_protected { protected() } else { priority(rank) })
        };
        let samples = Vec::from_iter(jobs.into_iter().enumerate().map(describe));
        let ids = listed(&rank(&samples, &History::default()), deficit);
        let all = Vec::from_iter(samples.iter().map(Candidate::of));
        let few = Vec::from_iter(all.iter().filter(|it| ids.contains(&it.workload.id)).cloned());

        let need = Need { deficit: Bytes::mib(deficit), worthwhile: Bytes::mib(30) };
        let protect = Protect::default();
        prop_assert_eq!(
            victims::ordinary(&few, &protect, need),
            victims::ordinary(&all, &protect, need)
        );
        let size = |all| victims::extreme(all, need).map(Candidate::relief);
        prop_assert_eq!(size(&few), size(&all));
    }
}

#[test]
fn a_shortlist_is_as_short_among_thousands_and_reaches_past_jobs_that_have_gone() {
    let ranking = rank(&crowd(3000, 10), &History::default());
    let first = listed(&ranking, 5);
    assert!(first.len() <= 24, "{}", first.len());
    assert_eq!(ranking.rest(&first).unprotected, Bytes::mib(10 * (3000 - first.len() as u64)));

    let second = ranking.shortlist(Bytes::mib(5), |id| !first.contains(&id));
    assert_eq!(second.workloads.iter().filter(|id| !first.contains(id)).count(), 16);
    assert_eq!(second.reach, Reach::Covers(Bytes::mib(160)));
    let only_protected = Vec::from_iter((0..100).map(|number| job(number, 10, protected())));
    let ranking = rank(&only_protected, &History::default());
    assert_eq!(ranking.shortlist(Bytes::mib(5), |_| true).reach, Reach::ToTheEnd);
}

#[test]
fn a_choice_is_made_again_if_an_unlisted_job_could_have_changed_it() {
    let verdict = |rule, needed, reach| {
        Choice { rule: Some(rule), needed: Bytes::mib(needed), gives_up: false }.verdict(reach)
    };
    let few = Reach::Covers(Bytes::mib(64));

    assert_eq!(verdict(Rule::Reserve, 64, few), Verdict::Stands);
    assert_eq!(verdict(Rule::Slope, 200, few), Verdict::ListMore(Bytes::mib(200)));
    assert_eq!(verdict(Rule::Slope, 200, Reach::ToTheEnd), Verdict::Stands);
    for reach in [few, Reach::ToTheEnd] {
        assert_eq!(verdict(Rule::ExtremeKill, 1, reach), Verdict::ListAll);
        assert_eq!(verdict(Rule::Suspect, 1, reach), Verdict::ListAll);
        let nobody = Choice { rule: None, needed: Bytes::mib(1), gives_up: true };
        assert_eq!(nobody.verdict(reach), Verdict::ListAll);
    }
}

#[test]
fn a_small_grower_and_a_job_that_is_busy_in_the_kernel_are_listed_whatever_their_rank() {
    let mut before = crowd(500, 100);
    (before[7], before[8]) = (job(7, 1, priority(9)), job(8, 1, priority(9)));
    let mut after = before.clone();
    after[7].memory = private(20);
    after[8].cpu.iter_mut().for_each(|cpu| cpu.kernel_seconds = 0.5);

    let ids = listed(&rank(&after, &history([&before, &after])), 5);

    assert!(ids.contains(&id("job-7")) && ids.contains(&id("job-8")));
}

#[test]
fn the_growth_of_unlisted_jobs_counts_as_offline_growth() {
    let (before, after) = (crowd(500, 10), crowd(500, 30));
    let history = history([&before, &after]);
    let ranking = rank(&after, &history);
    let ids = listed(&ranking, 5);
    let size = Size { footprint: Bytes::mib(30), shared: Bytes::ZERO };
    let readings = Vec::from_iter(ids.iter().map(|id| Reading { id: *id, size, is_active: true }));
    let (pinned, least) = (Bytes::mib(500 * 20), Bytes::mib(8));

    assert_eq!(history.culprits(&readings, pinned, least), [], "a service seems to have grown");
    assert_eq!(history.culprits_among(&readings, ranking.rest(&ids).growth, pinned, least), ids);
}
