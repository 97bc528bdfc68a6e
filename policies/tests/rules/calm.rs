use levee_policies::calm::{Levels, Pulse, State, step};
use levee_policies::units::{Bytes, Percent};

use crate::fixtures::at;

const LEVELS: Levels = Levels { stall: Percent(10.0), wait: Percent(5.0), intake: Bytes::mib(1) };

/// Whether a second that ends with this pulse stirs a node that has long been calm.
fn stirs(pulse: Pulse) -> bool {
    let mut state = State::default();
    step(&mut state, LEVELS, Pulse::default(), at(0.0));
    step(&mut state, LEVELS, Pulse::default(), at(60.0));
    assert!(state.is_calm(at(60.0)));
    let is_stirred = step(&mut state, LEVELS, pulse, at(61.0));
    assert_eq!(state.is_calm(at(61.0)), !is_stirred);
    is_stirred
}

#[test]
fn one_second_of_whatever_a_rule_needs_is_a_stir_however_long_the_calm_was() {
    let none = Pulse::default();
    assert!(stirs(Pulse { online_stalled_seconds: 0.11, ..none }));
    assert!(stirs(Pulse { online_waited_behind_offline_seconds: 0.06, ..none }));
    assert!(stirs(Pulse { online_streams: 1, ..none }));
    assert!(stirs(Pulse { offline_operations: 1, ..none }));
    assert!(stirs(Pulse { offline_charged: Bytes::mib(1), ..none }));
}

#[test]
fn what_is_under_every_threshold_is_none() {
    assert!(!stirs(Pulse {
        online_stalled_seconds: 0.09,
        online_waited_behind_offline_seconds: 0.04,
        offline_charged: Bytes(900_000),
        ..Pulse::default()
    }));
}

#[test]
fn calm_comes_some_seconds_after_the_start_and_after_each_stir() {
    let mut state = State::default();
    assert!(!state.is_calm(at(100.0)));
    step(&mut state, LEVELS, Pulse::default(), at(100.0));
    assert_eq!([102.0, 103.0].map(|it| state.is_calm(at(it))), [false, true]);
    state.stir(at(110.0));
    assert_eq!([112.0, 113.0].map(|it| state.is_calm(at(it))), [false, true]);
}

#[test]
fn a_burst_of_stalls_or_offline_io_keeps_calm_away_until_the_next_could_have_come() {
    let none = Pulse::default();
    for (pulse, seconds) in [
        (Pulse { online_stalled_seconds: 0.8, ..none }, 30.0),
        (Pulse { offline_operations: 1, ..none }, 30.0),
        (Pulse { offline_charged: Bytes::mib(9), ..none }, 3.0),
    ] {
        let mut state = State::default();
        step(&mut state, LEVELS, none, at(-1.0));
        step(&mut state, LEVELS, pulse, at(0.0));
        assert_eq!([seconds - 1.0, seconds].map(|it| state.is_calm(at(it))), [false, true]);
    }
}
