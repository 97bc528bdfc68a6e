use std::time::Duration;

use levee_policies::scratch::{InodeScan, Scan, Settings, State, step, step_inodes};
use levee_policies::snapshot::{Inodes, OfflinePolicy, Volume};
use levee_policies::taints::need_to_stop::{self, Step};
use levee_policies::units::{Bytes, Name};

use crate::fixtures::{id, priority, protected, victims};
use crate::world::World;

/// Of a hundred mebibytes.
pub fn volume(used: u64) -> Volume {
    let (total_bytes, used_bytes) = (Bytes::mib(100), Bytes::mib(used));
    Volume {
        name: Name::new("/scratch"),
        device: "8:0".into(),
        disks: Vec::new(),
        total_bytes,
        used_bytes,
    }
}

fn scan(used: u64, jobs: &[(&str, u64)]) -> Scan {
    let jobs = jobs.iter().map(|(job, size)| (Name::new(job), Bytes::mib(*size))).collect();
    Scan { volume: volume(used), jobs }
}

fn world() -> World {
    let task = OfflinePolicy { job: Some(Name::new("app")), ..priority(9) };
    World::with(&[
        ("task-1", task.clone()),
        ("task-2", task),
        ("small", priority(0)),
        ("vip", protected()),
    ])
}

fn evicted(state: &State, scan: &Scan) -> String {
    victims(&step(state, &Settings::default(), scan, &world().context())).join(" ")
}

#[test]
fn evicts_the_whole_of_the_largest_unprotected_job_if_it_is_large_and_the_disk_full() {
    for (used, app, expected) in [(90, 20, "task-1 task-2"), (84, 20, ""), (90, 10, "")] {
        let scan = scan(used, &[("app", app), ("small", 5), ("vip", 30), ("service", 35)]);
        assert_eq!(evicted(&State::default(), &scan), expected);
    }
}

#[test]
fn inodes_are_judged_as_bytes_are_and_an_unfinished_scan_is_given_the_unseen_ones() {
    let evicted = |used, unfinished: &[Name]| {
        let inodes =
            Inodes { name: Name::new("/scratch"), device: "8:0".into(), total: 1000, used };
        let jobs = [("app", 50), ("small", 200)].map(|(job, count)| (Name::new(job), count));
        let scan = InodeScan::new(volume(5), inodes, jobs.into(), unfinished);
        let (state, settings) = (State::default(), Settings::default());
        victims(&step_inodes(&state, &settings, &scan, &world().context())).join(" ")
    };
    assert_eq!([evicted(990, &[]), evicted(500, &[])], ["small", ""]);
    assert_eq!(evicted(990, &[Name::new("app")]), "task-1 task-2");
}

#[test]
fn a_disk_that_stays_full_claims_only_jobs_that_have_grown() {
    let (mut state, still) = (State::default(), scan(90, &[("small", 20)]));
    state.evicted(scan(90, &[("app", 50), ("small", 20)]));
    assert_eq!(evicted(&state, &still), "");
    assert_eq!(evicted(&state, &scan(90, &[("small", 21)])), "small");

    state.watch(&Settings::default(), [volume(50)].iter());
    assert_eq!(evicted(&state, &still), "small");
}

#[test]
fn what_a_leaving_victim_holds_counts_as_freed() {
    let mut world = world();
    world.leaving = vec![id("task-1"), id("task-2")];
    for (app, expected) in [(30, 0), (4, 1)] {
        let scan = scan(90, &[("app", app), ("small", 20)]);
        assert_eq!(
            step(&State::default(), &Settings::default(), &scan, &world.context()).len(),
            expected
        );
    }
}

#[test]
fn another_job_is_tried_after_a_refusal() {
    let (mut world, scan) = (world(), scan(90, &[("app", 30), ("small", 20)]));
    world.refused = vec![id("task-1"), id("task-2")];
    let evictions = step(&State::default(), &Settings::default(), &scan, &world.context());
    assert_eq!(victims(&evictions), ["small"]);
}

#[test]
fn a_drain_waits_then_stops_all_that_may_be_killed() {
    let immortal = OfflinePolicy { never_kill: true, ..OfflinePolicy::default() };
    let mut world = World::with(&[("vip", protected()), ("immortal", immortal)]);
    let step = |world: &World, seconds| {
        need_to_stop::step(
            &need_to_stop::Settings::default(),
            Duration::from_secs(seconds),
            &world.context(),
        )
    };
    assert!(matches!(step(&world, 599), Step::Wait));
    assert!(matches!(step(&world, 600), Step::Evict(all) if victims(&all) == ["vip"]));
    world.get("vip").populated = false;
    assert!(matches!(step(&world, 601), Step::Drained));
}
