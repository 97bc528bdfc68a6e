//! Telling the throttler whose limits to leave off, because a killed victim has yet to exit.
//!
//! The reflex tells the throttler directly, and not through the control loop. Among thousands of jobs
//! that loop may be busy for most of a second, and a victim at idle priority would not run, or free any
//! memory, meanwhile.

use std::path::PathBuf;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Weak};

use crossbeam_queue::ArrayQueue;

use super::Job;

#[derive(Clone)]
pub(crate) struct Exemptions {
    /// The latest list of dying victims, until the throttler takes it.
    pub(super) newest_dying: Arc<ArrayQueue<Vec<PathBuf>>>,
    pub(super) throttler: Weak<SyncSender<Job>>,
}

impl Exemptions {
    /// Replaces the list of the dying victims' cgroups. It never blocks.
    pub fn set(&self, dying: Vec<PathBuf>) {
        // If an earlier list is still waiting, or the backlog is full, the throttler will wake anyway.
        if self.newest_dying.force_push(dying).is_none()
            && let Some(throttler) = self.throttler.upgrade()
        {
            let _ = throttler.try_send(None);
        }
    }
}
