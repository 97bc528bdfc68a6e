//! The cgroup settings that a throttle changes, each read and written as one piece of text.

use std::io;

use levee_policies::snapshot::{Direction, Limit};
use levee_policies::units::CpuList;
use serde::{Deserialize, Serialize};

use super::squeeze::LONGEST_WRITE;
use crate::cgroup::{Cgroup, is_gone};
use crate::sys;

const IDLE: &str = "idle";
const IDLE_FILE: &str = "cpu.idle";
const UNLIMITED: &str = "max";
/// The smallest CPU quota that the kernel accepts, in microseconds.
const LEAST_QUOTA: u64 = 1000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Knob {
    /// The value of `cpu.weight`, or [`IDLE`]. The two are one setting, because leaving idle
    /// priority resets the weight.
    CpuWeight,
    CpuMax,
    /// The value of `cpuset.cpus`, or nothing if that is only what is left of a pool.
    CpusetCpus,
    MemoryHigh,
    MemoryMax,
    /// One key on one line of `io.max`.
    IoMax {
        device: String,
        key: String,
    },
}

impl Knob {
    /// Returns `None` for a limit that no cgroup file holds.
    pub fn of(limit: &Limit) -> Option<Self> {
        Some(match limit {
            Limit::Network(_) => return None,
            Limit::CpuPool { .. } => Self::CpusetCpus,
            Limit::Idle | Limit::LeastWeight => Self::CpuWeight,
            Limit::Memory { .. } => Self::MemoryMax,
            Limit::Cpu { .. } => Self::CpuMax,
            Limit::Cache { .. } => Self::MemoryHigh,
            Limit::Disk { device, direction, .. } => {
                let key = if *direction == Direction::Read { "rbps" } else { "wbps" };
                Self::IoMax { device: device.clone(), key: key.into() }
            }
        })
    }

    pub fn file(&self) -> &'static str {
        match self {
            Self::CpuWeight => "cpu.weight",
            Self::CpuMax => "cpu.max",
            Self::CpusetCpus => "cpuset.cpus",
            Self::MemoryHigh => "memory.high",
            Self::MemoryMax => "memory.max",
            Self::IoMax { .. } => "io.max",
        }
    }

    pub fn read(&self, cgroup: &Cgroup) -> io::Result<String> {
        let text = || cgroup.read(self.file());
        Ok(match self {
            Self::CpuWeight if is_idle(cgroup) => IDLE.into(),
            Self::CpusetCpus => cgroup.own_cpus()?.to_string(),
            Self::CpuWeight | Self::CpuMax | Self::MemoryHigh | Self::MemoryMax => {
                text()?.trim().into()
            }
            Self::IoMax { device, key } => {
                let text = text()?;
                let line = text.lines().find(|line| line.split(' ').next() == Some(device));
                let mut pairs = line.unwrap_or("").split(' ').filter_map(|it| it.split_once('='));
                pairs.find(|(name, _)| name == key).map_or(UNLIMITED, |(_, value)| value).into()
            }
        })
    }

    pub fn write(&self, cgroup: &Cgroup, value: &str) -> io::Result<()> {
        match self {
            Self::CpuWeight if value == IDLE => cgroup.write(IDLE_FILE, "1"),
            Self::CpuWeight if is_idle(cgroup) => {
                cgroup.write(IDLE_FILE, "0").and_then(|()| cgroup.write(self.file(), value))
            }
            Self::CpuWeight | Self::CpuMax => cgroup.write(self.file(), value),
            Self::CpusetCpus => cgroup.set_cpus(value),
            Self::MemoryHigh | Self::MemoryMax => {
                sys::with_time_limit(LONGEST_WRITE, || cgroup.write(self.file(), value))?
            }
            Self::IoMax { device, key } => {
                cgroup.write(self.file(), &format!("{device} {key}={value}"))
            }
        }
    }
}

fn is_idle(cgroup: &Cgroup) -> bool {
    cgroup.read(IDLE_FILE).is_ok_and(|it| it.trim() == "1")
}

/// Returns the closest limit to `limit` that this kernel supports. Idle priority came with Linux 5.15.
/// `current` is the value that the limit's knob has now.
pub fn nearest<'a>(cgroup: &Cgroup, limit: &'a Limit, current: Option<&str>) -> &'a Limit {
    let lacks_idle =
        || current != Some(IDLE) && cgroup.read(IDLE_FILE).is_err_and(|error| is_gone(&error));
    if *limit == Limit::Idle && lacks_idle() { &Limit::LeastWeight } else { limit }
}

/// Returns the value that confines a cgroup to a pool, or `None` if it is confined enough already.
/// Someone else's choice of CPUs is never overwritten, since systemd would only set it again.
pub fn pool_value(cgroup: &Cgroup, pool: &CpuList, original: &str) -> io::Result<Option<String>> {
    let (own, available) =
        (original.parse::<CpuList>().map_err(io::Error::other)?, cgroup.available_cpus()?);
    if !own.is_empty() && !available.without(&own).is_empty() {
        return match own.without(pool).is_empty() {
            true => Ok(None),
            false => Err(io::Error::other(format!("someone else has set it to {original}"))),
        };
    }
    match pool.within(&available) {
        cpus if cpus == available => Ok(None),
        cpus if cpus.is_empty() => {
            Err(io::Error::other(format!("its parent has only the CPUs {available}")))
        }
        cpus => Ok(Some(cpus.to_string())),
    }
}

/// Returns the value that imposes `limit`, or `None` if `original` is at least as tight. Levee
/// never loosens a limit.
pub fn value(limit: &Limit, original: &str) -> Option<String> {
    let (own, period) = original.split_once(' ').unwrap_or((original, ""));
    let wanted = match limit {
        Limit::Idle => return (original != IDLE).then(|| IDLE.into()),
        Limit::LeastWeight if original == IDLE => return None,
        Limit::LeastWeight => 1,
        Limit::CpuPool { .. } | Limit::Network(_) => return None,
        // The kernel rounds down to a page, and the value must read back the same.
        Limit::Memory { memory_bytes } => memory_bytes.0.next_multiple_of(procfs::page_size()),
        Limit::Cpu { quota_millicores } => {
            (quota_millicores.0 * period.parse::<u64>().ok()? / 1000).max(LEAST_QUOTA)
        }
        Limit::Disk { bytes_per_second: size, .. } | Limit::Cache { memory_bytes: size } => size.0,
    };
    (own.parse().unwrap_or(u64::MAX) > wanted).then(|| format!("{wanted} {period}").trim().into())
}
