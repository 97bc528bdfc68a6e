//! `levee forecast`

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use comfy_table::{Table, presets};
use levee_policies::capacity::backtest::{self, Backtest};
use levee_policies::capacity::trace::{self, Series, Trace};
use levee_policies::capacity::{SLOT_SECONDS, Settings};
use levee_policies::units::{Bytes, Name, Span};
use maud::html;
use serde_json::json;

use crate::record::html::{COLOURS, Plot, Points, document};

const MAX_SIZE: Bytes = Bytes::mib(32);
/// Without `--size`, a series' highest value is taken to be this share of the node.
const ASSUMED_PEAK: f64 = 0.6;
/// A chart shows the last week.
const DRAWN_SLOTS: usize = 7 * 288;
const COLUMNS: [&str; 3] = ["MODEL", "MISSES", "MEAN OFFER"];

#[derive(Args)]
pub struct Arguments {
    /// A CSV file of one host's online use of CPU or memory, over more than three days
    file: PathBuf,
    /// Use only the column with this heading [default: each column of numbers]
    #[arg(long, value_name = "HEADING")]
    column: Option<String>,
    /// The node's size in the file's unit, such as 16 for cores, 100 for percent, or 64GiB
    /// [default: such that the highest value is 60% of the node]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    size: Option<f64>,
    /// How long a job runs
    #[arg(long, value_name = "DURATION", default_value_t = Settings::default().horizon)]
    horizon: Span,
    /// The time between rows, for a file without times [default: 5m]
    #[arg(long, value_name = "DURATION")]
    step: Option<Span>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write a page with charts to this file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

fn size(text: &str) -> Result<f64, &'static str> {
    let bytes = || text.parse::<Bytes>().ok().map(|size| size.0 as f64);
    let size = text.trim_end_matches('%').parse().ok().or_else(bytes);
    size.filter(|size: &f64| size.is_normal() && *size > 0.0)
        .ok_or("write a number above 0, or a size such as 64GiB")
}

/// One column, and how each model did on it.
struct Outcome<'a> {
    series: &'a Series,
    size: f64,
    backtest: Backtest,
}

pub fn run(arguments: Arguments, out: &mut impl Write) -> Result<()> {
    let Arguments { file, column, size, horizon, step, json, html } = arguments;
    if let Some((_, why)) = (Settings { horizon, ..Settings::default() }).conflict() {
        return Err(anyhow!("--horizon: {why}"));
    }
    let failed = |why: String| anyhow!("{}: {}", file.display(), Name::new(&why));
    let options = trace::Options { column: column.as_deref(), step: step.map(|step| step.0) };
    let trace = trace::read(&read(&file)?, &options).map_err(failed)?;
    let outcome = |series| {
        let peak = Series::peak(series);
        let size = size.unwrap_or(if peak > 0.0 { peak / ASSUMED_PEAK } else { 1.0 });
        ensure!(
            peak <= 2.0 * size,
            "{} reaches {peak}, far above --size: are the units the same?",
            series.name
        );
        Ok(Outcome {
            series,
            size,
            backtest: backtest::run(series, size, horizon.0).map_err(failed)?,
        })
    };
    let outcomes = trace.series.iter().map(outcome).collect::<Result<Vec<_>>>()?;
    let notes = notes(&trace, horizon);
    if let Some(page) = html {
        fs::write(&page, draw(&outcomes, &notes)?)
            .with_context(|| format!("cannot write {}", page.display()))?;
    }
    if json {
        let describe = |Outcome { series, size, backtest }: &Outcome<'_>| {
            let mut object = json!(backtest);
            (object["column"], object["size"]) = (json!(series.name), json!(size));
            object
        };
        let series = Vec::from_iter(outcomes.iter().map(describe));
        let (horizon, step) = (horizon.0.as_secs(), trace.step.as_secs());
        return Ok(writeln!(
            out,
            "{}",
            json!({"horizon_seconds": horizon, "step_seconds": step, "series": series})
        )?);
    }
    for outcome in &outcomes {
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header(COLUMNS).add_rows(outcome.rows());
        writeln!(out, "{}\n{}\n", outcome.heading(), table.trim_fmt())?;
    }
    Ok(notes.iter().try_for_each(|note| writeln!(out, "{note}"))?)
}

fn read(file: &Path) -> Result<String> {
    let opened = File::open(file).with_context(|| format!("cannot open {}", file.display()))?;
    let too_large =
        || anyhow!("{} is larger than {MAX_SIZE}: export it with a longer step", file.display());
    ensure!(opened.metadata()?.len() <= MAX_SIZE.0, too_large());
    let text = io::read_to_string(opened.take(MAX_SIZE.0 + 1))
        .with_context(|| format!("cannot read {} as UTF-8 text", file.display()))?;
    ensure!(text.len() as u64 <= MAX_SIZE.0, too_large());
    Ok(text)
}

fn notes(trace: &Trace, horizon: Span) -> Vec<String> {
    let step = Span(trace.step);
    let mut notes = vec![
        format!(
            "A miss is a peak within the next {horizon} that would have needed some of the offer."
        ),
        "Offers are shares of the node. The first 3 days are for learning, and are not scored."
            .into(),
    ];
    if !trace.has_times {
        notes.push(format!(
            "The file has no times, so its rows are taken to be {step} apart (--step)."
        ));
    }
    if trace.step.as_secs() > SLOT_SECONDS.unsigned_abs() {
        notes.push(format!(
            "Rows that are {step} apart hide short peaks, so every model looks better than it is."
        ));
    }
    notes
}

impl Outcome<'_> {
    fn heading(&self) -> String {
        let Self { series, size, .. } = self;
        let (days, peak) = (series.peaks.len() as f64 / 288.0, series.peak() / size * 100.0);
        format!("{}: {days:.1} days, with a peak of {peak:.0}% of the node", series.name)
    }

    fn rows(&self) -> Vec<[String; 3]> {
        let Backtest { models, oracle_offer_percent, fixed_offer_percent } = &self.backtest;
        let models =
            models.iter().map(|it| (it.model.to_string(), it.miss_percent, it.mean_offer_percent));
        let others = [("a fixed limit", fixed_offer_percent), ("an oracle", oracle_offer_percent)];
        let all = models.chain(others.map(|(name, offer)| (name.into(), 0.0, *offer)));
        all.map(|(name, misses, offer)| [name, format!("{misses:.1}%"), format!("{offer:.1}%")])
            .collect()
    }

    fn plot(&self) -> Plot {
        let first = self.series.peaks.len().saturating_sub(DRAWN_SLOTS);
        let points = |values: &[Option<f64>], scale: &dyn Fn(f64) -> f64| -> Points {
            let drawn = values[first..].iter().enumerate();
            drawn
                .filter_map(|(slot, value)| Some((slot as f64 / 288.0, scale((*value)?))))
                .collect()
        };
        let free = points(&self.series.peaks, &|peak| 100.0 - peak / self.size * 100.0);
        let offers = self
            .backtest
            .models
            .iter()
            .map(|it| (it.model.to_string(), points(&it.offers, &|offer| offer)));
        let lines = [("left free by online work".to_owned(), free)].into_iter().chain(offers);
        let lines =
            lines.zip(COLOURS).map(|((name, points), colour)| (name.into(), colour, points));
        Plot {
            title: "Each model's offer over the last days, % of the node",
            lines: lines.collect(),
        }
    }
}

fn draw(outcomes: &[Outcome<'_>], notes: &[String]) -> Result<String> {
    let chart = |outcome: &Outcome<'_>| {
        let days = outcome.series.peaks.len().min(DRAWN_SLOTS) as f64 / 288.0;
        outcome.plot().figure(0.0..days, &[], &|day| format!("day {day}"))
    };
    let charts = outcomes.iter().map(chart).collect::<Result<Vec<_>>>()?;
    let body = html! {
        h1 { "Levee forecast" }
        @for note in notes { p.quiet { (note) } }
        @for (outcome, chart) in outcomes.iter().zip(charts) {
            h2 { (outcome.heading()) }
            table {
                tr { @for title in COLUMNS { th { (title) } } }
                @for row in outcome.rows() { tr { @for cell in row { td { (cell) } } } }
            }
            (chart)
        }
    };
    Ok(document("Levee forecast", body))
}
