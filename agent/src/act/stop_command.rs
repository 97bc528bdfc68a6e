//! Running the operator's stop command at the end of a drain.

use std::io;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use super::gate::Gate;
use crate::sys;

/// A command that runs for longer than this is killed.
const DEADLINE: Duration = Duration::from_secs(300);

pub struct StopCommand {
    gate: Gate,
    running: Option<(Child, Instant)>,
}

impl StopCommand {
    pub fn new(gate: Gate) -> Self {
        Self { gate, running: None }
    }

    /// Starts the command. `words` are the program and its arguments, and are not passed to a shell.
    pub fn start(&mut self, words: &[String]) -> io::Result<()> {
        self.gate.ensure_open()?;
        if self.running.is_some() {
            return Err(io::Error::other("it is still running from an earlier drain"));
        }
        let Some((program, arguments)) = words.split_first() else { return Ok(()) };
        let mut command = Command::new(program);
        let child =
            sys::without_oom_exemption(command.args(arguments).stdin(Stdio::null())).spawn()?;
        self.running = Some((child, Instant::now()));
        Ok(())
    }

    /// Returns the command's exit status, once, when it has ended.
    pub fn poll(&mut self) -> Option<ExitStatus> {
        let (child, began) = self.running.as_mut()?;
        if began.elapsed() >= DEADLINE {
            // The command may have just exited, which `try_wait` then reports.
            let _ = child.kill();
        }
        let status = child.try_wait().ok()??;
        self.running = None;
        Some(status)
    }
}
