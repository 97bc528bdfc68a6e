//! The page cache that `memory.min` keeps the kernel from reclaiming.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use levee_policies::memory::available::Protection;
use levee_policies::units::{Bytes, Moment};

use super::{Cgroup, keyed};
use crate::sys;

/// The most cgroups that one reading visits. Where it stops short, a parent's protection is assumed
/// to cover its whole subtree.
const MAX_VISITED: usize = 1024;
/// Readings take at most 1/`DUTY` of the time.
const DUTY: u32 = 20;
/// How often to look for a `memory.min` where none was found.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);

/// The latest reading of the protected page cache below one cgroup.
#[derive(Default)]
pub struct ProtectedCache {
    pub amount: Bytes,
    has_protection: bool,
    read_at: Moment,
    interval: Duration,
}

impl ProtectedCache {
    /// Returns the protected cache. It is read again if a reading is due, or if `must_be_fresh` is
    /// set and anything is protected.
    pub fn refresh(&mut self, pool: &Cgroup, must_be_fresh: bool) -> Bytes {
        let began = sys::now();
        if began.since(self.read_at) >= self.interval || (must_be_fresh && self.has_protection) {
            let tops = pool.protected_children(&mut { MAX_VISITED });
            self.amount = tops.iter().map(Protection::protected_cache).sum();
            (self.has_protection, self.read_at) = (!tops.is_empty(), began);
            let least = if self.has_protection { Duration::ZERO } else { IDLE_INTERVAL };
            self.interval = (sys::now().since(began) * DUTY).max(least);
        }
        self.amount
    }
}

impl Cgroup {
    /// Returns the page cache that the cgroup's `memory.min` would protect if its ancestors allowed
    /// it in full.
    pub fn protected_cache(&self) -> Bytes {
        let min = self.read("memory.min").ok().and_then(|text| parse_min(&text));
        let protection = min.and_then(|min| self.protection(min, &mut { MAX_VISITED }));
        protection.map_or(Bytes::ZERO, |it| it.protected_cache())
    }

    fn protected_children(&self, visits_left: &mut usize) -> Vec<Protection> {
        let children = self.children().unwrap_or_default().into_iter().take(*visits_left);
        let protection = |(_, name): (_, OsString)| {
            *visits_left = visits_left.saturating_sub(1);
            // Most children have no protection, and reading one file costs less than opening them.
            let min =
                parse_min(&super::read(&self.dir, Path::new(&name).join("memory.min")).ok()?)?;
            self.open(name).ok()?.protection(min, visits_left)
        };
        children.filter_map(protection).collect()
    }

    fn protection(&self, min: Bytes, visits_left: &mut usize) -> Option<Protection> {
        let (stat, children) =
            (self.read("memory.stat").ok()?, self.protected_children(visits_left));
        let is_leaf = self.read("cgroup.subtree_control").is_ok_and(|it| !it.contains("memory"));
        Some(Protection {
            min,
            charged: self.charged()?,
            cache: Bytes(keyed(&stat, "active_file")? + keyed(&stat, "inactive_file")?),
            children,
            covers_subtree: is_leaf || self.tree.options.recursive_protection || *visits_left == 0,
        })
    }
}

/// Parses the text of `memory.min`. Returns `None` if it protects nothing.
fn parse_min(text: &str) -> Option<Bytes> {
    match text.trim() {
        "0" => None,
        "max" => Some(Bytes(u64::MAX)),
        size => size.parse().ok().map(Bytes),
    }
}
