use levee_policies::cache::{Settings, State, step};
use levee_policies::snapshot::Cache;
use levee_policies::throttle::{Limit, Outcome};
use levee_policies::units::Bytes;

use crate::fixtures::private;
use crate::world::{World, limit};

/// Mebibytes a second, and how often the service hits its own limit.
#[derive(Clone, Copy)]
struct Rates {
    read: u64,
    stolen: u64,
    refaulted: u64,
    limit_hits: u64,
}

const THRASH: Rates = Rates { read: 100, stolen: 10, refaulted: 10, limit_hits: 0 };

fn world() -> (World, State) {
    let mut world = World::of(&["reader", "sitter"]);
    for name in ["reader", "sitter"] {
        world.get(name).cache = Some(Cache { cached_bytes: Bytes::mib(700), ..Cache::default() });
    }
    (world, State::default())
}

fn second((world, state): &mut (World, State), rates: Rates) -> Outcome {
    world.tick();
    for (name, reclaimed, refaulted) in
        [("reader", rates.read, 0), ("service", rates.stolen, rates.refaulted)]
    {
        let cache = world.get(name).cache.get_or_insert_default();
        cache.reclaimed_bytes = cache.reclaimed_bytes + Bytes::mib(reclaimed);
        cache.refaulted_bytes = cache.refaulted_bytes + Bytes::mib(refaulted);
    }
    world.get("service").limit_hits.iter_mut().for_each(|hits| *hits += rates.limit_hits);
    world.judge(|interval, _| step(state, &Settings::default(), interval, Bytes::mib(2000)))
}

#[test]
fn m15_caps_only_the_reader_follows_its_other_memory_and_lifts_when_it_stops() {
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
