//! Levee beside earlyoom, oomd, systemd-oomd and no guard, in one guest with systemd.

mod arena;
mod chart;
mod churn;
mod cost;
mod guard;
mod overshoot;
mod reserve;

use anyhow::{Result, bail};
use levee_tests::{Scorecard, ensure_guest};

fn main() -> Result<()> {
    ensure_guest()?;
    let (name, mut card) = (std::env::args().nth(1).unwrap_or_default(), Scorecard::default());
    match name.as_str() {
        "overshoot" => overshoot::measure(&mut card),
        "reserve" => reserve::measure(&mut card),
        "cost" => cost::watching(&mut card),
        "churn" => churn::measure(&mut card),
        "maps" => cost::maps(&mut card),
        _ => bail!("usage: bench-peers overshoot|reserve|cost|churn|maps"),
    }?;
    card.finish(&name)
}
