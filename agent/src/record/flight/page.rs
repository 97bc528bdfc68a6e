//! An incident as one HTML page, which needs no script, no network and no other file.

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use plotters::style::RGBColor;

use super::plot::{self, Plot};
use super::{Comparison, Recording};
use crate::model::audit::Record;
use crate::record::account::Account;

/// Renders the page. `other` names the configuration that was replayed, if it is not the recording's own.
pub fn page(
    recording: &Recording,
    comparisons: &[Comparison],
    other: Option<&str>,
) -> Result<String> {
    let (header, plots) = (&recording.header, plot::plots(recording));
    let incidents = || recording.records().filter(|(_, record)| record.action.is_incident());
    let marks: Vec<_> = incidents().map(|(at, _)| recording.seconds(at)).collect();
    let charts = plots.iter().map(|it| Ok(figure(it, it.svg(Plot::span(&plots), &marks)?)));
    let charts: Vec<_> = charts.collect::<Result<_>>()?;
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "Levee incident " (header.id) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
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
            }
        }
    };
    Ok(page.into_string())
}

fn figure(plot: &Plot, svg: String) -> Markup {
    html! {
        figure {
            figcaption { (plot.title) }
            (PreEscaped(svg))
            ul.legend {
                @for (name, RGBColor(red, green, blue), _) in &plot.lines {
                    li { i style={ "background: rgb(" (red) "," (green) "," (blue) ")" } {} (name) }
                }
            }
        }
    }
}

fn event(seconds: f64, record: &Record) -> Markup {
    let Account { rule, figures, candidates } = Account::of(record);
    html! {
        details open[record.action.is_incident() && !candidates.is_empty()] {
            summary { time { (format!("{seconds:+.2} s")) } b { (record.action) } " " (record.summary) }
            p.quiet { "Record " (record.id) @if let Some(rule) = rule { ", rule " (rule) } }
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
    let differing = comparisons.iter().filter(|it| it.differs()).count();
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
