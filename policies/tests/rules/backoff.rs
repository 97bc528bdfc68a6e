use std::time::Duration;

use levee_policies::backoff::{Backoff, Wait};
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
fn a_run_that_adds_to_its_leftovers_waits_until_they_are_freed() {
    let (mut backoff, leak, left) = (Backoff::default(), Name::new("leak"), Bytes::mib(200));
    backoff.note_eviction(&leak, at(0.0));
    backoff.note_leftovers(&leak, left, Bytes::mib(250));

    assert_eq!(backoff.wait(&leak, Bytes::ZERO, at(10.0)), None);
    for hour in 0..5 {
        let now = at(3000.0 * f64::from(hour));
        backoff.step(Bytes::mib(240), now);
        assert_eq!(backoff.wait(&leak, Bytes::mib(2), now), Some(Wait::Leftovers(left)));
    }

    backoff.step(Bytes::mib(50), at(12_001.0));
    assert_eq!(backoff.wait(&leak, Bytes::mib(2), at(12_001.0)), None);
    assert!(!backoff.watches_any(at(12_001.0)));
}

#[test]
fn a_queue_of_new_names_pushes_out_only_the_oldest_records() {
    let (mut backoff, name) = (Backoff::default(), |number: u32| Name::new(&number.to_string()));
    (0..1000).for_each(|number| backoff.note_eviction(&name(number), at(number.into())));

    let kept: Vec<_> = (0..1000).filter(|number| backoff.evictions(&name(*number)) > 0).collect();
    assert_eq!(kept, Vec::from_iter(744..1000));
}
