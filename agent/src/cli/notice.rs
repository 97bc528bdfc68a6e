//! Telling whoever ran `levee exec` that the job was evicted.

use std::io::{self, Write};
use std::thread::sleep;
use std::time::Duration;

use levee_policies::units::{Moment, Name};
use nix::poll::PollTimeout;
use nix::sys::signal::{SigSet, Signal};

use crate::model::admission::{Question, Reply};
use crate::serve::socket;
use crate::sys::state_dir::StateDir;
use crate::sys::{self, PidFd};

/// The reflex reports a kill just after it has made it, so the job's end may be seen first.
const TIME_TO_REPORT: Duration = Duration::from_millis(100);

/// Asks the agent for its notice, if it has evicted the job of this name since then.
pub fn of_eviction(dir: &StateDir, name: &str, since: Moment) -> Option<Name> {
    match socket::ask_question(dir, &Question::WasEvicted { name: name.into(), since }) {
        Ok(Reply::WasEvicted(notice)) => notice,
        _ => None,
    }
}

pub fn print(notice: &Name) {
    // One write, since many jobs may share a terminal.
    let _ = io::stderr().write_all(format!("levee: {notice}\n").as_bytes());
}

/// Leaves a process behind that waits for this one to end, and then prints the notice if there is
/// one. Call it before entering the job's cgroup, where that process would be evicted too. The job
/// runs all the same if this fails.
pub fn print_if_evicted(dir: &StateDir, name: &str) {
    let (job, since) = (std::process::id().cast_signed(), sys::now());
    let _ = sys::detach(|| {
        // systemd sends this to what is left of a unit once its main process has ended.
        let _ = SigSet::from(Signal::SIGTERM).thread_block();
        let _ = PidFd::open(job).map(|job| job.has_exited(PollTimeout::NONE));
        let notice = of_eviction(dir, name, since).or_else(|| {
            sleep(TIME_TO_REPORT);
            of_eviction(dir, name, since)
        });
        notice.iter().for_each(print);
    });
}
