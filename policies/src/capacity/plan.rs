//! Plans: caps on capacity by time of day and weekday, or between two dates.
//!
//! Times are those on the clocks of the plan's zone. Where a change of daylight saving skips or
//! repeats one, the window takes the reading that makes it longer.

use std::fmt::{self, Display};
use std::str::FromStr;

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use serde::Deserialize;

use crate::settings::{parsed, parsed_some};
use crate::units::{Amount, BitRate, Millicores, Name, Span, WrittenTime};

const DAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Entry")]
pub struct Plan {
    pub name: Name,
    /// The cap on CPU: a size, or a share of the physical size.
    pub cpu: Option<Amount<Millicores>>,
    pub memory: Option<Amount>,
    /// The cap on the network allowance: a rate, or a share of the link.
    pub network: Option<Amount<BitRate>>,
    window: Window,
    zone: TimeZone,
    lead: Span,
}

#[derive(Clone, Debug, PartialEq)]
enum Window {
    /// A window that begins on each of `days`, counted from Monday, and ends within a day.
    Weekly {
        days: [bool; 7],
        from: Time,
        until: Time,
    },
    Once {
        from: DateTime,
        until: DateTime,
    },
}

impl Plan {
    pub fn is_in_force(&self, now: Timestamp) -> bool {
        let soon = now.saturating_add(self.lead.0).unwrap_or(Timestamp::MAX);
        let covers = |from: DateTime, until: DateTime| {
            let start = self.zone.to_ambiguous_timestamp(from).earlier();
            let end = self.zone.to_ambiguous_timestamp(until).later();
            start.is_ok_and(|start| start <= soon) && end.is_ok_and(|end| now < end)
        };
        match self.window {
            Window::Once { from, until } => covers(from, until),
            Window::Weekly { days, from, until } => {
                // This range of dates covers every weekday, so a longer lead would find nothing more.
                let today = self.zone.to_datetime(now).date();
                let dates = (-2..=8).filter_map(|offset| today.checked_add(offset.days()).ok());
                dates.filter(|day| days[day.weekday().to_monday_zero_offset() as usize]).any(
                    |day| {
                        let last = if until > from { Ok(day) } else { day.tomorrow() };
                        last.is_ok_and(|last| {
                            covers(day.to_datetime(from), last.to_datetime(until))
                        })
                    },
                )
            }
        }
    }
}

impl Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.name)?;
        self.cpu.iter().try_for_each(|cap| write!(f, "CPU {cap}, "))?;
        self.memory.iter().try_for_each(|cap| write!(f, "memory {cap}, "))?;
        self.network.iter().try_for_each(|cap| write!(f, "network {cap}, "))?;
        match &self.window {
            Window::Once { from, until } => write!(f, "{from:.0} to {until:.0}")?,
            Window::Weekly { days, from, until } => {
                let mut chosen = DAYS.iter().zip(days).filter(|(_, chosen)| **chosen);
                chosen.try_for_each(|(day, _)| write!(f, "{day:.3} "))?;
                write!(f, "{from} to {until}")?;
            }
        }
        write!(f, " in {}, from {} ahead", self.zone.iana_name().unwrap_or("UTC"), self.lead)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: Option<Name>,
    #[serde(deserialize_with = "parsed")]
    time_zone: Zone,
    days: Option<Vec<String>>,
    #[serde(default, deserialize_with = "parsed_some")]
    from: Option<Edge>,
    #[serde(default, deserialize_with = "parsed_some")]
    until: Option<Edge>,
    #[serde(default, deserialize_with = "parsed_some")]
    lead: Option<Span>,
    #[serde(default, deserialize_with = "parsed_some")]
    cpu: Option<Amount<Millicores>>,
    #[serde(default, deserialize_with = "parsed_some")]
    memory: Option<Amount>,
    #[serde(default, deserialize_with = "parsed_some")]
    network: Option<Amount<BitRate>>,
}

impl TryFrom<Entry> for Plan {
    type Error = String;

    fn try_from(entry: Entry) -> Result<Self, String> {
        let Entry { name, time_zone: Zone(zone), days, from, until, lead, cpu, memory, network } =
            entry;
        if cpu.is_none() && memory.is_none() && network.is_none() {
            return Err("a plan needs `cpu`, `memory` or `network`, which are its caps".into());
        }
        let midnight = Edge::Daily(Time::midnight());
        let window = match (from.unwrap_or(midnight), until.unwrap_or(midnight), days) {
            (Edge::Daily(from), Edge::Daily(until), days) => {
                let days = days.as_deref().map_or(Ok([true; 7]), weekdays)?;
                Window::Weekly { days, from, until }
            }
            (Edge::Dated(day, time), Edge::Dated(last_day, last_time), None) => {
                let from = day.to_datetime(time.unwrap_or(Time::MIN));
                let until = last_day.to_datetime(last_time.unwrap_or(Time::MAX));
                if until <= from {
                    return Err("`until` must come after `from`".into());
                }
                Window::Once { from, until }
            }
            _ => {
                return Err("`from` and `until` must both be times, or dates with no `days`".into());
            }
        };
        let (name, lead) = (name.unwrap_or(Name::new("unnamed")), lead.unwrap_or(Span::secs(1800)));
        Ok(Self { name, cpu, memory, network, window, zone, lead })
    }
}

/// Parses a list of weekdays, each of which is a day or a range such as `mon-fri`.
fn weekdays(names: &[String]) -> Result<[bool; 7], String> {
    let index = |name: &str| {
        let lower = name.trim().to_ascii_lowercase();
        (DAYS.iter().position(|day| lower.len() >= 3 && day.starts_with(&lower)))
            .ok_or_else(|| format!("`days`: {name:?} is not a day such as \"mon\" or \"Monday\""))
    };
    let mut days = [false; 7];
    for name in names {
        let (first, last) = name.split_once('-').unwrap_or((name, name));
        let (first, last) = (index(first)?, index(last)?);
        (0..=(last + 7 - first) % 7).for_each(|offset| days[(first + offset) % 7] = true);
    }
    days.contains(&true).then_some(days).ok_or("`days` is empty: leave it out for every day".into())
}

struct Zone(TimeZone);

impl FromStr for Zone {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        (TimeZone::get(text.trim()).map(Self))
            .map_err(|_| format!("{text:?} is not a time zone such as \"Europe/Paris\" or \"UTC\""))
    }
}

#[derive(Clone, Copy)]
enum Edge {
    Daily(Time),
    /// A date with an optional time. Without a time, the window takes in the whole day.
    Dated(Date, Option<Time>),
}

impl FromStr for Edge {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim() == "24:00" {
            return Ok(Self::Daily(Time::midnight()));
        }
        match WrittenTime::time_of_day(text) {
            Some(time) => Ok(Self::Daily(time)),
            None => text.parse().map(|WrittenTime { date, time }| Self::Dated(date, time)).map_err(
                |why| format!("{why}. A daily window takes \"HH:MM\". All are in `time_zone`"),
            ),
        }
    }
}
