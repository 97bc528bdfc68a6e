//! Drawing the live view. All of it fits in 80 by 24.

use clap::ValueEnum;
use levee_policies::units::Name;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Cell, Paragraph, Row, Sparkline, Table};
use unicode_truncate::UnicodeTruncateStr;

use super::view::{Point, View};
use crate::model::rates::{Rates, Signal};
use crate::model::status::PoolStatus;

/// A graph of a share is never scaled to less, so that noise stays flat.
const LEAST_SHARE: f64 = 0.1;
/// A wait below this share is too small to show whom it was behind.
const LEAST_BLAME: f64 = 0.001;

impl View {
    pub fn draw(&self, frame: &mut Frame<'_>) {
        let (summary, spare) = (self.summary(), frame.area().height.saturating_sub(24) / 6);
        let heights = [
            Length(summary.len() as u16),
            Length(3 + spare),
            Fill(1),
            Length(3 + spare),
            Length(4 + spare),
            Length(1),
        ];
        let [top, graphs, workloads, waits, actions, keys] =
            Layout::vertical(heights).areas(frame.area());
        frame.render_widget(Paragraph::new(summary), top);
        self.graphs(frame, graphs);
        frame.render_widget(self.workloads(workloads.width), workloads);
        frame.render_widget(self.waits(), waits);
        frame.render_widget(self.actions(), actions);
        frame.render_widget(
            "←/→ sort   ↑/↓ scroll   q quit   `levee explain ID` gives an action's reasons".dim(),
            keys,
        );
    }

    fn summary(&self) -> Vec<Line<'_>> {
        let status = &self.status;
        let state = match &self.failure {
            Some(failure) => format!("STALE: {failure}").red().bold(),
            None if status.not_ready.is_some() || status.paused => status.state().red().bold(),
            None => status.state().green(),
        };
        let warnings = match status.warnings.len() {
            0 => Span::default(),
            count => format!("   {count} warning(s): see `levee status`").yellow(),
        };
        let offer =
            status.capacity.as_ref().map_or("nothing known".into(), |it| it.offered.to_string());
        let taints: Vec<_> = status.taints.iter().map(|it| it.taint.to_string()).collect();
        let taints = if taints.is_empty() { "none".into() } else { taints.join(", ").red().bold() };
        let tightest = status.memory.pools.iter().min_by_key(|it| it.pool.headroom());
        vec![
            Line::from(vec![format!("Levee {}  ", status.version).bold(), state, warnings]),
            tightest.map_or("Headroom unknown".red().into(), headroom),
            Line::from(vec!["Capacity ".bold(), offer.into(), "   Taints ".bold(), taints]),
        ]
    }

    fn graphs(&self, frame: &mut Frame<'_>, area: Rect) {
        let mut graph = |area: Rect,
                         title: &str,
                         signal: Signal,
                         value: fn(&Point) -> Option<f64>| {
            let shown =
                self.history.iter().skip(self.history.len().saturating_sub(area.width.into()));
            let values: Vec<_> = shown.map(value).collect();
            let most = values.iter().flatten().copied().fold(LEAST_SHARE, f64::max);
            let now = values.last().copied().flatten().map_or("?".into(), |it| signal.show(it));
            let bars = values.iter().map(|it| it.map(|it| (it / most * 1000.0) as u64));
            let block = section(format!("{title} {now}"));
            frame
                .render_widget(Sparkline::default().block(block).max(1000).data(bars).cyan(), area);
        };
        let [left, middle, right] = Layout::horizontal([Fill(1); 3]).spacing(2).areas(area);
        graph(left, "Headroom", Signal::Memory, |it| it.headroom);
        graph(middle, "Online stall", Signal::Stall, |it| it.stall);
        graph(right, "Behind offline", Signal::Blame, |it| it.blame);
    }

    fn workloads(&self, width: u16) -> Table<'_> {
        let signals = Signal::value_variants();
        let widths = signals.iter().copied().map(column_width);
        let for_names = width.saturating_sub(widths.clone().map(|it| it + 1).sum::<u16>() + 4);
        let title = |it: &Signal| {
            let style = if *it == self.sort { Style::new().reversed() } else { Style::new() };
            Cell::from(Line::from(it.words().0).right_aligned()).style(style)
        };
        let header =
            Row::new(["WORKLOAD".into(), "".into()].into_iter().chain(signals.iter().map(title)));
        let row = |it: &Rates| {
            let figure = |signal: &Signal| {
                Line::from(it.get(*signal).map_or("-".into(), |it| signal.show(it))).right_aligned()
            };
            let class = if it.offline { "off".yellow() } else { "on".green() };
            let start = [Line::from(tail(&it.name, for_names.into())), class.into()];
            Row::new(start.into_iter().chain(signals.iter().map(figure)))
        };
        let widths = [for_names, 3].into_iter().chain(widths).map(Length);
        let block = section(format!("{} workloads, by {}", self.rows.len(), self.sort.words().1));
        Table::new(self.rows.iter().skip(self.scroll).take(200).map(row), widths)
            .header(header.bold())
            .block(block)
    }

    fn waits(&self) -> Paragraph<'_> {
        let mut waiting: Vec<_> = self
            .rows
            .iter()
            .filter(|it| !it.offline && it.blame_share >= Some(LEAST_BLAME))
            .collect();
        let share = |it: &Rates| it.blame_share.unwrap_or_default();
        waiting.sort_by(|a, b| share(b).total_cmp(&share(a)));
        let line = |it: &Rates| {
            let blocker =
                it.blocker.as_ref().map_or("work that has gone".into(), |it| tail(it, 31));
            Line::from(format!(
                "{:>5} {} waits behind {blocker}",
                Signal::Blame.show(share(it)),
                tail(&it.name, 29)
            ))
        };
        let is_known = self.rows.iter().any(|it| it.blame_share.is_some());
        let nothing =
            if is_known { "No online work waits behind offline work." } else { "Not known." };
        list("Who waits behind whom", waiting.into_iter().map(line).collect(), nothing)
    }

    fn actions(&self) -> Paragraph<'_> {
        let lines = self.status.recent.iter().rev().map(|it| {
            let action = format!("{} ", it.action);
            let action = if it.action.is_routine() { action.into() } else { action.red() };
            let when = format!("{} {} ", it.time.get(11..19).unwrap_or_default(), it.id);
            Line::from(vec![when.dim(), action, Name::new(&it.summary).to_string().into()])
        });
        list("Recent actions (UTC)", lines.collect(), "None since the agent started.")
    }
}

fn column_width(signal: Signal) -> u16 {
    match signal {
        Signal::Cpu | Signal::Oom => 3,
        Signal::Memory | Signal::Growth | Signal::Disk | Signal::Network => 4,
        Signal::Stall | Signal::Wait | Signal::Blame | Signal::Latency | Signal::P99 => 5,
    }
}

fn headroom(PoolStatus { pool, outlook, unrelieved, .. }: &PoolStatus) -> Line<'_> {
    let left = match outlook.seconds_left {
        Some(seconds) if seconds < 3600.0 => format!("{seconds:.0} s left"),
        _ => "steady".into(),
    };
    let alarm =
        if *unrelieved { "  NO RELIEF" } else { outlook.drop_off.map_or("", |_| "  DropOff") };
    let place = format!(
        "  {}: {} available, reserve {}",
        tail(&pool.name, 20),
        pool.available_bytes,
        pool.reserve_bytes
    );
    Line::from(vec![
        "Headroom ".bold(),
        format!("{}, {left}", pool.headroom()).into(),
        alarm.red().bold(),
        place.dim(),
    ])
}

fn section(title: String) -> Block<'static> {
    Block::new()
        .borders(Borders::TOP)
        .border_style(Style::new().dim())
        .title(format!("{title} ").bold().not_dim())
}

fn list<'a>(title: &str, lines: Vec<Line<'a>>, nothing: &'a str) -> Paragraph<'a> {
    Paragraph::new(if lines.is_empty() { vec![nothing.dim().into()] } else { lines })
        .block(section(title.into()))
}

/// Shortens a name from its start, since names differ most at their ends.
fn tail(name: &Name, width: usize) -> String {
    match name.as_str().unicode_truncate_start(width) {
        (whole, _) if whole == name.as_str() => whole.into(),
        (end, _) => format!("…{}", end.unicode_truncate_start(width.saturating_sub(1)).0),
    }
}
