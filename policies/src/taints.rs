//! The OOM taint: keeping new offline work off a node that has run out of memory.
//!
//! An event sets it. It clears once every pool has stayed below a level of use, with its reserve
//! whole, for a set time, so it cannot flap. A pool that cannot be read keeps it set.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::settings::{Mode, OomTaint};
use crate::snapshot::Pool;
use crate::units::{Headroom, Moment};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Taint {
    Oom,
}

impl Taint {
    pub const ALL: [Self; 1] = [Self::Oom];
}

impl Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    KernelOom,
    ExtremeKill,
    NoRelief,
}

impl Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::KernelOom => "the kernel's OOM killer ran",
            Self::ExtremeKill => "an ExtremeKill was needed",
            Self::NoRelief => "no eviction can restore the reserve",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Set(Cause),
    Cleared,
}

#[derive(Debug, Default)]
pub struct Oom {
    set: bool,
    calm_since: Option<Moment>,
}

impl Oom {
    /// The state after a restart. The wait to clear begins again.
    pub fn restored(set: bool) -> Self {
        Self { set, calm_since: None }
    }

    /// `cause` is whatever has happened since the last step. `pools` is `None` if any is unread.
    pub fn step(
        &mut self,
        settings: &OomTaint,
        cause: Option<Cause>,
        pools: Option<&[Pool]>,
        now: Moment,
    ) -> Option<Change> {
        if settings.mode == Mode::Off {
            return std::mem::take(&mut self.set).then_some(Change::Cleared);
        }
        if let Some(cause) = cause {
            self.calm_since = None;
            return (!std::mem::replace(&mut self.set, true)).then_some(Change::Set(cause));
        }
        let is_calm =
            |it: &Pool| it.used() < settings.clear_below && it.headroom() > Headroom::ZERO;
        if !self.set || !pools.is_some_and(|pools| pools.iter().all(is_calm)) {
            self.calm_since = None;
            return None;
        }
        self.set = now.since(*self.calm_since.get_or_insert(now)) < settings.clear_after.0;
        (!self.set).then_some(Change::Cleared)
    }
}
