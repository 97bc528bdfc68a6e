//! Network bandwidth.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Quantity;

/// Bits a second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BitRate(pub u64);

impl BitRate {
    /// The lowest rate that Levee enforces. Below it, TCP's own retries exceed the rate.
    pub const LEAST: Self = Self(64_000);

    pub const fn mbit(count: u64) -> Self {
        Self(count.saturating_mul(1_000_000))
    }
}

impl Quantity for BitRate {
    fn value(self) -> f64 {
        self.0 as f64
    }

    fn of_value(value: f64) -> Self {
        Self(value.round() as u64)
    }
}

impl Display for BitRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scale, unit) = match self.0 {
            0..1_000_000 => (1e3, "kbit/s"),
            1_000_000..1_000_000_000 => (1e6, "Mbit/s"),
            _ => (1e9, "Gbit/s"),
        };
        write!(f, "{} {unit}", (self.0 as f64 / scale * 10.0).round() / 10.0)
    }
}

impl FromStr for BitRate {
    type Err = String;

    /// Parses a rate in any letter case. `Mb/s` and `MB/s` differ only in their case, and by a
    /// factor of eight, so both are refused.
    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let rate = lower.trim_end_matches("/sec").trim_end_matches("/s");
        let bits = ["bits", "bit", "bps"].iter().find_map(|unit| rate.strip_suffix(unit));
        let bytes = ["bytes", "byte"].iter().find_map(|unit| rate.strip_suffix(unit));
        let bytes = bytes.or(rate.strip_suffix('b').filter(|amount| amount.ends_with('i')));
        let (amount, bits_in_each) = match (bits, bytes) {
            (Some(amount), _) if !text.contains("Bps") => (amount, 1),
            (_, Some(amount)) => (amount, 8),
            _ => {
                return Err(format!(
                    "{text:?} does not say whether it is bits or bytes: write a rate such as \
                     \"20 Mbit/s\" or \"2.5 Mbyte/s\""
                ));
            }
        };
        let amount = parse_size::parse_size(amount.trim_end())
            .map_err(|_| format!("{text:?} is not a rate such as \"20 Mbit/s\""))?;
        Some(Self(amount.saturating_mul(bits_in_each)))
            .filter(|rate| *rate >= Self::LEAST)
            .ok_or_else(|| format!("{text:?} is below the lowest rate, {}", Self::LEAST))
    }
}
