//! The long runs of three fault scenarios: `cargo xtask test soak`.

use std::time::Duration;

use anyhow::Result;

use crate::faults::{chaos, crashes, limits};

#[test]
fn a_hundred_kills() -> Result<()> {
    crashes::kill_at_random(100)
}

#[test]
fn a_hundred_thousand_workloads() -> Result<()> {
    limits::come_and_go(100_000)
}

#[test]
fn five_minutes_of_random_workloads() -> Result<()> {
    chaos::soak(Duration::from_secs(300))
}

#[test]
fn nothing_stays_frozen_after_a_hundred_kills_while_parking() -> Result<()> {
    crate::parking::kill_while_parking(100)
}
