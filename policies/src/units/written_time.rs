//! Dates and times of day, as people and spreadsheets write them.

use std::str::FromStr;

use jiff::civil::{Date, DateTime, Time};

/// The forms of a date that have only one reading, once their separators have become spaces.
const DATES: [&str; 6] = ["%Y %m %d", "%Y %b %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"];
const TIMES: [&str; 4] = ["%H:%M", "%H:%M:%S%.f", "%I:%M %p", "%I:%M:%S%.f %p"];

/// Which comes first in a date such as `06/12/2027`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

/// A date with an optional time, in no zone. `24:00` counts as no time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WrittenTime {
    pub date: Date,
    pub time: Option<Time>,
}

impl WrittenTime {
    pub fn start(self) -> DateTime {
        self.date.to_datetime(self.time.unwrap_or(Time::MIN))
    }

    /// Reads a time of day. A UTC offset is refused rather than ignored.
    pub fn time_of_day(text: &str) -> Option<Time> {
        TIMES.iter().find_map(|form| Time::strptime(form, text.trim()).ok())
    }

    /// Reads the text, taking a date that is all numbers and ends in its year in this order.
    pub fn read(text: &str, order: DateOrder) -> Option<Self> {
        // The time begins with the digits before the first colon.
        let before_colon = text.split(':').next()?;
        let date = match before_colon.len() < text.len() {
            true => before_colon.trim_end_matches(|it: char| it.is_ascii_digit()),
            false => text,
        };
        let time = match text[date.len()..].trim() {
            "" | "24:00" => None,
            clock => Some(Self::time_of_day(clock)?),
        };
        let words = date.trim_end_matches(['T', 't']).split([' ', '-', '/', '.', ',']);
        let date = Vec::from_iter(words.filter(|word| !word.is_empty())).join(" ");
        let numeric = if order == DateOrder::DayFirst { "%d %m %Y" } else { "%m %d %Y" };
        // `%Y` also takes a short number, which could as well be a day.
        let has_full_year = |date: &Date| date.year() >= 1000;
        let mut readings =
            DATES.iter().chain([&numeric]).flat_map(|form| Date::strptime(form, &date));
        Some(Self { date: readings.find(has_full_year)?, time })
    }
}

impl FromStr for WrittenTime {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match [DateOrder::DayFirst, DateOrder::MonthFirst].map(|order| Self::read(text, order)) {
            [Some(one), Some(other)] if one != other => Err(format!(
                "{text:?} could mean {} or {}: write the year first",
                one.date, other.date
            )),
            [one, other] => one
                .or(other)
                .ok_or_else(|| format!("{text:?} is not \"YYYY-MM-DD\" or \"YYYY-MM-DD HH:MM\"")),
        }
    }
}
