//! Keeping a node full and losing almost no job. Each case is also run without parking, where it fails.

use std::time::Duration;

use fastrand::Rng;
use levee_policies::settings::Mode;
use levee_policies::snapshot::OfflinePolicy;

use crate::full_node::{Job, Node, Results};

/// A node with 1,000 MiB of headroom and a reserve of 300.
fn node(parking: Mode) -> Node {
    let mut node = Node::new(2000.0, 300.0, 700.0);
    node.settings.parking.mode = parking;
    node
}

fn steady(node: &mut Node, seconds: f64) {
    let size = node.service;
    node.run(seconds, |_| size);
}

fn victims(node: &Node) -> Vec<u32> {
    node.results.evicted.iter().map(|(_, id)| *id).collect()
}

/// A node that one job has filled but for 60 MiB, long enough ago.
fn nearly_full(seconds_left: f64) -> Node {
    let mut node = node(Mode::Enforce);
    node.start(Job::new(940.0, 30.0 + seconds_left));
    steady(&mut node, 30.0);
    node
}

#[test]
fn jobs_that_together_need_more_than_there_is_all_finish_however_their_peaks_coincide() {
    let run = |seed, parking| {
        let (mut node, mut random) = (node(parking), Rng::with_seed(seed));
        let (count, stagger) = (random.u32(2..12), f64::from(random.u32(..3)) * 0.1);
        let growth_per_second = f64::from(random.u32(40..400));
        for _ in 0..count {
            node.start(Job { growth_per_second, ..Job::new(1300.0 / f64::from(count), 6.0) });
            steady(&mut node, stagger);
        }
        steady(&mut node, 60.0);
        assert!(node.results.deepest_dip <= 0.0, "seed {seed}: {:?}", node.results);
        node.results.finished == count
    };
    assert_eq!(Vec::from_iter((0..100).filter(|seed| !run(*seed, Mode::Enforce))), [0_u64; 0]);
    assert!(!(0..20).any(|seed| run(seed, Mode::Off)));
}

#[test]
fn a_newcomer_waits_for_an_old_job_and_goes_itself_if_that_takes_too_long() {
    let mut node = nearly_full(10.0);
    node.start(Job::new(100.0, 1.0));
    steady(&mut node, 20.0);
    assert_eq!((node.results.finished, victims(&node)), (2, vec![]));

    for (limit, expected) in [(None, 30.0), (Some(Duration::from_secs(20)), 20.0)] {
        let mut node = nearly_full(600.0);
        let newcomer = node.start(Job { longest_wait: limit, ..Job::new(100.0, 1.0) });
        steady(&mut node, 40.0);
        assert_eq!(victims(&node), [newcomer]);
        assert!((node.results.longest_park - expected).abs() < 0.5, "{:?}", node.results);
    }
}

#[test]
fn a_job_that_must_not_be_held_or_that_freezing_does_not_stop_is_evicted_without_a_wait() {
    let never_hold = OfflinePolicy { never_hold: true, ..OfflinePolicy::default() };
    let jobs = [
        (Job { policy: never_hold, ..Job::new(500.0, 1.0) }, 0.0),
        (Job { cannot_be_stopped: true, ..Job::new(500.0, 1.0) }, 0.2),
    ];
    for (job, longest_park) in jobs {
        let mut node = nearly_full(600.0);
        let id = node.start(job);
        steady(&mut node, 1.0);
        assert_eq!(victims(&node), [id]);
        assert!(
            node.results.longest_park <= longest_park && node.results.deepest_dip < 4.0,
            "{:?}",
            node.results
        );
    }
}

#[test]
fn a_runaway_is_evicted_at_once_beside_small_jobs_and_in_the_end_beside_an_endless_queue() {
    let mut node = node(Mode::Enforce);
    (0..5).for_each(|_| _ = node.start(Job::new(10.0, 600.0)));
    let runaway = node.start(Job::new(1e6, 1.0));
    steady(&mut node, 5.5);
    assert_eq!((victims(&node), node.results.longest_park), (vec![runaway], 0.0));

    (0..1000).for_each(|number| node.submit(Job::new(100.0, f64::from(3 + number % 7))));
    steady(&mut node, 30.0);
    let second = node.start(Job::new(1e6, 1.0));
    steady(&mut node, 45.0);
    assert_eq!(victims(&node), [runaway, second]);
}

/// The service takes 400 MiB at this rate, keeps it for ten seconds, and gives it back.
fn swell_into_a_full_node(swap_speed: Option<f64>, rate: f64) -> Results {
    let mut node = nearly_full(20.0);
    node.swap_speed = swap_speed;
    node.run(400.0 / rate + 10.0, |time| 700.0 + (time * rate).min(400.0));
    node.run(60.0, |_| 700.0);
    node.results
}

#[test]
fn a_job_is_paged_out_for_a_service_that_grows_slowly_and_finishes_later() {
    for swap_speed in [20.0, 200.0] {
        let results = swell_into_a_full_node(Some(swap_speed), 15.0);
        assert!(results.finished == 1 && results.deepest_dip <= 0.0, "{results:?}");
    }
}

#[test]
fn among_many_jobs_paging_follows_the_service_as_the_snapshots_show_it() {
    let mut node = nearly_full(20.0);
    (node.swap_speed, node.is_crowded) = (Some(200.0), true);
    node.run(40.0, |time| 700.0 + (time * 15.0).min(400.0));
    node.run(60.0, |_| 700.0);
    assert!(node.results.finished == 1 && node.results.deepest_dip <= 0.0, "{:?}", node.results);
}

#[test]
fn a_service_that_only_creeps_up_has_swap_used_for_it_while_a_job_is_parked_too() {
    let mut node = nearly_full(3600.0);
    (node.swap_speed, node.settings.parking.max_wait.0) = (Some(50.0), Duration::from_secs(600));
    node.start(Job::new(100.0, 1.0));
    node.run(200.0, |time| 700.0 + 0.3 * time);
    assert!(victims(&node).is_empty() && node.results.deepest_dip < 8.0, "{:?}", node.results);
}

#[test]
fn a_dip_leaves_enough_of_a_small_reserve_for_the_probes_last_resort() {
    let mut node = Node::new(2000.0, 40.0, 700.0);
    (0..500).for_each(|number| node.submit(Job::new(20.0, f64::from(10 + number % 9))));
    steady(&mut node, 30.0);
    node.run(2.0, |time| 700.0 + 300.0 * time);
    assert!(!victims(&node).is_empty() && node.results.deepest_dip < 12.0, "{:?}", node.results);
}

#[test]
fn a_job_is_evicted_if_swap_is_missing_forbidden_to_it_or_too_slow() {
    for (swap_speed, rate, deepest_dip) in [
        (None, 15.0, 1.0),
        (Some(0.0), 15.0, 1.0),
        (Some(5.0), 50.0, 201.0),
        (Some(50.0), 400.0, 30.0),
    ] {
        let results = swell_into_a_full_node(swap_speed, rate);
        assert!(
            results.evicted.len() == 1 && results.deepest_dip <= deepest_dip,
            "{swap_speed:?}: {results:?}"
        );
    }
}

#[test]
fn beside_a_service_that_swells_the_queue_outdoes_a_fixed_limit_and_loses_nothing() {
    let run = |parking, is_fixed: bool, phase: u32| {
        let mut node = Node::new(1540.0 + f64::from(phase) * 7.0, 300.0, 200.0);
        node.settings.parking.mode = parking;
        (0..500).for_each(|_| node.submit(Job::new(200.0, 5.0)));
        let swell = |time: f64| 200.0 + 30.0 * ((time + f64::from(phase)) % 60.0 - 40.0).max(0.0);
        // A fixed limit must leave room for the service's peak at all times.
        node.run(180.0, |time| if is_fixed { 800.0 } else { swell(time) });
        (f64::from(node.results.finished), node.results.evicted.len())
    };
    for phase in 0..24 {
        let ((finished, evicted), (fixed, _)) =
            (run(Mode::Enforce, false, phase), run(Mode::Off, true, phase));
        assert!(
            evicted == 0 && finished >= 1.3 * fixed,
            "{phase}: {finished} against {fixed}, {evicted} evicted"
        );
    }
    assert!((0..24).any(|phase| run(Mode::Off, false, phase).1 > 0));
}

/// Runs mixed jobs on a 16 GiB node with the dense preset's reserve. Every five minutes the service
/// swells by a quarter of the node. It also bursts at 1 GiB/s: once a minute by up to 1.5% of the node,
/// and once in an hour by 4%, which is twice the reserve.
fn busy_hours(parking: Mode, seed: u64) -> Results {
    const TOTAL: f64 = 16384.0;
    let (mut node, mut random) = (Node::new(TOTAL, 0.02 * TOTAL, 4000.0), Rng::with_seed(seed));
    node.settings.parking.mode = parking;
    for minute in 0..120 {
        while node.waiting.len() < 200 {
            node.submit(Job::new(f64::from(random.u32(50..500)), f64::from(random.u32(10..90))));
        }
        let burst = TOTAL * if minute % 60 == 30 { 0.04 } else { 0.015 * random.f64() };
        let burst_at = f64::from(random.u32(5..50));
        node.run(60.0, |time| {
            let swell = match minute % 5 {
                2 | 3 => (f64::from(minute % 5 - 2) * 60.0 + time) / 120.0 * 0.25 * TOTAL,
                _ => 0.0,
            };
            let is_bursting = (burst_at..burst_at + 5.0).contains(&time);
            4000.0 + swell + if is_bursting { ((time - burst_at) * 1024.0).min(burst) } else { 0.0 }
        });
    }
    node.results
}

#[test]
fn of_thousands_of_jobs_on_a_full_node_with_bursts_under_one_in_a_thousand_is_evicted() {
    let share = |results: &Results| results.evicted.len() as f64 / f64::from(results.finished);
    let (with, without) = (busy_hours(Mode::Enforce, 1), busy_hours(Mode::Off, 1));
    println!(
        "With parking: {with:.3?}\nWithout: {} of {} evicted",
        without.evicted.len(),
        without.finished
    );
    assert!(with.finished >= 3000 && with.dips >= 20 && with.mean_use >= 0.94, "{with:?}");
    assert!(share(&with) < 0.001 && share(&without) > 0.001);
}
