//! Finding the separator, the headings and the rows of data in a CSV file.

use csv::{ReaderBuilder, StringRecord, Trim};

use super::numbers;

/// The comma comes last, since it may also be in a number or a date.
const SEPARATORS: [u8; 4] = *b"\t;|,";
/// The shape of the table is taken from this many rows, spread over the file.
const SAMPLE: usize = 50;
/// What a row of units below the headings may hold.
const UNITS: [&str; 17] = [
    "",
    "%",
    "percent",
    "utc",
    "s",
    "ms",
    "seconds",
    "cores",
    "millicores",
    "b",
    "bytes",
    "kb",
    "kib",
    "mb",
    "mib",
    "gb",
    "gib",
];

pub struct Table {
    headings: Option<StringRecord>,
    pub rows: Vec<StringRecord>,
    pub has_commas_between: bool,
}

impl Table {
    pub fn read(text: &str) -> Result<Self, String> {
        let lines = Vec::from_iter(text.lines().filter(|line| !line.trim().is_empty()));
        let is_usual = |separator: &u8| mostly(&lines, |line| line.as_bytes().contains(separator));
        let separator = SEPARATORS.into_iter().find(is_usual).unwrap_or(b',');
        let mut reader = ReaderBuilder::new();
        reader.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All);
        let rows: Result<Vec<_>, _> = reader.from_reader(text.as_bytes()).records().collect();
        let mut rows = rows.map_err(|error| error.to_string())?;
        rows.retain(|row| row.iter().any(|cell| !cell.is_empty()) && !row[0].starts_with('#'));

        // Data begins at the first row that has a digit first in each column where most rows do.
        let begins_with_digit = |row: &StringRecord, column: usize| {
            row.get(column).is_some_and(|cell| cell.starts_with(|it: char| it.is_ascii_digit()))
        };
        let width = rows.get(rows.len() / 2).map_or(0, StringRecord::len);
        let is_data = |column: &usize| mostly(&rows, |row| begins_with_digit(row, *column));
        let columns = Vec::from_iter((0..width).filter(is_data));
        let is_first = |row: &StringRecord| {
            let is_filled = |column: &usize| {
                begins_with_digit(row, *column) || row.get(*column).is_some_and(numbers::is_gap)
            };
            columns.iter().all(is_filled)
                && columns.iter().any(|column| begins_with_digit(row, *column))
        };
        let mut first = rows.iter().position(is_first).ok_or("it has no rows of numbers")?;
        // A row whose time is written like the next one's is data too, even if it has a bad value.
        while first > 0
            && columns.first().is_some_and(|it| are_times_alike(&rows[first - 1..=first], *it))
        {
            first -= 1;
        }
        let headings = rows.drain(..first).rfind(|row| !row.iter().all(is_unit));
        let table = Self { headings, rows, has_commas_between: separator == b',' };
        table.check_widths().map(|()| table)
    }

    fn check_widths(&self) -> Result<(), String> {
        let filled = |row: &StringRecord| {
            row.iter()
                .enumerate()
                .filter(|(_, cell)| !cell.is_empty())
                .last()
                .map_or(0, |(last, _)| last + 1)
        };
        // A title of one cell says nothing about the columns.
        let headings = self.headings.as_ref().map(StringRecord::len);
        let is_title = headings == Some(1)
            && self.rows.iter().all(|row| row[0].parse::<u64>().is_err() || row[0].len() >= 10);
        let most = headings.filter(|_| !is_title).unwrap_or(self.width());
        match self.rows.iter().find(|row| filled(row) > most) {
            Some(row) => Err(format!(
                "line {} has {} cells where {most} are expected. If numbers have a decimal comma, \
                 separate the cells with semicolons",
                line_of(row),
                row.len()
            )),
            None => Ok(()),
        }
    }

    pub fn width(&self) -> usize {
        self.rows[self.rows.len() / 2].len()
    }

    pub fn heading(&self, column: usize) -> String {
        let headings = self.headings.as_ref().filter(|row| row.len() >= self.width());
        let own = headings.and_then(|row| row.get(column)).filter(|heading| !heading.is_empty());
        own.map_or_else(|| format!("column {}", column + 1), Into::into)
    }

    pub fn cells(&self, column: usize) -> impl Iterator<Item = &str> + Clone {
        self.rows.iter().map(move |row| row.get(column).unwrap_or_default())
    }

    /// Whether most of the column's cells pass the test, leaving out the empty ones.
    pub fn is_mostly(&self, column: usize, test: impl Fn(&str) -> bool) -> bool {
        mostly(&Vec::from_iter(self.cells(column).filter(|cell| !numbers::is_gap(cell))), |cell| {
            test(cell)
        })
    }

    pub fn is_numeric(&self, column: usize) -> bool {
        self.is_mostly(column, numbers::is_number)
    }

    /// Describes a cell that cannot be read.
    pub fn fault(&self, row: usize, cell: &str, expected: &str) -> String {
        let cell: String = cell.chars().take(60).collect();
        format!("line {}: {cell:?} is not {expected}", line_of(&self.rows[row]))
    }
}

fn is_unit(cell: &str) -> bool {
    UNITS.contains(&cell.trim_matches(['(', ')', '[', ']']).to_lowercase().as_str())
}

/// Whether these rows' cells are as long as a date at least, and differ only in their digits.
fn are_times_alike(rows: &[StringRecord], column: usize) -> bool {
    let shape = |row: &StringRecord| {
        row.get(column).unwrap_or_default().replace(|it: char| it.is_ascii_digit(), "0")
    };
    rows.iter().all(|row| shape(row).len() >= 8 && shape(row) == shape(&rows[0]))
}

fn line_of(row: &StringRecord) -> u64 {
    row.position().map_or(0, csv::Position::line)
}

fn mostly<T>(all: &[T], test: impl Fn(&T) -> bool) -> bool {
    let sample = all.iter().step_by(all.len().div_ceil(SAMPLE).max(1));
    2 * sample.clone().filter(|it| test(it)).count() > sample.count()
}
