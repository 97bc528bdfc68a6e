//! `levee explain`

use std::io::Write;

use anyhow::{Context, Result};
use clap::Args;
use comfy_table::{Table, presets};
use levee_policies::units::Name;
use serde_json::json;

use super::{Location, audit};
use crate::model::audit::Record;
use crate::record::account::Account;
use crate::record::flight;
use crate::serve::socket;

/// How many of the same workload's records are shown before the action, and how many after it.
const MAX_RELATED: usize = 5;

#[derive(Args)]
pub struct Arguments {
    /// The action's id, from `levee audit`, the agent's log or a Kubernetes Event
    id: String,
    #[command(flatten)]
    location: Location,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { id, location, json }: Arguments, out: &mut impl Write) -> Result<()> {
    let dir = location.resolve();
    let records = audit::read(&dir)?;
    let place = records.iter().position(|it| it.id.eq_ignore_ascii_case(id.trim())).with_context(|| {
        format!("this node's audit log has no record {id:?}: `levee audit --job NAME` shows a job's ids")
    })?;
    let record = &records[place];
    let is_related = |it: &&Record| it.workload.is_some() && it.workload == record.workload;
    let mut related: Vec<_> =
        records[..place].iter().rev().filter(is_related).take(MAX_RELATED).collect();
    related.reverse();
    related.extend(records[place + 1..].iter().filter(is_related).take(MAX_RELATED));
    // Recordings show every workload, so they are for root alone.
    let recording = match socket::is_ordinary_user(&dir) {
        true => None,
        false => flight::find(&dir.recordings(), &record.id)?,
    };
    let Account { rule, figures, candidates } = Account::of(record);
    if json {
        let mut whole = json!(record);
        for (index, [.., why]) in candidates.iter().enumerate() {
            whole["candidates"][index]["why"] = json!(why);
        }
        whole["related"] = related.iter().map(|it| it.id.as_str()).collect();
        whole["recording"] = json!(recording.map(|file| file.display().to_string()));
        return Ok(writeln!(out, "{whole}")?);
    }

    write!(out, "{}", Record { candidates: Vec::new(), ..record.clone() })?;
    let job = record.job.as_ref().filter(|job| Some(*job) != record.workload.as_ref());
    rule.iter().try_for_each(|rule| writeln!(out, "\nRule {rule}"))?;
    job.iter().try_for_each(|job| writeln!(out, "Job {job}"))?;
    if !figures.is_empty() {
        let rows = figures.into_iter().map(|(name, value)| [name, value]);
        writeln!(out, "\n{}", table(["Figure", "Value"], rows))?;
    }
    if !candidates.is_empty() {
        writeln!(out, "\n{}", table(Account::COLUMNS, candidates))?;
    }
    if !related.is_empty() {
        let row = |it: &&Record| {
            [Name::new(&it.time).to_string(), Name::new(&it.id).to_string(), it.action.to_string()]
        };
        writeln!(
            out,
            "\n{}",
            table(["The same workload", "Id", "Action"], related.iter().map(row))
        )?;
    }
    if recording.is_some() {
        writeln!(
            out,
            "\nIt was recorded: try `levee replay {} --html incident.html`.",
            Name::new(&record.id)
        )?;
    }
    Ok(())
}

fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let header = header.map(str::to_uppercase);
    Table::new().load_style(presets::NOTHING).set_header(header).add_rows(rows).trim_fmt()
}
