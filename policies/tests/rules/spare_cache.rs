use std::time::Duration;

use levee_policies::memory::spare_cache::{rest_after, spare, wanted};
use levee_policies::units::Bytes;

#[test]
fn half_of_the_reserve_is_kept_free_from_cache_that_is_not_in_use() {
    let wanted = |free| wanted(Bytes::mib(free), Bytes::mib(400));
    assert_eq!(
        [wanted(160), wanted(140), wanted(0)],
        [None, Some(Bytes::mib(60)), Some(Bytes::mib(200))]
    );
    assert_eq!(spare(Bytes::mib(500), Bytes::mib(400)), Bytes::mib(68));
    assert_eq!(spare(Bytes::mib(30), Bytes::ZERO), Bytes::ZERO);
}

#[test]
fn reclaim_takes_a_tenth_of_the_time_and_rests_when_it_finds_nothing() {
    let took = Duration::from_millis(10);
    assert_eq!(rest_after(Bytes::mib(64), took), Duration::from_millis(90));
    assert!(rest_after(Bytes::ZERO, took) > Duration::from_secs(1));
}
