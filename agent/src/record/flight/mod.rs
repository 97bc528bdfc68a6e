//! The flight recorder: what the rules saw around each incident, and replaying that.
//!
//! The latest entries are kept in memory, as two segments that each begin with all of the rules'
//! state. An incident writes both to a file, and what follows is appended until all is calm.

mod entry;
mod files;
mod page;
mod plot;
mod replay;
mod writer;

use std::collections::BTreeMap;
use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use levee_policies::engine::{Engine, EngineEvent};
use levee_policies::interval::Interval;
use levee_policies::memory::Outcome;
use levee_policies::settings::Mode;
use levee_policies::snapshot::Snapshot;
use levee_policies::units::{Bytes, CgroupId, Moment, Name};
use serde_json::Value;

use self::entry::{Entry, Header, Start, Tick};
use self::writer::Batch;
use crate::model::audit::Record;
use crate::model::config::recorder::Settings;
use crate::model::config::{Config, Origin};
use crate::sys;
use crate::sys::worker::Worker;

pub(crate) use entry::TickRecord;
pub use entry::{Decision, Pass, PoolKind};
pub use files::{Damage, Recording, find, list};
pub use page::page;
pub use replay::{Change, Comparison, replay};

/// A segment ends early at this weight (see `Entry::weight`), or at twice the number of workloads if that
/// is more. On a node with 200 busy workloads, the two segments then take up to half a megabyte.
const SEGMENT_WEIGHT: usize = 800;
/// A recording ends at this weight or after `LONGEST_RECORDING`. An incident that goes on begins another.
const RECORDING_WEIGHT: usize = 15_000;
const LONGEST_RECORDING: Duration = Duration::from_secs(300);

struct Segment {
    start: Arc<Start>,
    entries: Vec<Arc<Entry>>,
    weight: usize,
    began: Moment,
}

impl Segment {
    fn new(engine: &Engine, snapshot: &Arc<Snapshot>) -> Self {
        let start = Arc::new(Start::new(engine, snapshot.clone()));
        Self { start, entries: Vec::new(), weight: 0, began: sys::now() }
    }
}

/// The recording that is being written.
struct Open {
    unsent: Batch,
    began: Moment,
    latest_incident: Moment,
    /// The workloads whose selector input is already in the recording.
    described: HashSet<CgroupId>,
    weight: usize,
}

pub struct Recorder {
    settings: Settings,
    header: Header,
    /// The mode of the memory rule.
    mode: Mode,
    older: Option<Segment>,
    /// The segment that is being filled, or `None` while the recorder is off.
    newer: Option<Segment>,
    open: Option<Open>,
    /// The events since the last tick and their decisions, which are recorded with the next.
    events: Vec<(EngineEvent, Vec<Decision>)>,
    /// The selector inputs of the victims since the last tick, which are recorded with the next.
    selector_inputs: BTreeMap<CgroupId, (String, Value)>,
    writer: Worker<Batch>,
}

impl Recorder {
    /// Starts the writer thread. Nothing is recorded until `start_over` is called.
    pub fn start(dir: PathBuf) -> Result<Self> {
        let (settings, header, older, newer, open) = Default::default();
        Ok(Self {
            settings,
            header,
            mode: Mode::Off,
            older,
            newer,
            open,
            events: Vec::new(),
            selector_inputs: BTreeMap::new(),
            writer: writer::start(dir)?,
        })
    }

    /// Discards the buffered entries and ends any open recording, since a recording has only one
    /// configuration. `config` is the configuration in effect.
    pub(crate) fn start_over(
        &mut self,
        origin: &Origin,
        config: &Config,
        paused: bool,
        engine: &Engine,
        snapshot: &Arc<Snapshot>,
    ) {
        self.events.clear();
        self.send();
        self.settings = config.recorder.clone();
        let node = nix::unistd::gethostname().unwrap_or_default();
        self.header = Header {
            version: env!("CARGO_PKG_VERSION").into(),
            node: Some(Name::new(&node.to_string_lossy())),
            origin: origin.clone(),
            dry_run: config.dry_run,
            paused,
            ..Header::default()
        };
        self.mode = config.memory.mode;
        (self.older, self.open) = (None, None);
        self.newer = (self.settings.max_size > Bytes::ZERO).then(|| Segment::new(engine, snapshot));
    }

    pub fn add_pass(&mut self, pass: Pass, outcome: &Outcome) {
        let decisions = Decision::of_outcome(outcome, self.mode);
        self.add(Entry::Pass(Box::new(Pass { decisions, ..pass })));
    }

    pub(crate) fn add_event(&mut self, event: EngineEvent, decisions: Vec<Decision>) {
        self.events.push((event, decisions));
    }

    pub(crate) fn add_selector_input(&mut self, victim: CgroupId, input: (String, Value)) {
        self.selector_inputs.insert(victim, input);
    }

    /// Whether the open recording still lacks the workload's selector input. It returns true only
    /// once for each workload.
    pub(crate) fn wants_selector_input(&mut self, workload: CgroupId) -> bool {
        self.open.as_mut().is_some_and(|open| open.described.insert(workload))
    }

    pub(crate) fn record_tick(&mut self, interval: &Interval<'_>, mut tick: TickRecord) {
        let (events, decisions): (_, Vec<_>) = self.events.drain(..).unzip();
        tick.events = events;
        tick.selector_inputs.append(&mut self.selector_inputs);
        tick.decisions.splice(..0, decisions.into_iter().flatten());
        self.add(Entry::Tick(Box::new(Tick::new(interval, tick))));
    }

    /// Begins a new segment if the current one is full. Call it after each tick, with the resulting state.
    pub(crate) fn rotate_if_full(&mut self, engine: &Engine, snapshot: &Arc<Snapshot>) {
        let is_full = |it: &Segment| {
            it.weight >= SEGMENT_WEIGHT.max(2 * snapshot.workloads.len())
                || snapshot.at.since(it.began) >= self.settings.before.0
        };
        if self.newer.as_ref().is_some_and(is_full) {
            self.older = self.newer.replace(Segment::new(engine, snapshot));
        }
    }

    /// Adds audit records, and begins a recording if one is an incident. Call it often, even with
    /// no records, since it also sends new entries to the writer.
    pub fn add_records(&mut self, records: &[Record]) {
        let now = sys::now();
        for record in records {
            if record.action.is_incident() {
                self.open = self.open.take().or_else(|| self.begin(&record.id, now));
                self.open.iter_mut().for_each(|open| open.latest_incident = now);
            }
            self.add(Entry::Record(now, Box::new(record.clone())));
        }
        self.send();
        self.open.take_if(|open| {
            now.since(open.latest_incident) >= self.settings.after.0
                || now.since(open.began) >= LONGEST_RECORDING
                || open.weight >= RECORDING_WEIGHT
        });
    }

    pub fn is_recording(&self) -> bool {
        self.open.is_some()
    }

    pub fn lost(&self) -> u64 {
        self.writer.lost()
    }

    pub fn finish(self, patience: Duration) {
        self.writer.finish(patience);
    }

    fn add(&mut self, entry: Entry) {
        let Some(segment) = &mut self.newer else { return };
        let (weight, entry) = (entry.weight(), Arc::new(entry));
        if let Some(open) = &mut self.open {
            open.unsent.entries.push(entry.clone());
            open.weight += weight;
        }
        segment.entries.push(entry);
        segment.weight += weight;
    }

    fn begin(&self, id: &str, now: Moment) -> Option<Open> {
        let segments = || self.older.iter().chain(&self.newer);
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let header = Header { id: id.into(), time, at: now, ..self.header.clone() };
        let unsent = Batch {
            id: id.into(),
            beginning: Some((header, segments().next()?.start.clone())),
            entries: segments().flat_map(|it| it.entries.iter().cloned()).collect(),
            max_size: self.settings.max_size,
        };
        Some(Open {
            unsent,
            began: now,
            latest_incident: now,
            described: HashSet::new(),
            weight: 0,
        })
    }

    /// Sends the new entries to the writer. If its queue is full the recording ends, since one with
    /// a gap could not be replayed.
    fn send(&mut self) {
        self.open.take_if(|Open { unsent, .. }| {
            let (beginning, entries) =
                (unsent.beginning.take(), std::mem::take(&mut unsent.entries));
            let batch =
                Batch { id: unsent.id.clone(), beginning, entries, max_size: unsent.max_size };
            !batch.entries.is_empty() && !self.writer.send(batch)
        });
    }
}
