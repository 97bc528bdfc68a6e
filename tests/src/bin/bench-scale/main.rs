//! Whether Levee reacts as quickly among thousands of jobs, and on many CPUs, as on a small host.

mod cpus;
mod crowd;

use anyhow::{Result, bail};
use levee_tests::{Agent, Samples, Scorecard, ensure_guest};

fn main() -> Result<()> {
    ensure_guest()?;
    let (arguments, mut card) = (Vec::from_iter(std::env::args().skip(1)), Scorecard::default());
    let name = match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["crowd"] => crowd::measure(&mut card).map(|()| "crowd".into()),
        ["cpus"] => cpus::measure(&mut card, None),
        ["cpus", baseline] => cpus::measure(&mut card, Some(baseline.parse()?)),
        _ => bail!("usage: bench-scale crowd|cpus [MILLISECONDS_OF_A_PASS_ON_TWO]"),
    }?;
    card.finish(&name)
}

/// The milliseconds from the probe's wake-up to each kill, leaving out the first `skipped`.
fn reactions(agent: &Agent, skipped: usize) -> Result<Samples> {
    let records = agent.records(&["evict"])?;
    Ok(records
        .iter()
        .skip(skipped)
        .filter_map(|it| Some(it["reaction_seconds"].as_f64()? * 1e3))
        .collect())
}
