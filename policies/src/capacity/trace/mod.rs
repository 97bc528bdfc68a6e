//! A trace: a host's use over time, read from CSV as monitoring systems and spreadsheets export it.

mod numbers;
mod table;
mod times;

use std::collections::HashSet;
use std::time::Duration;

use jiff::Timestamp;

use self::table::Table;
use super::forecast::SLOT_SECONDS;
use crate::units::Name;

const MAX_SERIES: usize = 32;
const MAX_DAYS: i64 = 800;
/// A trace without times is assumed to have a row for each slot.
const ASSUMED_STEP: Duration = Duration::from_secs(SLOT_SECONDS as u64);

/// One column, as its peak in each five minutes from `start`. A gap is `None`.
#[derive(Debug, PartialEq)]
pub struct Series {
    pub name: Name,
    pub start: Timestamp,
    pub peaks: Vec<Option<f64>>,
}

impl Series {
    pub fn peak(&self) -> f64 {
        self.peaks.iter().flatten().copied().fold(0.0, f64::max)
    }
}

#[derive(Debug)]
pub struct Trace {
    pub series: Vec<Series>,
    /// The usual time between rows.
    pub step: Duration,
    /// False if the rows have no times, so that `step` was given or assumed.
    pub has_times: bool,
}

#[derive(Default)]
pub struct Options<'a> {
    /// The heading of the one column to read.
    pub column: Option<&'a str>,
    /// The time between rows, if they have no times.
    pub step: Option<Duration>,
}

pub fn read(text: &str, options: &Options<'_>) -> Result<Trace, String> {
    let table = Table::read(text)?;
    let (time_columns, times) = times::find(&table)?.unzip();
    let has_times = times.is_some();
    let seconds = times.unwrap_or_else(|| {
        let step = options.step.unwrap_or(ASSUMED_STEP).as_secs() as i64;
        (0..table.rows.len() as i64).map(|row| row.saturating_mul(step)).collect()
    });
    let step = usual_step(&seconds)?;
    let is_wanted = |column: &usize| {
        let is_named = |name: &str| table.heading(*column).eq_ignore_ascii_case(name.trim());
        time_columns.as_ref().is_none_or(|times| !times.contains(column))
            && options.column.map_or(table.is_numeric(*column), is_named)
    };
    let columns = Vec::from_iter((0..table.width()).filter(is_wanted));
    if columns.is_empty() || columns.len() > MAX_SERIES {
        let headings =
            Vec::from_iter((0..table.width().min(MAX_SERIES)).map(|it| table.heading(it)));
        let problem = match options.column {
            Some(name) => format!("it has no column {name:?}"),
            None if columns.is_empty() => "it has no column of numbers".into(),
            None => format!("it has more than {MAX_SERIES} columns of numbers, so choose one"),
        };
        return Err(format!("{problem}; its columns are {headings:?}"));
    }
    let series = |column| {
        let values = numbers::read_column(&table, column)?;
        in_slots(Name::new(&table.heading(column)), &seconds, &values, step)
    };
    let series = columns.into_iter().map(series).collect::<Result<_, String>>()?;
    Ok(Trace { series, step: Duration::from_secs(step.unsigned_abs()), has_times })
}

fn usual_step(seconds: &[i64]) -> Result<i64, String> {
    // A change to winter time repeats an hour of local times, but no more.
    if HashSet::<&i64>::from_iter(seconds).len() * 10 < seconds.len() * 9 {
        return Err("many rows have the same time: export one series, or a column for each".into());
    }
    let mut in_order = seconds.to_vec();
    in_order.sort_unstable();
    let mut steps = Vec::from_iter(in_order.windows(2).map(|pair| pair[1] - pair[0]));
    steps.sort_unstable();
    steps.get(steps.len() / 2).copied().ok_or_else(|| "it has only one row".into())
}

fn in_slots(
    name: Name,
    seconds: &[i64],
    values: &[Option<f64>],
    step: i64,
) -> Result<Series, String> {
    let slots = || seconds.iter().map(|second| second.div_euclid(SLOT_SECONDS));
    let (first, last) = (slots().min().unwrap_or_default(), slots().max().unwrap_or_default());
    // A row stands for the whole of its step, which may be several slots.
    let length = (step / SLOT_SECONDS).max(1);
    if (last - first + length) / 288 > MAX_DAYS {
        return Err(format!("its times span more than {MAX_DAYS} days"));
    }
    let mut peaks = vec![None; (last - first + length) as usize];
    for (slot, value) in slots().zip(values).filter_map(|(slot, value)| Some((slot, (*value)?))) {
        for peak in peaks.iter_mut().skip((slot - first) as usize).take(length as usize) {
            *peak = Some(peak.map_or(value, |earlier: f64| earlier.max(value)));
        }
    }
    let start = Timestamp::from_second(first * SLOT_SECONDS).map_err(|error| error.to_string())?;
    Ok(Series { name, start, peaks })
}
