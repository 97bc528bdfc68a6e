//! `levee replay`

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use levee_policies::units::Name;
use serde_json::json;

use super::Location;
use crate::model::config::Text;
use crate::record::flight::{self, Comparison, Damage, Recording};

#[derive(Args)]
pub struct Arguments {
    /// A recording's file, or the id of any record in it [default: the latest recording]
    #[arg(value_name = "FILE|ID")]
    recording: Option<PathBuf>,
    /// The configuration to try [default: the one that was in force]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Also write the incident as one page with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// List the recordings instead
    #[arg(long, conflicts_with_all = ["recording", "config", "html"])]
    list: bool,
    #[command(flatten)]
    location: Location,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments, out: &mut impl Write) -> Result<()> {
    let Arguments { recording, config, html, list: wants_list, location, json } = arguments;
    let dir = location.resolve().recordings();
    if wants_list {
        return list(&dir, json, out);
    }
    let file = find(recording, &dir)?;
    let (recording, other) =
        (Recording::read(&file)?, config.as_deref().map(Text::read).transpose()?);
    let name = other.as_ref().map(|text| text.file.clone());
    let comparisons = flight::replay(&recording, other)?;
    if let Some(html) = &html {
        let is_input = |it: &PathBuf| {
            html.canonicalize().is_ok_and(|html| it.canonicalize().is_ok_and(|it| it == html))
        };
        ensure!(
            ![&file].into_iter().chain(&config).any(is_input),
            "--html would overwrite {}",
            html.display()
        );
        let page = flight::page(&recording, &comparisons, name.as_deref())?;
        std::fs::write(html, page).with_context(|| format!("writing {}", html.display()))?;
    }

    print(&recording, &comparisons, name.as_deref(), json, out)?;
    if let Some(html) = html.filter(|_| !json) {
        writeln!(out, "Wrote {}", html.display())?;
    }
    if let Some(Damage { first_line, lines }) = recording.damage {
        let file = file.display();
        bail!(
            "{file} was replayed without its {lines} damaged line(s), the first of which is line {first_line}"
        );
    }
    Ok(())
}

/// `name` is the file name of the configuration that was tried, if it is not the recorded one.
fn print(
    recording: &Recording,
    comparisons: &[Comparison],
    name: Option<&str>,
    json: bool,
    out: &mut impl Write,
) -> Result<()> {
    let (id, time) = (Name::new(&recording.header.id), Name::new(&recording.header.time));
    let differing = Comparison::count_differing(comparisons);
    if json {
        let (of_node, of_workloads): (Vec<_>, Vec<_>) =
            comparisons.iter().partition(|it| it.decision.is_about_the_node());
        let report = json!({
            "id": id, "time": time, "differing": differing,
            "decisions": of_workloads, "node_decisions": of_node,
        });
        return Ok(writeln!(out, "{report}")?);
    }
    let name = name.unwrap_or("the recorded configuration");
    writeln!(out, "Incident {id} of {time}, replayed with {name}\n")?;
    for it @ Comparison { decision, .. } in comparisons {
        writeln!(out, "{:+8.2} s  {}: {}", it.seconds(), it.describe(), decision.summary)?;
    }
    writeln!(out, "\n{differing} of {} decision(s) would differ.", comparisons.len())?;
    if differing > 0 {
        writeln!(
            out,
            "After the first difference the node would have behaved otherwise, so trust that one most."
        )?;
    }
    Ok(())
}

fn find(wanted: Option<PathBuf>, dir: &Path) -> Result<PathBuf> {
    let place = dir.display();
    match wanted {
        None => flight::list(dir)?.pop().with_context(|| format!("{place} has no recordings")),
        Some(file) if file.exists() => Ok(file),
        Some(id) => {
            flight::find(dir, &id.to_string_lossy().to_ascii_lowercase())?.with_context(|| {
                format!(
                    "{id:?} is no file, and no recording in {place} has such a record: try --list"
                )
            })
        }
    }
}

fn list(dir: &Path, json: bool, out: &mut impl Write) -> Result<()> {
    let files = flight::list(dir)?;
    if files.is_empty() && !json {
        writeln!(out, "{} has no recordings.", dir.display())?;
    }
    for file in files {
        let Ok(recording) = Recording::read(&file).inspect_err(|it| eprintln!("levee: {it:#}"))
        else {
            continue;
        };
        let summary = recording.cause().map_or("", |record| &record.summary);
        let [id, time, summary] =
            [&recording.header.id, &recording.header.time, summary].map(Name::new);
        match json {
            true => writeln!(
                out,
                "{}",
                json!({"id": id, "time": time, "summary": summary, "file": file.display().to_string()})
            )?,
            false => writeln!(out, "{time}  {id}  {summary}")?,
        }
    }
    Ok(())
}
