//! `levee top`

mod draw;
mod view;

use std::io::{self, IsTerminal, Write};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};

use super::Location;
use crate::model::command::Command;
use crate::model::rates::Signal;
use crate::serve::socket;
use crate::sys::state_dir::StateDir;

pub use view::View;

/// The agent is asked more often than it ticks, so that no tick is missed.
const POLL: Duration = Duration::from_millis(500);

#[derive(Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    location: Location,
    /// The column to sort by. The arrow keys change it
    #[arg(long, value_enum, default_value = "memory", ignore_case = true)]
    sort: Signal,
    /// Print each workload's rates over one tick as JSON, and exit
    #[arg(long)]
    json: bool,
}

pub(super) fn run(
    Arguments { location, sort, json }: Arguments,
    out: &mut impl Write,
) -> Result<()> {
    let dir = location.resolve();
    let mut view = View::new(socket::ask(&dir, &Command::Status)?, sort);
    if json {
        while !view.has_rates() {
            sleep(POLL);
            view.update(Ok(socket::ask(&dir, &Command::Status)?));
        }
        return Ok(writeln!(out, "{}", serde_json::to_string(&view.rows)?)?);
    }
    ensure!(io::stdout().is_terminal(), "this needs a terminal: use --json, or `levee status`");
    let outcome =
        ratatui::try_init().map_err(Into::into).and_then(|mut it| watch(&mut it, view, &dir));
    ratatui::restore();
    outcome
}

fn watch(terminal: &mut DefaultTerminal, mut view: View, dir: &StateDir) -> Result<()> {
    let mut asked = Instant::now();
    loop {
        terminal.draw(|frame| view.draw(frame))?;
        if event::poll(POLL.saturating_sub(asked.elapsed()))?
            && let Event::Key(key) = event::read()?
            && view.press(key).is_break()
        {
            return Ok(());
        }
        if asked.elapsed() >= POLL {
            view.update(socket::ask(dir, &Command::Status));
            asked = Instant::now();
        }
    }
}
