//! A thread that makes the kernel reclaim offline work's memory: its page cache, or pages for swap.
//!
//! The kernel reclaims in the thread that writes `memory.reclaim`, so the reflex must not. Each write
//! is small and has a time limit, since removing the cgroup waits for it with a host-wide lock held.

use std::cmp::Reverse;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use levee_policies::memory::parking::{PageOut, PagedOut};
use levee_policies::memory::spare_cache;
use levee_policies::units::Bytes;

use super::gate::Gate;
use crate::cgroup::{Cgroup, keyed};
use crate::model::roster::Roster;
use crate::sys;

const LONGEST_WRITE: Duration = Duration::from_millis(200);
const LONGEST_WRITEBACK: Duration = Duration::from_secs(2);
const WRITEBACK_POLL: Duration = Duration::from_millis(20);
/// The most cache that one task reclaims, so that a page-out never waits long behind it.
const MOST_CACHE: Bytes = Bytes::mib(64);

pub enum Task {
    /// Reclaims up to this much page cache from the roster's offline work.
    Cache(Arc<Roster>, Bytes),
    Swap(Arc<Cgroup>, PageOut),
}

pub enum Done {
    Cache { freed: Bytes, took: Duration },
    Swap(PagedOut),
}

/// What the two threads share. None of it has a lock.
struct Mailbox {
    task: ArrayQueue<Task>,
    done: ArrayQueue<Done>,
    is_closed: AtomicBool,
}

pub struct Reclaimer {
    mailbox: Arc<Mailbox>,
    thread: Thread,
    is_busy: bool,
}

impl Reclaimer {
    /// Starts the thread, which calls `wake` whenever it has finished a task.
    pub fn start(gate: Gate, wake: impl Fn() + Send + 'static) -> io::Result<Self> {
        let (task, done) = (ArrayQueue::new(1), ArrayQueue::new(1));
        let mailbox = Arc::new(Mailbox { task, done, is_closed: AtomicBool::new(false) });
        let shared = mailbox.clone();
        let work = move || {
            while !shared.is_closed.load(SeqCst) {
                match shared.task.pop() {
                    Some(task) => {
                        shared.done.force_push(carry_out(task, &gate));
                        wake();
                    }
                    None => thread::park(),
                }
            }
        };
        let thread = thread::Builder::new().name("reclaimer".into()).spawn(work)?.thread().clone();
        Ok(Self { mailbox, thread, is_busy: false })
    }

    /// Starts a task, unless the result of the last one has yet to be taken.
    pub fn offer(&mut self, task: Task) {
        if !std::mem::replace(&mut self.is_busy, true) {
            self.mailbox.task.force_push(task);
            self.thread.unpark();
        }
    }

    pub fn take_result(&mut self) -> Option<Done> {
        self.mailbox.done.pop().inspect(|_| self.is_busy = false)
    }
}

impl Drop for Reclaimer {
    fn drop(&mut self) {
        self.mailbox.is_closed.store(true, SeqCst);
        self.thread.unpark();
    }
}

fn carry_out(task: Task, gate: &Gate) -> Done {
    let began = Instant::now();
    match task {
        Task::Cache(roster, wanted) => {
            let groups = roster.wholly_offline().into_iter();
            let mut spares = Vec::from_iter(groups.map(|group| (spare_cache_of(group), group)));
            spares.sort_by_key(|(spare, _)| Reverse(*spare));
            let (mut left, mut freed) = (wanted.min(MOST_CACHE), Bytes::ZERO);
            for (spare, group) in spares {
                let amount = spare.min(left);
                if amount > Bytes::ZERO {
                    // A reader refills the cache meanwhile, so only the kernel's answer tells.
                    freed =
                        freed + reclaim(group, amount, 0, gate).map_or(Bytes::ZERO, |()| amount);
                    left = left - amount;
                }
            }
            Done::Cache { freed, took: began.elapsed() }
        }
        Task::Swap(cgroup, step) => Done::Swap(page_out(&cgroup, step, gate)),
    }
}

/// Nothing can be moved while the swap device is busy with earlier pages, so this waits for those.
fn page_out(cgroup: &Cgroup, PageOut { workload, amount }: PageOut, gate: &Gate) -> PagedOut {
    let levels = || (cgroup.charged().unwrap_or_default(), cgroup.swap().unwrap_or_default());
    let cached = || Bytes(cgroup.counter("memory.stat", "swapcached").unwrap_or_default());
    let (began, (charged, swapped)) = (Instant::now(), levels());
    let released = swapped - cached();
    loop {
        // A write that falls short may still have moved pages, which the levels show.
        let _ = reclaim(cgroup, amount, 200, gate);
        let (charged_now, swapped_now) = levels();
        // Pages are in swap before they are freed, and the kernel may drop cache first.
        let moved = (charged - charged_now).max(swapped_now - swapped);
        let is_writing = || cgroup.counter("memory.stat", "file_writeback") > Some(0);
        if moved > Bytes::ZERO || began.elapsed() >= LONGEST_WRITEBACK || !is_writing() {
            return PagedOut { workload, moved, swapped: swapped_now - cached() - released };
        }
        thread::sleep(WRITEBACK_POLL);
    }
}

fn spare_cache_of(cgroup: &Cgroup) -> Bytes {
    let stat = cgroup.read("memory.stat").unwrap_or_default();
    let sum = |keys: &[&str]| Bytes(keys.iter().filter_map(|key| keyed(&stat, key)).sum());
    let in_use = sum(&["file_mapped", "file_dirty", "file_writeback"]);
    spare_cache::spare(sum(&["active_file", "inactive_file"]), in_use)
}

/// Before Linux 6.11 the file takes no `swappiness`, and the host's own setting applies.
fn reclaim(cgroup: &Cgroup, amount: Bytes, swappiness: u8, gate: &Gate) -> io::Result<()> {
    gate.ensure_open()?;
    let write = |text: String| {
        sys::with_time_limit(LONGEST_WRITE, || cgroup.write_once("memory.reclaim", &text))?
    };
    match write(format!("{} swappiness={swappiness}", amount.0)) {
        Err(error) if error.kind() == ErrorKind::InvalidInput => write(amount.0.to_string()),
        outcome => outcome,
    }
}
