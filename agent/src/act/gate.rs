//! The one place that decides whether the agent may act: not in a dry run, and not while paused.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// The switch that every actuator checks before it acts. It never blocks undoing an action, though
/// a dry run has nothing to undo.
#[derive(Clone)]
pub struct Gate {
    is_dry_run: bool,
    is_paused: Arc<AtomicBool>,
}

impl Gate {
    pub fn new(is_dry_run: bool) -> Self {
        Self { is_dry_run, is_paused: Arc::default() }
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.is_paused.store(is_paused, SeqCst);
    }

    pub fn is_dry_run(&self) -> bool {
        self.is_dry_run
    }

    /// Whether a workload may be signalled, frozen or limited.
    pub fn is_open(&self) -> bool {
        !self.is_dry_run && !self.is_paused.load(SeqCst)
    }

    pub fn ensure_open(&self) -> io::Result<()> {
        if self.is_open() {
            Ok(())
        } else {
            Err(io::Error::other("the agent is paused, or in a dry run"))
        }
    }
}
