//! Numbers as different programs and countries write them.

use super::table::Table;
use crate::units::Bytes;

const GAPS: [&str; 8] = ["", "-", "nan", "null", "n/a", "#n/a", "na", "undefined"];

pub fn is_gap(cell: &str) -> bool {
    GAPS.iter().any(|gap| cell.eq_ignore_ascii_case(gap))
}

pub fn is_number(cell: &str) -> bool {
    [',', '.'].into_iter().any(|decimal_mark| read(cell, decimal_mark).is_some())
}

/// Reads a number, which may have `%` or a unit of memory after it.
pub fn read(cell: &str, decimal_mark: char) -> Option<f64> {
    let grouping = if decimal_mark == ',' { '.' } else { ',' };
    let is_kept = |it: &char| *it != grouping && *it != '\'' && !it.is_whitespace();
    let text =
        cell.trim_end_matches('%').chars().filter(is_kept).collect::<String>().replace(',', ".");
    let size = || text.parse::<Bytes>().ok().map(|size| size.0 as f64);
    text.parse().ok().or_else(size).filter(|number: &f64| number.is_finite())
}

pub fn read_column(table: &Table, column: usize) -> Result<Vec<Option<f64>>, String> {
    let mark = decimal_mark(table, column)?;
    let value = |(row, cell): (usize, &str)| match read(cell, mark) {
        _ if is_gap(cell) => Ok(None),
        Some(number) if number >= 0.0 => Ok(Some(number)),
        _ => Err(table.fault(row, cell, "a number of 0 or more")),
    };
    table.cells(column).enumerate().map(value).collect()
}

/// Goes by the first cell that can be read in only one way.
fn decimal_mark(table: &Table, column: usize) -> Result<char, String> {
    let evidence = |cell: &str| {
        let (before, after) = cell.rsplit_once([',', '.'])?;
        let (last, other) =
            if cell[before.len()..].starts_with(',') { (',', '.') } else { ('.', ',') };
        let digits = after.chars().take_while(char::is_ascii_digit).count();
        let could_group =
            digits == 3 && (1..=3).contains(&before.len()) && !before.starts_with('0');
        if before.contains(last) { Some(other) } else { (!could_group).then_some(last) }
    };
    let cells = || table.cells(column).filter(|cell| !is_gap(cell));
    let has = |mark| cells().any(|cell| cell.contains(mark));
    match cells().find_map(evidence) {
        Some(mark) => Ok(mark),
        None if !has(',') => Ok('.'),
        // If every cell has the comma, the other reading differs only in its unit.
        None if !table.has_commas_between || cells().all(|cell| cell.contains(',')) => Ok(','),
        None => Err(format!(
            "the commas in {:?} could mark decimals or thousands: export plain numbers",
            table.heading(column)
        )),
    }
}
