//! Telling the rules and the audit log which limits were really set.

use crate::decision::Case;
use crate::settings::Mode;
use crate::snapshot::{Limit, Snapshot};
use crate::throttle::{Notice, Throttle};
use crate::units::CgroupId;

/// The result of setting a limit. It holds if Levee has set it, or if the cgroup's own is as tight.
#[derive(Clone, Debug)]
pub struct LimitResult {
    pub cgroup: CgroupId,
    pub limit: Limit,
    /// Why the limit does not hold.
    pub failure: Option<String>,
}

/// A new throttle whose result is now known, so that it can be audited.
pub struct AttemptedThrottle {
    pub throttle: Throttle,
    pub case: Case,
    /// Why the throttle could not be set.
    pub failure: Option<String>,
}

#[derive(Default)]
pub struct LimitResults {
    /// The throttles that a rule has begun, and whose result is not yet known.
    awaited: Vec<(Throttle, Case)>,
    failed: Vec<(CgroupId, Limit)>,
}

impl LimitResults {
    /// Returns a rule's notice if it can be audited now. The notice of a new throttle is kept until
    /// [`Self::take_results`] knows whether the throttle was set.
    pub fn admit(&mut self, notice: Notice, mode: Mode, snapshot: &Snapshot) -> Option<Notice> {
        match notice {
            // The network rule waits for the kernel's drops before it says anything.
            Notice::Throttled(Throttle { limit: Limit::Network(_), .. }, _) => Some(notice),
            Notice::Throttled(throttle, case) if mode == Mode::Enforce => {
                self.awaited.push((throttle, case));
                None
            }
            // A limit that was never set cannot have been lifted.
            Notice::Lifted(it, _) if snapshot.has_failed(it.workload.id, &it.limit) => None,
            notice => Some(notice),
        }
    }

    /// Forgets the throttles that are no longer among `wanted`, since they will have no result.
    pub fn keep_only(&mut self, wanted: &[(CgroupId, Limit)]) {
        self.awaited.retain(|(Throttle { workload, limit }, _)| {
            wanted.iter().any(|(id, wanted)| {
                (*id == workload.id || limit.is_shared()) && wanted.is_like(limit)
            })
        });
    }

    /// Takes the result of each limit that was last asked for.
    pub fn take_results(&mut self, results: &[LimitResult]) -> Vec<AttemptedThrottle> {
        let failed = results.iter().filter(|result| result.failure.is_some());
        self.failed = failed.map(|result| (result.cgroup, result.limit.clone())).collect();
        let mut attempted = Vec::new();
        for (throttle, case) in std::mem::take(&mut self.awaited) {
            let is_its = |result: &&LimitResult| {
                (result.cgroup == throttle.workload.id || throttle.limit.is_shared())
                    && result.limit.is_like(&throttle.limit)
            };
            // A shared limit has a result for each part of the offline tier, and any failure counts.
            match results.iter().filter(is_its).map(|result| result.failure.clone()).max() {
                Some(failure) => attempted.push(AttemptedThrottle { throttle, case, failure }),
                None => self.awaited.push((throttle, case)),
            }
        }
        attempted
    }

    pub fn is_awaiting(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// The limits that could not be set, for [`Snapshot::failed_limits`].
    pub fn failed(&self) -> &[(CgroupId, Limit)] {
        &self.failed
    }
}
