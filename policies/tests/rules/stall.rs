use std::sync::Arc;

use levee_policies::memory::stall::{State, step};
use levee_policies::settings::{Memory, Protect};
use levee_policies::snapshot::{OfflinePolicy, Sample, Signals, Snapshot};
use levee_policies::units::Bytes;

use crate::fixtures::{at, private, sample};

/// How much each figure rises in a second.
#[derive(Clone, Copy)]
struct Rates {
    stalled: f64,
    /// The service stalls in one second of this many.
    every: u64,
    limit_hits: u64,
    reclaim: u64,
    growth: u64,
}

const SHORTAGE: Rates = Rates { stalled: 0.5, every: 1, limit_hits: 0, reclaim: 1000, growth: 20 };

fn snapshot(rates: Rates, time: u64) -> Snapshot {
    let stalled_seconds = Some(rates.stalled * (time / rates.every) as f64);
    let offline = |name, size| Sample {
        memory: private(size),
        ..sample(name, Some(OfflinePolicy::default()))
    };
    let service = Sample {
        memory: private(100 * time),
        limit_hits: Some(rates.limit_hits * time),
        signals: Signals { stalled_seconds, ..Signals::default() },
        ..sample("service", None)
    };
    Snapshot {
        at: at(time as f64),
        node_reclaim: Some(rates.reclaim * time),
        workloads: vec![service, offline("idler", 900), offline("grower", rates.growth * time)],
        ..Snapshot::default()
    }
}

/// The first victim within thirty seconds, and when it was chosen.
fn first_victim_among(snapshots: impl Fn(u64) -> Option<Snapshot>) -> Option<(String, u64)> {
    let mut state = State::default();
    (0..30).find_map(|time| {
        let snapshot = Arc::new(snapshots(time)?);
        let eviction = step(&mut state, &Memory::default(), &Protect::default(), &snapshot)?;
        Some((eviction.victim.workload.name.to_string(), time))
    })
}

fn first_victim(rates: Rates) -> Option<(String, u64)> {
    first_victim_among(|time| Some(snapshot(rates, time)))
}

#[test]
fn lasting_stalls_evict_the_workload_that_grew() {
    assert_eq!(first_victim(SHORTAGE), Some(("grower".into(), 3)));
}

#[test]
fn bursts_add_up_unless_they_are_rare() {
    assert_eq!(first_victim(Rates { every: 3, ..SHORTAGE }), Some(("grower".into(), 9)));
    assert_eq!(first_victim(Rates { every: 7, ..SHORTAGE }), None);
}

#[test]
fn pressure_alone_justifies_nothing() {
    assert_eq!(first_victim(Rates { stalled: 0.05, ..SHORTAGE }), None);
    assert_eq!(first_victim(Rates { limit_hits: 9, ..SHORTAGE }), None);
    assert_eq!(first_victim(Rates { reclaim: 0, ..SHORTAGE }), None);
    assert_eq!(first_victim(Rates { growth: 0, ..SHORTAGE }), None);
}

#[test]
fn growth_within_a_rest_counts_but_its_time_does_not() {
    let leap_and_stay = |time| {
        let mut snapshot = Snapshot { ends_rest: time == 10, ..snapshot(SHORTAGE, time) };
        snapshot.workloads[2].memory = private(if time == 0 { 0 } else { 500 });
        (time == 0 || time >= 10).then_some(snapshot)
    };
    assert_eq!(first_victim_among(leap_and_stay), Some(("grower".into(), 13)));
}

#[test]
fn many_threads_that_each_stall_for_a_moment_justify_nothing() {
    let with_threads = |threads: u64| {
        first_victim_among(|time| {
            let mut snapshot = snapshot(Rates { stalled: 0.11, ..SHORTAGE }, time);
            snapshot.workloads[0].signals.stalled_threads = Some(threads * time);
            Some(snapshot)
        })
    };
    assert_eq!(with_threads(200), None);
    assert_eq!(with_threads(2), Some(("grower".into(), 3)));
}

#[test]
fn growth_must_be_material_for_the_size_of_the_node() {
    let on_a_node_of = |gibibytes: u64| {
        let memory_total_bytes = Some(Bytes::mib(1024 * gibibytes));
        first_victim_among(|time| Some(Snapshot { memory_total_bytes, ..snapshot(SHORTAGE, time) }))
    };
    assert_eq!(on_a_node_of(2), Some(("grower".into(), 3)));
    assert_eq!(on_a_node_of(512), None);
}

#[test]
fn each_eviction_that_the_stalls_outlast_makes_the_next_need_more_growth() {
    let (mut state, settings, protect) = (State::default(), Memory::default(), Protect::default());
    let evicts = |time: &u64| {
        step(&mut state, &settings, &protect, &Arc::new(snapshot(SHORTAGE, *time))).is_some()
    };
    assert_eq!(Vec::from_iter((0..100).filter(evicts)), [3, 7, 20, 72]);
}
