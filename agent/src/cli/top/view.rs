//! The live view: what it remembers of the agent's statuses, and what the keys do.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::Result;
use clap::ValueEnum;
use levee_policies::interval::Interval;
use levee_policies::snapshot::Snapshot;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::model::rates::{Rates, Signal};
use crate::model::status::Status;

/// How many ticks are kept, which is more than a wide terminal's graph shows.
const HISTORY: usize = 200;
const PAGE: usize = 10;

/// One tick's point on each graph.
pub(super) struct Point {
    pub(super) headroom: Option<f64>,
    /// The highest shares of time that any online workload has lost.
    pub(super) stall: Option<f64>,
    pub(super) blame: Option<f64>,
}

pub struct View {
    pub(super) status: Status,
    /// Why the agent's latest status could not be read.
    pub(super) failure: Option<String>,
    /// The snapshot that the rows were last made from.
    pub(super) snapshot: Arc<Snapshot>,
    /// Each workload's rates, in the order shown.
    pub rows: Vec<Rates>,
    pub(super) history: VecDeque<Point>,
    pub(super) sort: Signal,
    pub(super) scroll: usize,
}

impl View {
    pub fn new(status: Status, sort: Signal) -> Self {
        let (failure, snapshot, rows, history, scroll) = Default::default();
        let mut view = Self { status, failure, snapshot, rows, history, sort, scroll };
        view.take_samples();
        view
    }

    pub fn has_rates(&self) -> bool {
        self.history.len() > 1
    }

    pub fn update(&mut self, status: Result<Status>) {
        self.failure = status.as_ref().err().map(|error| format!("{error:#}"));
        let Ok(status) = status else { return };
        // A new agent's totals begin again.
        if status.pid != self.status.pid {
            self.snapshot = Arc::default();
        }
        self.status = status;
        self.take_samples();
    }

    fn take_samples(&mut self) {
        let snapshot = self.status.snapshot.clone();
        let Some(interval) = Interval::between(&self.snapshot, &snapshot) else { return };
        self.rows = Rates::all(&interval);
        self.snapshot = snapshot;
        let worst = |signal| {
            self.rows
                .iter()
                .filter(|it| !it.offline)
                .filter_map(|it| it.get(signal))
                .reduce(f64::max)
        };
        let headroom = self.status.memory.pools.iter().map(|it| it.pool.headroom().surplus()).min();
        let headroom = headroom.map(|it| it.0 as f64);
        self.history.push_back(Point {
            headroom,
            stall: worst(Signal::Stall),
            blame: worst(Signal::Blame),
        });
        self.history.drain(..self.history.len().saturating_sub(HISTORY));
        self.arrange_rows();
    }

    fn arrange_rows(&mut self) {
        let key = |it: &Rates| it.get(self.sort).unwrap_or(-1.0);
        self.rows.sort_by(|a, b| key(b).total_cmp(&key(a)).then(a.name.cmp(&b.name)));
        self.scroll = self.scroll.min(self.rows.len().saturating_sub(1));
    }

    pub fn press(&mut self, key: KeyEvent) -> ControlFlow<()> {
        let all = Signal::value_variants();
        let beside = |step: usize| all[(self.sort as usize + step) % all.len()];
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return ControlFlow::Break(()),
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
                return ControlFlow::Break(());
            }
            KeyCode::Right | KeyCode::Tab | KeyCode::Char('>') => {
                (self.sort, self.scroll) = (beside(1), 0)
            }
            KeyCode::Left | KeyCode::BackTab | KeyCode::Char('<') => {
                (self.sort, self.scroll) = (beside(all.len() - 1), 0)
            }
            KeyCode::Down => self.scroll += 1,
            KeyCode::PageDown => self.scroll += PAGE,
            KeyCode::Up => self.scroll = self.scroll.saturating_sub(1),
            KeyCode::PageUp => self.scroll = self.scroll.saturating_sub(PAGE),
            _ => {}
        }
        self.arrange_rows();
        ControlFlow::Continue(())
    }
}
