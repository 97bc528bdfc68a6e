//! An incident as one HTML page.

use anyhow::Result;
use maud::{Markup, html};

use super::{Comparison, Recording, plot};
use crate::model::audit::{Record, grounds};
use crate::record::account::Account;
use crate::record::html::{Plot, document};

/// Renders the page. `other` names the configuration that was replayed, if it is not the recording's own.
pub fn page(
    recording: &Recording,
    comparisons: &[Comparison],
    other: Option<&str>,
) -> Result<String> {
    let (header, plots) = (&recording.header, plot::plots(recording));
    let incidents = || recording.records().filter(|(_, record)| record.action.is_incident());
    let marks: Vec<_> = incidents().map(|(at, _)| recording.seconds(at)).collect();
    let charts = plots
        .iter()
        .map(|plot| plot.figure(Plot::span(&plots), &marks, &|at| format!("{at:+.1} s")));
    let charts: Vec<_> = charts.collect::<Result<_>>()?;
    let body = html! {
        h1 { "Incident " (header.id) }
        p.quiet {
            (header.time) @if let Some(node) = &header.node { " on " (node) }
            ", Levee " (header.version)
            @if header.dry_run { ", in a dry run" }
            @if header.paused { ", paused" }
        }
        @if let Some(record) = recording.cause() { p.lead { b { (record.action) ": " } (record.summary) } }
        h2 { "Measurements" }
        p.quiet { "Times count from the incident's first record. Red rules mark what was done." }
        @for chart in charts { (chart) }
        h2 { "What happened" }
        @for (at, record) in recording.records() { (event(recording.seconds(at), record)) }
        h2 { "Replayed with " (other.unwrap_or("the recorded configuration")) }
        (decisions(comparisons))
        details {
            summary { "The recorded configuration" }
            pre {
                (header.origin.text.text) "\n"
                @for root in &header.origin.offline { "# --offline " (root) "\n" }
                @if let Some(reserve) = header.origin.memory_reserve { "# --memory-reserve " (reserve) }
            }
        }
    };
    Ok(document(&format!("Levee incident {}", header.id), body))
}

fn event(seconds: f64, record: &Record) -> Markup {
    let Account { rule, figures, candidates } = Account::of(record);
    html! {
        details open[record.action.is_incident() && !candidates.is_empty()] {
            summary { time { (format!("{seconds:+.2} s")) } b { (record.action) } " " (record.summary) }
            p.quiet { "Record " (record.id) @if let Some(rule) = rule { ", rule " (rule) } }
            @if let Some(job) = &record.figures.job { p { "The job: " (grounds::job(job)) } }
            table { @for (name, value) in figures { tr { th { (name) } td { (value) } } } }
            @if !candidates.is_empty() {
                table {
                    tr { @for title in Account::COLUMNS { th { (title) } } }
                    @for row in candidates { tr { @for cell in row { td { (cell) } } } }
                }
            }
        }
    }
}

fn decisions(comparisons: &[Comparison]) -> Markup {
    let differing = Comparison::count_differing(comparisons);
    html! {
        p { (differing) " of " (comparisons.len()) " decision(s) would differ." }
        table {
            @for it in comparisons {
                tr.differs[it.differs()] {
                    td { time { (format!("{:+.2} s", it.seconds())) } }
                    th { (it.describe()) }
                    td { (it.decision.summary) }
                }
            }
        }
    }
}
