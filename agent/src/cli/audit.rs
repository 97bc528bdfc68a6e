//! `levee audit`

use std::io::Write;

use anyhow::{Result, ensure};
use clap::Args;

use super::Location;
use crate::audit;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    location: Location,
    /// Print one JSON object on each line
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { location, json }: Arguments, out: &mut impl Write) -> Result<()> {
    let dir = location.resolve();
    ensure!(
        [&dir.durable, &dir.runtime].iter().any(|dir| dir.try_exists().unwrap_or(true)),
        "no agent has kept its files in {}: name its --state-dir",
        dir.durable.display()
    );
    let records = audit::read(&dir.audit_log())?;
    if records.is_empty() && !json {
        writeln!(out, "Nothing has been recorded.")?;
    }
    for record in records {
        match record {
            Ok(record) if json => writeln!(out, "{}", serde_json::to_string(&record)?)?,
            Ok(record) => write!(out, "{record}")?,
            Err(error) => eprintln!("levee: skipped {error:#}"),
        }
    }
    Ok(())
}
