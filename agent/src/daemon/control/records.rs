//! Everything that the control loop records or counts.

use std::collections::VecDeque;
use std::sync::Arc;

use super::tally::Tally;
use super::usage::UsageMeter;
use crate::model::audit::Record;
use crate::model::config::notify;
use crate::record::flight::Recorder;
use crate::record::notify::Notifier;
use crate::record::store::Store;
use crate::record::usage_log::UsageLog;

/// How many audit records the status shows.
const MAX_RECENT: usize = 20;

pub struct Records {
    pub store: Store,
    pub recorder: Recorder,
    pub notifier: Notifier,
    pub tally: Tally,
    pub usage: UsageMeter,
    /// The latest audit records without their candidates, the newest last.
    pub recent: VecDeque<Arc<Record>>,
    /// Why some of what an earlier agent had in force could not be undone.
    pub undo_warning: Option<String>,
}

impl Records {
    pub fn new(store: Store, recorder: Recorder, usage_log: UsageLog) -> Self {
        Self {
            store,
            recorder,
            notifier: Notifier::default(),
            tally: Tally::default(),
            usage: UsageMeter::new(usage_log),
            recent: VecDeque::new(),
            undo_warning: None,
        }
    }

    /// Passes the new audit records to the status, the recorder and the notifier, and returns them.
    pub fn take_new(&mut self, notify: &notify::Settings) -> Vec<Record> {
        let records = std::mem::take(&mut self.store.unpublished);
        let brief = |record: &Record| Arc::new(Record { candidates: Vec::new(), ..record.clone() });
        self.recent.extend(records.iter().map(brief));
        self.recent.drain(..self.recent.len().saturating_sub(MAX_RECENT));
        self.recorder.add_records(&records);
        self.notifier.send(&records, notify);
        records
    }
}
