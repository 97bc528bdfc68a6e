//! Noticing a memory probe that is attached and never runs.
//!
//! A compiler may inline the function that the probe hooks, and leave its symbol in place. Workloads
//! then grow while the probe counts no charge at all.

use crate::interval::Interval;
use crate::units::Bytes;

/// The growth with no counted charge that shows the probe to be silent. It is far more than the
/// kernel charges from its per-CPU stock, without calling the hooked function.
const ENOUGH: Bytes = Bytes::mib(64);

#[derive(Debug, Default)]
pub struct State {
    grown: Bytes,
    has_counted: bool,
}

impl State {
    pub fn step(&mut self, interval: &Interval<'_>) {
        if self.has_counted {
            return;
        }
        for pair in &interval.pairs {
            // Without the memory controller nothing is charged, and no cache is known.
            let Some(charged) =
                pair.after.signals.charged_bytes.filter(|_| pair.after.cache.is_some())
            else {
                continue;
            };
            if charged > Bytes::ZERO {
                self.has_counted = true;
                return;
            }
            let sizes = pair.after.memory.zip(pair.before.memory).filter(|_| !pair.is_newborn());
            self.grown =
                self.grown + sizes.map_or(Bytes::ZERO, |(now, then)| now.total() - then.total());
        }
    }

    pub fn is_silent(&self) -> bool {
        !self.has_counted && self.grown >= ENOUGH
    }
}
