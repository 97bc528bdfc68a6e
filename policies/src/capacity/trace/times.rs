//! Finding and reading a table's times. A time without a zone is taken as UTC.

use std::ops::Range;

use jiff::Timestamp;
use jiff::tz::Offset;

use super::numbers;
use super::table::Table;
use crate::units::{DateOrder, WrittenTime};

/// The seconds since 1970 that are plausible for a trace.
const PLAUSIBLE: Range<f64> = 0.9e9..4.2e9;
/// A spreadsheet counts days from 1899, and this many had passed by 1970.
const SPREADSHEET_EPOCH: f64 = 25_569.0;
const HEADINGS: [&str; 8] = ["time", "timestamp", "ts", "date", "datetime", "_time", "t", "epoch"];
const EXPECTED: &str = "a time such as 2026-05-04 13:00, with all four digits of the year";

/// The columns that hold the times, and each row's time in seconds since 1970.
type Times = (Range<usize>, Vec<i64>);

/// Returns `None` if the table has no times.
pub fn find(table: &Table) -> Result<Option<Times>, String> {
    let is_called_time =
        |column: usize| HEADINGS.contains(&table.heading(column).to_lowercase().as_str());
    let is_written = |cell: &str| {
        [DateOrder::DayFirst, DateOrder::MonthFirst].iter().any(|it| written(cell, *it).is_some())
    };
    // A column of bytes can have numbers as large as times, but they do not only rise or only fall.
    let is_count = |column: usize| {
        let counts = table.cells(column).filter_map(|cell| counted(cell, false));
        table.is_mostly(column, |cell| counted(cell, false).is_some())
            && (counts.clone().is_sorted() || counts.is_sorted_by(|a, b| a >= b))
    };
    // A first column that is not numbers and keeps changing is meant as the times, readable or not.
    let is_meant = || !table.is_numeric(0) && table.cells(0).next() != table.cells(0).last();
    let holds_times = |column: &usize| {
        is_called_time(*column) || table.is_mostly(*column, is_written) || is_count(*column)
    };
    let Some(column) = (0..table.width()).find(holds_times).or(is_meant().then_some(0)) else {
        return Ok(None);
    };

    let has_clock = table.is_mostly(column + 1, |cell| WrittenTime::time_of_day(cell).is_some());
    let columns = column..column + 1 + usize::from(has_clock);
    let read = |order: DateOrder| {
        let second = |(index, row): (usize, &csv::StringRecord)| {
            let cell =
                Vec::from_iter(columns.clone().filter_map(|column| row.get(column))).join(" ");
            let second = counted(&cell, true).or_else(|| written(&cell, order));
            second.ok_or_else(|| (index, table.fault(index, &cell, EXPECTED)))
        };
        table.rows.iter().enumerate().map(second).collect::<Result<Vec<_>, _>>()
    };
    // Days that are read as months are spread over the year.
    let span = |seconds: &[i64]| seconds.iter().max().zip(seconds.iter().min()).map(|(a, b)| a - b);
    let seconds = match (read(DateOrder::DayFirst), read(DateOrder::MonthFirst)) {
        (Ok(one), Ok(other)) => std::cmp::min_by_key(one, other, |seconds| span(seconds)),
        (Ok(seconds), _) | (_, Ok(seconds)) => seconds,
        (Err(one), Err(other)) => return Err(one.max(other).1),
    };
    Ok(Some((columns, seconds)))
}

/// Reads seconds, milliseconds, microseconds or nanoseconds since 1970, or else a spreadsheet's days.
fn counted(cell: &str, may_be_days: bool) -> Option<i64> {
    let number =
        cell.parse().ok().or_else(|| numbers::read(cell, ',').filter(|_| !cell.contains('.')))?;
    let days = may_be_days.then(|| ((number - SPREADSHEET_EPOCH) * 86_400.0_f64).round());
    let mut readings = [1.0, 1e3, 1e6, 1e9].map(|unit| number / unit).into_iter().chain(days);
    readings.find(|seconds| PLAUSIBLE.contains(seconds)).map(|seconds| seconds as i64)
}

fn written(cell: &str, order: DateOrder) -> Option<i64> {
    let zoned = cell
        .parse::<Timestamp>()
        .or_else(|_| jiff::fmt::rfc2822::parse(cell).map(|it| it.timestamp()));
    let civil = || WrittenTime::read(cell.trim_end_matches(" UTC"), order);
    Some(zoned.ok().or_else(|| Offset::UTC.to_timestamp(civil()?.start()).ok())?.as_second())
}
