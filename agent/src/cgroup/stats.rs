//! The kernel's own counters, which stand in for probes that did not load.

use levee_policies::snapshot::{Disk, Transfers};
use levee_policies::units::Bytes;

use super::Cgroup;

/// The number on the line that starts with `key`, in a file of `key number` lines.
pub fn keyed(text: &str, key: &str) -> Option<u64> {
    lines(text).find_map(|line| number(line.strip_prefix(key.as_bytes())?.strip_prefix(b" ")?))
}

/// Splits text into lines of bytes. The kernel's files are ASCII, and searching them as characters
/// would take a tenth of the agent's time.
pub fn lines(text: &str) -> impl Iterator<Item = &[u8]> {
    text.as_bytes().split(|byte| *byte == b'\n')
}

pub fn number(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// The numbers in a list of ranges, such as `0-3,8`.
pub fn number_list(text: &str) -> Option<Vec<u32>> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    Some(
        text.trim()
            .split(',')
            .map(range)
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect(),
    )
}

/// Returns the value of `key` in a line of `key=number` pairs.
fn assigned(line: &str, key: &str) -> Option<u64> {
    line.split(' ').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
}

impl Cgroup {
    pub fn counter(&self, file: &str, key: &str) -> Option<u64> {
        keyed(&self.read(file).ok()?, key)
    }

    /// Seconds for which some task has been stalled, from a PSI file such as `cpu.pressure`.
    pub fn pressure(&self, file: &str) -> Option<f64> {
        Some(assigned(self.read(file).ok()?.lines().next()?, "total")? as f64 / 1e6)
    }

    pub fn disks(&self) -> Option<Vec<Disk>> {
        let disk = |line: &str| {
            let transfers = |bytes, operations| {
                Some(Transfers {
                    bytes: Bytes(assigned(line, bytes)?),
                    operations: assigned(line, operations)?,
                    latency_seconds: None,
                })
            };
            Some(Disk {
                device: line.split(' ').next()?.to_owned(),
                read: transfers("rbytes", "rios")?,
                write: transfers("wbytes", "wios")?,
            })
        };
        Some(self.read("io.stat").ok()?.lines().filter_map(disk).collect())
    }
}
