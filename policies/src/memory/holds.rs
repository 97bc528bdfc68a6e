//! When a hold ends, and which processes are resumed with it.
//!
//! A parent sees its child's `SIGSTOP`. `su`, `runuser`, `sudo` and `nsenter` answer by stopping
//! themselves, and `sudo` may stop its whole process group. Those are resumed too. A process that
//! anybody else has stopped is left as it is.

use std::time::Duration;

use crate::settings::{Memory, Mode};
use crate::units::Moment;

/// How long after a hold its process's ancestors may still react to it. A starved `sudo` can take
/// seconds to notice.
pub const REACTION_TIME: Duration = Duration::from_secs(10);

/// A frozen workload, or a stopped process.
#[derive(Clone, Copy, Debug)]
pub struct Hold {
    pub age: Duration,
    /// Whether the line at which the work is held has no credit.
    pub is_short: bool,
    /// Whether the workload has been killed, or is about to be.
    pub is_doomed: bool,
    /// Whether the workload is still offline, and may still be held.
    pub is_permitted: bool,
}

impl Hold {
    pub fn is_over(self, settings: &Memory) -> bool {
        self.age >= settings.max_hold.0
            || settings.mode != Mode::Enforce
            || !self.is_permitted
            || !(self.is_short || self.is_doomed)
    }
}

/// Who has sent a process stop signals since it was last resumed, other than Levee.
#[derive(Clone, Copy, Debug)]
pub struct Stopped {
    pub pid: u32,
    pub by_itself_at: Option<Moment>,
    pub by_other: Option<Sender>,
}

#[derive(Clone, Copy, Debug)]
pub struct Sender {
    pub pid: u32,
    /// Whether the signal was `SIGSTOP`, which no process can catch or ignore.
    pub is_certain: bool,
}

/// A process that the probe has stopped.
#[derive(Clone, Copy, Debug)]
pub struct HeldProcess<'a> {
    pub pid: u32,
    /// The PIDs of the process's ancestors, the parent first.
    pub ancestors: &'a [u32],
    pub since: Moment,
}

impl HeldProcess<'_> {
    /// Whether the process would be stopped without the hold, and so must not be resumed.
    pub fn is_stopped_by_others(&self, all: &[Stopped]) -> bool {
        find(all, self.pid).is_some_and(|own| {
            let is_foreign = |by: Sender| by.is_certain && !self.is_wrapper(by.pid, all);
            own.by_itself_at.is_some() || own.by_other.is_some_and(is_foreign)
        })
    }

    /// The processes that are stopped only because this one was.
    pub fn followers(&self, all: &[Stopped]) -> Vec<u32> {
        // An ancestor that someone else has stopped explains why those above it stopped.
        let is_stopped_from_outside = |pid: u32| {
            find(all, pid)
                .and_then(|it| it.by_other)
                .is_some_and(|by| !self.is_wrapper(by.pid, all))
        };
        if self.is_stopped_by_others(all) {
            return Vec::new();
        }
        let below = self.ancestors.iter().copied().take_while(|pid| !is_stopped_from_outside(*pid));
        let wrappers: Vec<_> = below.filter(|pid| self.is_wrapper(*pid, all)).collect();
        let follows = |it: &&Stopped| match it.by_other {
            Some(sender) => wrappers.contains(&sender.pid),
            None => wrappers.contains(&it.pid),
        };
        all.iter().filter(follows).map(|it| it.pid).collect()
    }

    /// Whether `pid` is an ancestor that has stopped itself since the hold began.
    fn is_wrapper(&self, pid: u32, all: &[Stopped]) -> bool {
        self.ancestors.contains(&pid)
            && find(all, pid).is_some_and(|it| it.by_itself_at >= Some(self.since))
    }
}

fn find(all: &[Stopped], pid: u32) -> Option<&Stopped> {
    all.iter().find(|it| it.pid == pid)
}
