use levee_policies::memory::growth::{History, Reading, Size};
use levee_policies::snapshot::{OfflinePolicy, Sample, Snapshot};
use levee_policies::units::Bytes;

use crate::fixtures::{at, id, private, sample};

const LEAST: Bytes = Bytes::mib(8);

/// Ticks for this many seconds. `sizes` gives those of the job `leak` and of the online work.
fn history(seconds: u64, sizes: impl Fn(u64) -> (u64, u64)) -> History {
    let job = |name, size| Sample {
        memory: private(size),
        ..sample(name, Some(OfflinePolicy::default()))
    };
    let mut history = History::default();
    for second in 0..=seconds {
        let (leak, online) = sizes(second);
        let workloads = vec![job("leak", leak), job("steady", 500)];
        let snapshot = Snapshot { at: at(second as f64), workloads, ..Snapshot::default() };
        history.note(&snapshot, Bytes::mib(leak + 500 + online));
    }
    history
}

fn active(name: &str, size: u64) -> Reading {
    let size = Size { footprint: Bytes::mib(size), shared: Bytes::ZERO };
    Reading { id: id(name), size, is_active: true }
}

fn blames_the_leak(history: &History, (leak, online): (u64, u64)) -> bool {
    let readings = [active("leak", leak), active("steady", 500)];
    let culprits = history.culprits(&readings, Bytes::mib(leak + 500 + online), LEAST);
    assert!(!culprits.contains(&id("steady")));
    culprits == [id("leak")]
}

#[test]
fn a_runaway_and_a_slow_leak_are_both_blamed() {
    assert!(blames_the_leak(&history(5, |_| (10, 100)), (200, 100)));
    assert!(blames_the_leak(&history(300, |second| (second / 5, 100)), (60, 100)));
}

#[test]
fn nobody_is_blamed_when_online_work_has_taken_most() {
    assert!(!blames_the_leak(&history(5, |_| (10, 100)), (30, 400)));
}

#[test]
fn nobody_is_blamed_before_the_first_tick() {
    let history = History::default();
    assert!(!blames_the_leak(&history, (900, 100)));
    assert!(!history.is_growing(&active("leak", 900), LEAST));
}

#[test]
fn a_job_born_since_the_last_tick_has_grown_from_nothing() {
    let (history, newborn) = (history(5, |_| (10, 100)), active("newborn", 90));
    assert_eq!(history.culprits(&[newborn], Bytes::mib(700), LEAST), [id("newborn")]);
}

#[test]
fn a_job_that_has_stopped_growing_is_no_grower() {
    let history = history(60, |second| (second.min(10) * 20, 100));
    assert!(!history.is_growing(&active("leak", 200), LEAST));
    assert!(history.is_growing(&active("leak", 220), LEAST));
    assert!(!history.is_growing(&Reading { is_active: false, ..active("leak", 220) }, LEAST));
}

#[test]
fn a_suspect_has_been_far_busier_in_the_kernel_than_any_other() {
    let history = history(5, |_| (10, 100));
    let suspect = |leak, steady| history.suspect(&[(id("leak"), leak), (id("steady"), steady)]);
    assert_eq!(suspect(0.5, 0.1), Some(id("leak")));
    assert_eq!([suspect(0.5, 0.4), suspect(0.001, 0.0)], [None, None]);
}
