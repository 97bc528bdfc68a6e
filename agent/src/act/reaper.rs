//! A thread that frees the memory of victims that have been killed.
//!
//! A process frees its memory as it exits, for which it needs a CPU. A victim has idle priority, so on
//! a busy host it would get none until the throttler had lifted that.

use std::io;
use std::sync::mpsc::Receiver;

use levee_policies::units::Bytes;

use crate::model::roster::Member;
use crate::sys::worker::Worker;
use crate::sys::{self, PidFd};

const BACKLOG: usize = 64;
/// A smaller victim is left to exit by itself, as are the processes of one past `MAX_PROCESSES`.
const LEAST_SIZE: Bytes = Bytes::mib(4);
const MAX_PROCESSES: usize = 256;

pub struct Reaper(Worker<Member>);

impl Reaper {
    pub fn start() -> io::Result<Self> {
        let reap = |victims: Receiver<Member>, _: &_| {
            // The reflex warns if the agent may not raise its priority.
            let _ = sys::raise_nice_value();
            for victim in victims {
                for process in victim.pids().into_iter().take(MAX_PROCESSES).flat_map(PidFd::open) {
                    // A failure leaves the process to free its memory itself.
                    let _ = process.release_memory();
                }
            }
        };
        Worker::start("reaper", BACKLOG, reap).map(Self)
    }

    /// Call it once the victim has been killed. `size` is its private memory.
    pub fn offer(&self, victim: &Member, size: Bytes) {
        if size >= LEAST_SIZE {
            self.0.offer(victim.clone());
        }
    }
}
