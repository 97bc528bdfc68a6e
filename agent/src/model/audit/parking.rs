//! The records of the remedies that come before an eviction.

use levee_policies::decision::Figures;
use levee_policies::memory::parking::{Change, Ending, Parked, Reason};
use levee_policies::snapshot::Pool;
use levee_policies::units::Bytes;

use super::grounds::{duration, standing};
use super::{Action, Record};

impl Record {
    /// Returns `None` for a change that is not worth a record: the end of a wait that was only
    /// observed, or of one whose job has gone.
    pub(crate) fn of_parking(
        change: &Change,
        pool: Option<Pool>,
        is_for_real: bool,
    ) -> Option<Self> {
        let figures = Figures { pool, ..Figures::default() };
        let (workload, record) = match change {
            Change::Parked(Parked { workload, reason, needs, .. }) => {
                let verb = if is_for_real { "parked" } else { "would have parked" };
                let why = match reason {
                    Reason::NoRoom => {
                        format!("until other jobs finish: it has just grown by {needs}")
                    }
                    Reason::TakingTurns => {
                        format!("so that growing jobs take turns: it has just grown by {needs}")
                    }
                    Reason::PagedOut => "to page it out: online work needs the memory".into(),
                };
                let summary = format!("{verb} {} {why}, and {}", workload.name, standing(&figures));
                (
                    workload,
                    Self { rule: Some(reason.to_string()), ..Self::new(Action::Park, summary) },
                )
            }
            Change::Resumed { .. } if !is_for_real => return None,
            Change::Resumed { workload, waited, ending } => {
                let why = match ending {
                    Ending::HasRoom => "there is room for it",
                    Ending::TimeIsUp => "it has waited as long as it may",
                    Ending::NothingToWaitFor => {
                        "no running job has enough memory to be worth waiting for"
                    }
                    Ending::DidNotStop => "freezing did not stop its growth",
                    Ending::CalledFor => "its supervisor needs it to run",
                    Ending::CannotBePagedOut => "paging it out freed no memory",
                    Ending::NotPermitted => "it may no longer be parked",
                    Ending::Gone => return None,
                };
                let waited = duration(waited.as_secs_f64());
                (
                    workload,
                    Self::new(
                        Action::Unpark,
                        format!("resumed {} after {waited}: {why}", workload.name),
                    ),
                )
            }
        };
        let (job, workload) = (Some(workload.job().clone()), Some(workload.name.clone()));
        Some(Self { dry_run: !is_for_real, workload, job, figures, ..record })
    }

    pub(crate) fn of_cache_reclaim(freed: Bytes) -> Self {
        let summary = format!(
            "reclaimed {freed} of offline work's page cache since the last such record, as less than half of the reserve was free"
        );
        Self::new(Action::ReclaimCache, summary)
    }
}
