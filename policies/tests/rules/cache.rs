use levee_policies::contention::cache::{Memory, Settings, State, step};
use levee_policies::memory::surge;
use levee_policies::snapshot::{Cache, Limit};
use levee_policies::throttle::Outcome;
use levee_policies::units::Bytes;

use crate::fixtures::{at, node, private};
use crate::world::{World, limit};

/// Mebibytes a second, and how often the service hits its own limit.
#[derive(Clone, Copy)]
struct Rates {
    read: u64,
    reread: u64,
    stolen: u64,
    refaulted: u64,
    limit_hits: u64,
}

const THRASH: Rates = Rates { read: 100, reread: 0, stolen: 10, refaulted: 10, limit_hits: 0 };

fn world() -> (World, State) {
    let mut world = World::of(&["reader", "sitter"]);
    for name in ["reader", "sitter"] {
        world.get(name).cache = Some(Cache { cached_bytes: Bytes::mib(700), ..Cache::default() });
    }
    (world, State::default())
}

fn second(node: &mut (World, State), rates: Rates) -> Outcome {
    node.0.tick();
    judge(node, rates)
}

/// The rest of a second that has begun.
fn judge((world, state): &mut (World, State), rates: Rates) -> Outcome {
    for (name, reclaimed, refaulted) in
        [("reader", rates.read, rates.reread), ("service", rates.stolen, rates.refaulted)]
    {
        let cache = world.get(name).cache.get_or_insert_default();
        cache.reclaimed_bytes = cache.reclaimed_bytes + Bytes::mib(reclaimed);
        cache.refaulted_bytes = cache.refaulted_bytes + Bytes::mib(refaulted);
    }
    world.get("service").limit_hits.iter_mut().for_each(|hits| *hits += rates.limit_hits);
    world.judge(|interval, _| {
        step(
            state,
            &Settings::default(),
            interval,
            Memory { total: Bytes::mib(2000), free: Bytes::mib(150), crowded: None },
        )
    })
}

#[test]
fn caps_only_the_reader_follows_its_other_memory_and_lifts_when_it_stops() {
    let mut node = world();
    let cap = |size| Limit::Cache { memory_bytes: Bytes::mib(size) };
    let outcome = second(&mut node, THRASH);
    assert_eq!((limit(&outcome, "reader"), outcome.throttles.len()), (Some(&cap(100)), 1));
    assert!(outcome.evictions.is_empty());

    node.0.get("reader").memory = private(60);
    let well = Rates { stolen: 0, refaulted: 0, ..THRASH };
    assert!((0..300).all(|_| limit(&second(&mut node, well), "reader") == Some(&cap(160))));
    let capped =
        (0..60).filter(|_| !second(&mut node, Rates { read: 0, ..well }).throttles.is_empty());
    assert_eq!(capped.count(), 29);
}

#[test]
fn refaults_alone_justify_nothing() {
    for rates in [
        Rates { read: 0, ..THRASH },
        Rates { stolen: 0, ..THRASH },
        Rates { refaulted: 0, ..THRASH },
        Rates { limit_hits: 1, ..THRASH },
    ] {
        let mut node = world();
        assert!((0..10).all(|_| second(&mut node, rates).throttles.is_empty()));
    }
}

#[test]
fn refaults_within_a_rest_are_not_blamed_on_the_reader_that_ends_it() {
    let mut node = world();
    node.0.now.ends_rest = true;
    assert!(second(&mut node, THRASH).throttles.is_empty());
    node.0.now.ends_rest = false;
    assert!(second(&mut node, THRASH).harm);
}

#[test]
fn a_precaution_keeps_a_stream_to_its_cache_and_eases_a_rereader_until_online_work_refaults() {
    let (mut node, quiet) = (world(), Rates { stolen: 0, refaulted: 0, ..THRASH });
    let cap = |size| Some(Limit::Cache { memory_bytes: Bytes::mib(size) });
    node.0.get("service").cache = Some(Cache { cached_bytes: Bytes::mib(400), ..Cache::default() });
    assert!(
        second(&mut node, Rates { read: 70, ..quiet }).throttles.is_empty(),
        "free memory lasts"
    );

    for _ in 0..10 {
        let outcome = second(&mut node, quiet);
        assert_eq!((limit(&outcome, "reader").cloned(), outcome.harm), (cap(700), false));
    }
    for expected in [712, 720] {
        let outcome = second(&mut node, Rates { reread: 100, ..quiet });
        assert_eq!(limit(&outcome, "reader").cloned(), cap(expected));
    }
    let outcome = second(&mut node, THRASH);
    assert_eq!((limit(&outcome, "reader").cloned(), outcome.harm), (cap(100), true));
}

#[test]
fn only_the_onset_of_a_surge_of_cache_brings_a_tick_forward() {
    let onsets = |charged: u64, pinned: u64, free| {
        let mut state = surge::State::default();
        let begins = |step: &u64| {
            let [charged, pinned, free] = [charged * step, pinned * step, free].map(Bytes::mib);
            surge::step(
                &mut state,
                surge::Reading { charged, pinned, free },
                at(*step as f64 / 10.0),
            )
        };
        (0..100).filter(begins).collect::<Vec<_>>()
    };
    assert_eq!(onsets(40, 0, 500), [1]);
    assert_eq!([onsets(40, 40, 500), onsets(40, 0, 5000)], [[0; 0]; 2]);
}

#[test]
fn a_cache_that_brings_a_platform_close_to_evicting_is_cut_although_nothing_reads() {
    for (crowded, caps) in [(None, 0), (Some(node(290)), 2)] {
        let (mut world, mut state) = world();
        world.tick();
        let memory = Memory { total: Bytes::mib(2000), free: Bytes::mib(150), crowded };
        let outcome =
            world.judge(|interval, _| step(&mut state, &Settings::default(), interval, memory));
        assert_eq!((outcome.throttles.len(), outcome.evictions.len()), (caps, 0));
    }
}

#[test]
fn a_newborn_has_the_readers_cap_and_loses_it_unless_it_fills_the_cache() {
    let (mut node, well) = (world(), Rates { stolen: 0, refaulted: 0, ..THRASH });
    let cap = Limit::Cache { memory_bytes: Bytes::mib(100) };
    assert_eq!(second(&mut node, THRASH).for_newborns, std::slice::from_ref(&cap));

    node.0.tick();
    node.0.replace("sitter", "newborn");
    assert_eq!(limit(&judge(&mut node, well), "newborn"), Some(&cap));

    let outcomes = [(); 3].map(|()| second(&mut node, well));
    assert_eq!(limit(&outcomes[2], "newborn"), None);
    assert!(outcomes.iter().all(|it| it.notices.is_empty() && limit(it, "reader").is_some()));
}
