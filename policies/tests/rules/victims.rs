use levee_policies::eviction::victims::{Need, ordinary};
use levee_policies::settings::{Protect, ProtectedQueue};
use levee_policies::snapshot::{Candidate, OfflinePolicy, Usage};
use levee_policies::units::Bytes;

use crate::fixtures::{job, job_with, priority, protected};

fn chosen(all: &[Candidate], deficit: u64) -> Vec<&str> {
    let need = Need { deficit: Bytes::mib(deficit), worthwhile: Bytes::mib(75) };
    ordinary(all, &Protect::default(), need).iter().map(|it| it.workload.name.as_str()).collect()
}

#[test]
fn takes_the_lowest_priority_then_the_largest() {
    let all = [job("small", 50), job("large", 100), job_with("cheap", 30, priority(-1))];
    assert_eq!(chosen(&all, 20), ["cheap"]);
    assert_eq!(chosen(&all, 120), ["cheap", "large"]);
    assert_eq!(chosen(&all, 170), ["cheap", "large", "small"]);
}

#[test]
fn drops_a_victim_that_the_others_make_unnecessary() {
    assert_eq!(chosen(&[job_with("cheap", 30, priority(-1)), job("large", 100)], 90), ["large"]);
}

#[test]
fn evicts_short_of_the_deficit_only_for_worthwhile_relief() {
    assert!(chosen(&[job("a", 10), job("b", 10)], 200).is_empty());
    assert_eq!(chosen(&[job("large", 100), job("small", 10)], 200), ["large"]);
}

#[test]
fn a_job_evicted_often_moves_behind_its_equals_but_not_behind_bystanders() {
    let unlucky = Candidate { evicted_often: true, ..job("unlucky", 100) };
    assert_eq!(chosen(&[unlucky.clone(), job("equal", 90)], 5), ["equal"]);
    assert_eq!(chosen(&[unlucky, job("bystander", 10)], 5), ["unlucky"]);
}

#[test]
fn files_on_tmpfs_count_only_against_a_workload_that_is_still_growing() {
    let usage = Some(Usage { shared_bytes: Bytes::mib(500), ..Usage::default() });
    let filler = |growing| Candidate { usage, growing, ..job("filler", 0) };
    assert_eq!(chosen(&[filler(false), job("other", 10)], 5), ["other"]);
    assert_eq!(chosen(&[filler(true), job("other", 10)], 5), ["filler"]);
}

#[test]
fn an_unmeasured_workload_goes_only_when_held_and_nothing_else_will_do() {
    let unknown = |held| Candidate { usage: None, held, ..job_with("unknown", 0, priority(-9)) };
    assert_eq!(chosen(&[unknown(true), job("measured", 50)], 5), ["measured"]);
    assert_eq!(chosen(&[unknown(true)], 5), ["unknown"]);
    assert!(chosen(&[unknown(false)], 5).is_empty());
}

#[test]
fn each_kind_of_protection_covers_what_it_says() {
    let queue = |name: &str, min_priority| ProtectedQueue { name: name.into(), min_priority };
    let protect = Protect {
        min_priority: Some(100),
        queue: vec![queue("whole", None), queue("part", Some(5)), queue("root.etl.daily", None)],
    };
    let queued = |name: &str, level| OfflinePolicy { queue: Some(name.into()), ..priority(level) };
    for (policy, covered) in [
        (protected(), true),
        (priority(100), true),
        (priority(99), false),
        (queued("whole", -3), true),
        (queued("part", 5), true),
        (queued("part", 4), false),
        (queued("other", 5), false),
        (queued("root.whole.nested", 0), true),
        (queued("root.wholesale", 0), false),
        (queued("root.users.bob.whole", 0), false),
        (queued("daily", 0), true),
        (queued("root.etl.hourly", 0), false),
        (queued("root.web.daily", 0), false),
    ] {
        assert_eq!(protect.covers(&policy), covered, "{policy:?}");
    }
}

#[test]
fn a_refusal_moves_a_workload_behind_all_others_unless_it_is_the_allocator() {
    let refused =
        |culprit| Candidate { refused: true, culprit, ..job_with("refused", 900, priority(-9)) };
    assert_eq!(chosen(&[refused(false), job("other", 50)], 5), ["other"]);
    assert_eq!(chosen(&[refused(false), job("other", 50)], 500), ["refused"]);
    assert_eq!(chosen(&[refused(true), job("other", 50)], 5), ["refused"]);
}
