use levee_policies::memory::drop_off::{Cause, State, step};
use levee_policies::settings::DropOff;
use levee_policies::units::Percent;

use crate::fixtures::{at, node};

/// The cause after each reading, one second apart.
fn causes(settings: &DropOff, available: &[u64]) -> Vec<Option<Cause>> {
    let mut state = State::default();
    let readings = available.iter().zip(0..);
    readings
        .map(|(it, time)| step(&mut state, settings, &node(*it), at(time.into())).drop_off)
        .collect()
}

#[test]
fn a_slope_counts_only_if_it_reaches_the_reserve_within_the_horizon() {
    let settings = DropOff::default();
    assert_eq!(causes(&settings, &[1500, 1490, 1480, 1470, 1460]), [None; 5]);
    assert_eq!(causes(&settings, &[1500, 1300, 1100]), [None, None, Some(Cause::Slope)]);
    assert_eq!(causes(&settings, &[1500, 1400, 1500, 1400, 1500]), [None; 5]);
}

#[test]
fn high_flat_use_and_the_reserve_count_at_once() {
    let settings = DropOff { high_use: Percent(75.0), ..DropOff::default() };
    assert_eq!(causes(&settings, &[500]), [Some(Cause::HighUse)]);
    assert_eq!(causes(&settings, &[300]), [Some(Cause::Reserve)]);
}

#[test]
fn it_ends_only_after_a_calm_spell() {
    let seen = causes(&DropOff::default(), &[&[300], &[1500; 30][..]].concat());
    assert_eq!(seen[29..], [Some(Cause::Reserve), None]);
}
