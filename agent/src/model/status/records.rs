//! The audit records that report a change in the status of memory.

use levee_policies::decision::Figures;
use levee_policies::memory::drop_off::Cause;

use super::{BackingOff, PoolStatus};
use crate::model::audit::{Action, Record};

impl Record {
    pub fn of_drop_off(PoolStatus { pool, outlook, .. }: &PoolStatus) -> Self {
        let falling = outlook.falling_bytes_per_second;
        let why = match outlook.drop_off {
            None => "memory is no longer short".into(),
            Some(Cause::Reserve) => "the reserve is reached".into(),
            Some(Cause::HighUse) => format!("{} of memory is in use", pool.used()),
            Some(Cause::Slope) => format!(
                "at {falling} a second the reserve is {:.1} s away",
                outlook.seconds_left.unwrap_or_default()
            ),
        };
        let action =
            if outlook.drop_off.is_some() { Action::DropOff } else { Action::DropOffEnded };
        let figures = Figures {
            pool: Some(pool.clone()),
            falling_bytes_per_second: Some(falling),
            ..Figures::default()
        };
        Self {
            rule: outlook.drop_off.map(|cause| cause.to_string()),
            figures,
            ..Self::new(action, format!("{why}: {pool}"))
        }
    }

    pub fn of_back_off(waiting: &BackingOff) -> Self {
        let (workload, job) = (Some(waiting.workload.clone()), Some(waiting.job.clone()));
        Self { workload, job, ..Self::new(Action::BackOff, waiting.to_string()) }
    }
}
