//! How fast this node's CPUs are, to be compared with others of the same model.
//!
//! A core that is stuck at a low clock, or throttled for heat, shows in no other figure.

use std::hint::black_box;
use std::time::Duration;

use levee_policies::units::Moment;
use nix::time::ClockId;

use crate::sys;

const EVERY: Duration = Duration::from_secs(60);
/// The length of the timed loop, which takes about a tenth of a millisecond. Each step needs the
/// one before, so only the clock rate matters.
const STEPS: u64 = 100_000;
const TRIES: usize = 3;

#[derive(Default)]
pub struct Speed {
    measured_at: Option<Moment>,
    pub reference_seconds: Option<f64>,
}

impl Speed {
    pub fn refresh(&mut self) {
        let now = sys::now();
        if self.measured_at.is_none_or(|at| now.since(at) >= EVERY) {
            let quickest = (0..TRIES).filter_map(|_| time_once()).min();
            (self.measured_at, self.reference_seconds) =
                (Some(now), quickest.map(|it| it.as_secs_f64()));
        }
    }
}

/// Times the loop once. It measures CPU time, so that waiting for a CPU does not count.
fn time_once() -> Option<Duration> {
    let clock = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).ok();
    let began = clock()?;
    black_box((0..STEPS).fold(black_box(1_u64), |value, step| value.wrapping_mul(value) ^ step));
    clock()?.checked_sub(began)
}
