use levee_policies::memory::reclaim::{State, Totals};
use levee_policies::units::Bytes;

/// The first reading that finds reclaim failing, on a node with 600 MiB of cache. Each step gives
/// the mebibytes scanned and freed since the one before, and the stalls.
fn first_failure(steps: impl IntoIterator<Item = (u64, u64, u64)>) -> Option<usize> {
    let mut totals = Totals { scanned: Bytes::ZERO, freed: Bytes::ZERO, allocation_stalls: 0 };
    let mut state = State::default();
    steps.into_iter().position(|(scanned, freed, stalls)| {
        totals.scanned = totals.scanned + Bytes::mib(scanned);
        totals.freed = totals.freed + Bytes::mib(freed);
        totals.allocation_stalls += stalls;
        state.step(totals, Bytes::mib(600))
    })
}

#[test]
fn reclaim_fails_once_half_of_the_cache_has_been_scanned_for_next_to_nothing() {
    assert_eq!(first_failure([(100, 1, 1); 20]), Some(3));
}

#[test]
fn reclaim_that_yields_or_that_no_allocation_waits_for_is_not_failing() {
    assert_eq!(first_failure([(1000, 100, 50); 20]), None);
    assert_eq!(first_failure([(1000, 0, 0); 20]), None);
}

#[test]
fn short_fruitless_scans_do_not_add_up_across_a_rest_or_a_success() {
    for between in [(0, 0, 0), (100, 90, 1)] {
        assert_eq!(first_failure([(200, 0, 1), between].repeat(20)), None);
    }
}
