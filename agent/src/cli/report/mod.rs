//! `levee report`

mod page;
mod summary;

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use comfy_table::{Table, presets};
use jiff::Timestamp;

use self::summary::Summary;
use super::{Location, audit};
use crate::model::usage::Period;
use crate::record::usage_log;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    location: Location,
    /// Start at this time: 24h for a day ago, or 2026-05-04 13:00 (UTC, unless a zone is given)
    /// [default: as far back as the history goes]
    #[arg(long, value_name = "TIME", value_parser = audit::time)]
    since: Option<Timestamp>,
    /// End at this time, written as for --since [default: now]
    #[arg(long, value_name = "TIME", value_parser = audit::time)]
    until: Option<Timestamp>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write a page with charts to this file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub fn run(
    Arguments { location, since, until, json, html }: Arguments,
    out: &mut impl Write,
) -> Result<()> {
    let dir = location.resolve();
    audit::ensure_exists(&dir)?;
    let mut periods = usage_log::read(&dir, |error| eprintln!("levee: skipped {error:#}"))?;
    periods.retain(|period| {
        since.is_none_or(|since| period.end > since.as_millisecond())
            && until.is_none_or(|until| period.start < until.as_millisecond())
    });
    let summary = Summary::of(Period::sum(&periods));
    if let Some(file) = html {
        let page = page::render(&summary, &periods)?;
        fs::write(&file, page).with_context(|| format!("writing {}", file.display()))?;
    }
    if json {
        return Ok(writeln!(out, "{}", serde_json::to_string(&summary)?)?);
    }
    writeln!(out, "{}", summary.heading())?;
    if !periods.is_empty() {
        writeln!(
            out,
            "\n{}",
            Table::new().load_style(presets::NOTHING).add_rows(summary.rows()).trim_fmt()
        )?;
    }
    if !summary.services.is_empty() {
        let (mut table, header) = (Table::new(), Summary::SERVICE_COLUMNS.map(str::to_uppercase));
        table.load_style(presets::NOTHING).set_header(header).add_rows(summary.service_rows());
        writeln!(out, "\n{}", table.trim_fmt())?;
    }
    Ok(())
}
