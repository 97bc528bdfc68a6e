use levee_policies::contention::WakeLevels;
use levee_policies::engine::idle::{ActivityTotals, State, step};
use levee_policies::units::{Bytes, Percent};

use crate::fixtures::at;

const LEVELS: WakeLevels =
    WakeLevels { stall: Percent(10.0), wait: Percent(5.0), intake: Bytes::mib(1) };

/// Whether a second that ends with this totals stirs a node that has long been calm.
fn stirs(totals: ActivityTotals) -> bool {
    let mut state = State::default();
    step(&mut state, LEVELS, ActivityTotals::default(), at(0.0));
    step(&mut state, LEVELS, ActivityTotals::default(), at(60.0));
    assert!(state.is_idle(at(60.0)));
    let is_active = step(&mut state, LEVELS, totals, at(61.0));
    assert_eq!(state.is_idle(at(61.0)), !is_active);
    is_active
}

#[test]
fn one_second_of_whatever_a_rule_needs_is_a_stir_however_long_the_calm_was() {
    let none = ActivityTotals::default();
    assert!(stirs(ActivityTotals { online_stalled_seconds: 0.11, ..none }));
    assert!(stirs(ActivityTotals { online_waited_behind_offline_seconds: 0.06, ..none }));
    assert!(stirs(ActivityTotals { online_streams: 1, ..none }));
    assert!(stirs(ActivityTotals { offline_operations: 1, ..none }));
    assert!(stirs(ActivityTotals { offline_charged: Bytes::mib(1), ..none }));
}

#[test]
fn what_is_under_every_threshold_is_none() {
    assert!(!stirs(ActivityTotals {
        online_stalled_seconds: 0.09,
        online_waited_behind_offline_seconds: 0.04,
        offline_charged: Bytes(900_000),
        ..ActivityTotals::default()
    }));
}

#[test]
fn calm_comes_some_seconds_after_the_start_and_after_each_stir() {
    let mut state = State::default();
    assert!(!state.is_idle(at(100.0)));
    step(&mut state, LEVELS, ActivityTotals::default(), at(100.0));
    assert_eq!([102.0, 103.0].map(|it| state.is_idle(at(it))), [false, true]);
    state.mark_active(at(110.0));
    assert_eq!([112.0, 113.0].map(|it| state.is_idle(at(it))), [false, true]);
}

#[test]
fn a_burst_of_stalls_or_offline_io_keeps_calm_away_until_the_next_could_have_come() {
    let none = ActivityTotals::default();
    for (totals, seconds) in [
        (ActivityTotals { online_stalled_seconds: 0.8, ..none }, 30.0),
        (ActivityTotals { offline_operations: 1, ..none }, 30.0),
        (ActivityTotals { offline_charged: Bytes::mib(9), ..none }, 3.0),
    ] {
        let mut state = State::default();
        step(&mut state, LEVELS, none, at(-1.0));
        step(&mut state, LEVELS, totals, at(0.0));
        assert_eq!([seconds - 1.0, seconds].map(|it| state.is_idle(at(it))), [false, true]);
    }
}
