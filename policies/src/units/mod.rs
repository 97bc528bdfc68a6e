//! Typed quantities, and how an operator spells them.

mod bit_rate;
mod cpu_list;
mod written_time;

use std::fmt::{self, Display};
use std::iter::Sum;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use bit_rate::BitRate;
pub use cpu_list::CpuList;
pub use written_time::{DateOrder, WrittenTime};

/// An amount of memory or data. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Bytes(pub u64);

impl Bytes {
    pub const ZERO: Self = Self(0);

    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    pub fn times(self, factor: f64) -> Self {
        Self((self.0 as f64 * factor) as u64)
    }
}

impl Add for Bytes {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Bytes {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}

impl Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shift, unit) = match self.0 {
            0..0x400 => return write!(f, "{} B", self.0),
            0x400..0x10_0000 => (10, "KiB"),
            0x10_0000..0x4000_0000 => (20, "MiB"),
            _ => (30, "GiB"),
        };
        let tenths = (self.0 as f64 / f64::from(1 << shift) * 10.0).round();
        write!(f, "{} {unit}", tenths / 10.0)
    }
}

impl FromStr for Bytes {
    type Err = String;

    /// Parses a size. `MB` is decimal. `MiB`, `Mi` and, as in systemd and cgroup files, `M` are binary.
    fn from_str(text: &str) -> Result<Self, String> {
        let size = text.trim().to_ascii_lowercase();
        if size != "0" && size.ends_with(|last: char| last.is_ascii_digit()) {
            return Err(format!("{text:?} has no unit: write a size such as \"512 MiB\""));
        }
        let decimal = size.ends_with('b') && !size.ends_with("ib");
        let units = parse_size::Config::new();
        if decimal { units.with_decimal() } else { units.with_binary() }
            .parse_size(&size)
            .map(Self)
            .map_err(|_| format!("{text:?} is not a size such as \"512 MiB\" or \"1.5 GiB\""))
    }
}

/// Available memory less the reserve, in bytes. Negative once the reserve is being used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Headroom(pub i64);

impl Headroom {
    pub const ZERO: Self = Self(0);

    pub fn surplus(self) -> Bytes {
        Bytes(self.0.max(0).unsigned_abs())
    }

    pub fn deficit(self) -> Bytes {
        Bytes(self.0.min(0).unsigned_abs())
    }
}

impl Add<Bytes> for Headroom {
    type Output = Self;
    fn add(self, amount: Bytes) -> Self {
        Self(self.0.saturating_add_unsigned(amount.0))
    }
}

impl Sub<Bytes> for Headroom {
    type Output = Self;
    fn sub(self, amount: Bytes) -> Self {
        Self(self.0.saturating_sub_unsigned(amount.0))
    }
}

impl Display for Headroom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.0 < 0 { "-" } else { "" };
        write!(f, "{sign}{}", Bytes(self.0.unsigned_abs()))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Percent(pub f64);

impl Percent {
    /// Returns `part` as a share of `whole`, or zero if `whole` is not positive.
    pub fn ratio(part: f64, whole: f64) -> Self {
        Self(if whole > 0.0 { part / whole * 100.0 } else { 0.0 })
    }

    pub fn of(self, whole: Bytes) -> Bytes {
        whole.times(self.0 / 100.0)
    }
}

impl Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", (self.0 * 10.0).round() / 10.0)
    }
}

impl FromStr for Percent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.trim()
            .strip_suffix('%')
            .and_then(|number| number.trim_end().parse().ok())
            .filter(|number| (0.0..=100.0).contains(number))
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a percentage from \"0%\" to \"100%\""))
    }
}

/// CPU, in thousandths of a core.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Millicores(pub u64);

impl Millicores {
    pub fn of_cores(cores: f64) -> Self {
        Self((cores * 1000.0).round() as u64)
    }

    pub fn cores(self) -> f64 {
        self.0 as f64 / 1000.0
    }

    pub fn times(self, factor: f64) -> Self {
        Self::of_cores(self.cores() * factor)
    }
}

impl Display for Millicores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.cores(), if self.0 == 1000 { "core" } else { "cores" })
    }
}

impl FromStr for Millicores {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
        let scale = match unit.trim_end_matches('s') {
            "" | "core" | "vcore" | "cpu" => Some(1.0),
            "m" | "millicore" => Some(0.001),
            _ => None,
        };
        let cores = number.trim_end().parse::<f64>().ok().zip(scale).map(|(it, scale)| it * scale);
        (cores.filter(|cores| *cores >= 0.0).map(Self::of_cores)).ok_or_else(|| {
            format!("{text:?} is not an amount of CPU such as \"2 cores\" or \"500m\"")
        })
    }
}

/// A multiplier.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Factor(pub f64);

impl FromStr for Factor {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let scale = if text.trim().ends_with('%') { 100.0 } else { 1.0 };
        let number = text.trim().trim_end_matches(['x', 'X', '%']).trim_end().parse::<f64>().ok();
        (number.filter(|it| it.is_finite() && *it > 0.0).map(|it| Self(it / scale)))
            .ok_or_else(|| format!("{text:?} is not a factor above zero, such as 1.5"))
    }
}

/// An amount of CPU, memory or bandwidth, for arithmetic that is the same for each.
pub trait Quantity: Copy + Ord + Default + Display + FromStr<Err = String> {
    fn value(self) -> f64;
    fn of_value(value: f64) -> Self;
}

impl Quantity for Bytes {
    fn value(self) -> f64 {
        self.0 as f64
    }

    fn of_value(value: f64) -> Self {
        Self(value as u64)
    }
}

impl Quantity for Millicores {
    fn value(self) -> f64 {
        self.cores()
    }

    fn of_value(value: f64) -> Self {
        Self::of_cores(value)
    }
}

/// A size, or a share of something that the setting names.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Amount<T = Bytes> {
    Size(T),
    Share(Percent),
}

impl<T: Quantity> Amount<T> {
    pub fn of(self, whole: T) -> T {
        match self {
            Self::Size(size) => size,
            Self::Share(share) => T::of_value(whole.value() * (share.0 / 100.0)),
        }
    }
}

impl<T: Quantity> Display for Amount<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Size(size) => size.fmt(f),
            Self::Share(share) => share.fmt(f),
        }
    }
}

impl<T: Quantity> FromStr for Amount<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('%') {
            text.parse().map(Self::Share)
        } else {
            text.parse().map(Self::Size)
        }
    }
}

/// A length of time in a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span(pub Duration);

impl Span {
    pub const fn millis(count: u64) -> Self {
        Self(Duration::from_millis(count))
    }

    pub const fn secs(count: u64) -> Self {
        Self(Duration::from_secs(count))
    }
}

impl Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        humantime::parse_duration(&text.trim().to_ascii_lowercase())
            .map(Self)
            .map_err(|_| format!("{text:?} is not a duration such as \"500ms\", \"10s\" or \"5m\""))
    }
}

/// Nanoseconds on a monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(pub u64);

impl Moment {
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// The kernel's id of a cgroup. Unlike a path, it is never reused before a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CgroupId(pub u64);

/// A name that a workload may have chosen for itself, made safe to print.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "String")]
pub struct Name(Arc<str>);

impl Name {
    pub fn new(text: &str) -> Self {
        let mut safe = String::with_capacity(text.len());
        for character in text.chars() {
            // The characters in these two ranges change the direction of the text around them.
            if character.is_control()
                || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
            {
                safe.extend(character.escape_unicode());
            } else {
                safe.push(character);
            }
        }
        Self(safe.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<String> for Name {
    fn from(text: String) -> Self {
        Self::new(&text)
    }
}

impl Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
