use std::time::Duration;

use levee_policies::memory::backoff::{Backoff, Wait};
use levee_policies::units::{Bytes, Name};

use crate::fixtures::at;

fn timed(seconds: u64) -> Option<Wait> {
    Some(Wait::Timed(Duration::from_secs(seconds)))
}

#[test]
fn the_wait_doubles_with_each_eviction_up_to_five_minutes() {
    let (mut backoff, leak) = (Backoff::default(), Name::new("leak"));
    for seconds in [2, 4, 8, 16, 32, 64, 128, 256].into_iter().chain([300; 40]) {
        backoff.note_eviction(&leak, at(0.0));
        assert_eq!(backoff.wait(&leak, Bytes::ZERO, at(0.0)), timed(seconds));
    }
    assert_eq!(backoff.wait(&leak, Bytes::ZERO, at(290.0)), timed(10));
    assert_eq!(backoff.wait(&leak, Bytes::ZERO, at(300.0)), None);
    assert_eq!(backoff.wait(&Name::new("steady"), Bytes::ZERO, at(0.0)), None);
}

#[test]
fn a_job_starts_afresh_after_an_hour_without_an_eviction() {
    let (mut backoff, leak) = (Backoff::default(), Name::new("leak"));
    (0..5).for_each(|_| backoff.note_eviction(&leak, at(0.0)));

    backoff.step(Bytes::ZERO, at(3599.0));
    assert_eq!(backoff.evictions(&leak), 5);
    backoff.step(Bytes::ZERO, at(3600.0));
    assert_eq!(backoff.evictions(&leak), 0);
}

#[test]
fn a_run_that_adds_to_its_leftovers_waits_until_they_are_freed_but_not_for_ever() {
    let (leak, left) = (Name::new("leak"), Bytes::mib(200));
    for (shared, seconds) in [(50, 3001.0), (240, 3600.0)] {
        let mut backoff = Backoff::default();
        backoff.note_eviction(&leak, at(0.0));
        backoff.note_leftovers(&leak, left, Bytes::mib(250));
        backoff.step(Bytes::mib(240), at(3000.0));
        assert_eq!(backoff.wait(&leak, Bytes::ZERO, at(3000.0)), None);
        assert_eq!(backoff.wait(&leak, Bytes::mib(2), at(3000.0)), Some(Wait::Leftovers(left)));

        backoff.step(Bytes::mib(shared), at(seconds));

        assert_eq!(backoff.wait(&leak, Bytes::mib(2), at(seconds)), None);
        assert!(!backoff.watches_any(at(seconds)));
    }
}

#[test]
fn a_queue_of_new_names_pushes_out_only_the_oldest_records() {
    let (mut backoff, name) = (Backoff::default(), |number: u32| Name::new(&number.to_string()));
    (0..1000).for_each(|number| backoff.note_eviction(&name(number), at(number.into())));

    let kept: Vec<_> = (0..1000).filter(|number| backoff.evictions(&name(*number)) > 0).collect();
    assert_eq!(kept, Vec::from_iter(744..1000));
}
