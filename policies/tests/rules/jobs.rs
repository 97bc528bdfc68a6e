use std::time::Duration;

use levee_policies::jobs::{Jobs, Turnover};
use levee_policies::units::Bytes;

use crate::fixtures::{at, id, private};
use crate::world::World;

fn second(world: &mut World, jobs: &mut Jobs, changes: &[(&str, bool, f64)]) -> u64 {
    world.tick();
    for (name, is_running, cpu_seconds) in changes {
        let sample = world.get(name);
        (sample.populated, sample.memory) = (*is_running, private(100));
        sample.cpu.iter_mut().for_each(|cpu| cpu.used_seconds += cpu_seconds);
    }
    jobs.step(&world.now, &world.leaving)
}

#[test]
fn a_run_counts_as_finished_once_however_short_it_was_and_never_if_it_was_evicted() {
    let (world, jobs) = (&mut World::of(&["long", "short", "victim"]), &mut Jobs::default());
    assert_eq!(
        second(world, jobs, &[("long", true, 5.0), ("short", false, 9.0), ("victim", true, 1.0)]),
        0
    );
    assert_eq!(second(world, jobs, &[("short", false, 0.1)]), 1);
    jobs.note_eviction(id("victim"), at(2.0));
    assert_eq!(second(world, jobs, &[("long", false, 1.0), ("victim", false, 1.0)]), 1);
    assert_eq!(second(world, jobs, &[]), 0);
    assert_eq!(jobs.turnover.rate(at(4.0)), Bytes::mib(5));
}

#[test]
fn an_eviction_that_is_reported_after_the_victim_was_seen_gone_takes_back_its_finish() {
    let (world, jobs) = (&mut World::of(&["job", "victim"]), &mut Jobs::default());
    second(world, jobs, &[("job", true, 1.0), ("victim", true, 1.0)]);
    assert_eq!(second(world, jobs, &[("job", false, 1.0), ("victim", false, 1.0)]), 2);
    assert_eq!(jobs.turnover.rate(at(2.0)), Bytes::mib(10));

    assert!(jobs.note_eviction(id("victim"), at(2.1)));

    assert_eq!(jobs.turnover.rate(at(2.1)), Bytes::mib(5));
    assert_eq!(second(world, jobs, &[]), 0);
}

#[test]
fn a_new_run_in_an_old_cgroup_starts_with_no_work() {
    let (world, jobs) = (&mut World::of(&["job"]), &mut Jobs::default());
    second(world, jobs, &[("job", true, 3600.0)]);
    jobs.note_start(id("job"), at(-99.0));
    assert_eq!(jobs.work_of(id("job"), None, at(1.0)).seconds(), 3610.0);

    jobs.note_eviction(id("job"), at(1.0));
    second(world, jobs, &[("job", true, 0.5)]);
    assert_eq!(jobs.work_of(id("job"), None, at(2.0)).seconds(), 0.5);
    assert_eq!(second(world, jobs, &[("job", false, 0.5)]), 1);
}

#[test]
fn the_longest_gap_counts_the_time_before_the_first_finish_and_after_the_last() {
    let mut turnover = Turnover::default();
    (1..=30).for_each(|second| turnover.note_finish(Bytes::mib(10), at(second.into())));
    assert_eq!(turnover.longest_gap(at(30.0)), Duration::from_secs(1));
    assert_eq!(turnover.longest_gap(at(37.0)), Duration::from_secs(7));
    assert_eq!(Turnover::default().longest_gap(at(0.0)), Duration::from_secs(20));
}

#[test]
fn waiting_for_admission_is_not_work() {
    let (world, jobs) = (&mut World::of(&["unit"]), &mut Jobs::default());
    (0..100).for_each(|_| _ = second(world, jobs, &[("unit", true, 0.01)]));
    jobs.note_admission(id("unit"), at(100.0));
    // What is known of the waiting process may arrive before what is known of the job.
    [1.0, 100.0].into_iter().for_each(|start| jobs.note_start(id("unit"), at(start)));
    assert_eq!(jobs.work_of(id("unit"), None, at(100.0)).seconds(), 0.0);
}
