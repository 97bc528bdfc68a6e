//! What a workload can be told to do. Sizes are bytes.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Pages {
    Small,
    Huge,
    /// Small pages, all faulted in by one `MAP_POPULATE` call that no stop interrupts.
    Populated,
    /// Small pages of a shared mapping, which nobody can free while the process has a thread left.
    Shared,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Load {
    /// Touches new memory as fast as it can, and keeps it.
    Grow(i64, Pages),
    /// Grows until the node has only this much available. Reports the least that it saw.
    GrowUntilAvailable(i64),
    /// Grows by this much, measuring after each mebibyte. Reports the least available.
    GrowWatching(i64),
    /// Maps the first amount and touches only the second.
    Sparse(i64, i64),
    /// Touches and frees this much, this many times.
    Churn(i64, u32),
    Free,
    /// Frees only what the last load took.
    FreeLast,
    /// Maps a file, and reads all of it in.
    Map(PathBuf),
    /// Locks all of its memory, which charges nothing.
    Lock,
    /// Touches all of its memory again and again.
    Sweep,
    /// Grows by this much each second, for ever.
    Creep(i64),
    /// The same, but evenly: a mebibyte at a time, each when it is due.
    Pace(i64),
    /// Reads a file through the page cache this many times.
    Read(PathBuf, u32),
    /// Appends this much to a file through the page cache, without syncing it.
    Write(PathBuf, i64),
    /// Reads this many 64 KiB blocks of a file, bypassing the cache.
    ReadDirect(PathBuf, u32),
    /// Starts a thread that writes to a file. On a frozen filesystem not even SIGKILL ends it.
    WriteInBackground(PathBuf),
    /// Spins on this CPU for this many milliseconds.
    Spin(usize, u64),
    /// Leaves this many children behind, each in a session of its own.
    Detach(u32),
    /// Starts a chain of processes, each of which forks and exits at once.
    ForkForever,
    /// Answers, and then becomes this program, which keeps its input and output.
    Exec(Vec<String>),
    Exit,
    /// Starts this many threads that repeat a task, each resting this many milliseconds in between.
    Repeat(Task, u32, u64),
    /// Starts a thread that does a task this many times a second, at seeded Poisson times. Each round
    /// is timed from when it was due.
    Requests(Task, u32),
    /// The same at even intervals, so that no request waits for the one before.
    EvenRequests(Task, u32),
    /// Serves the network tasks on this port. Each block of an upload that arrives counts as a round.
    Serve(u16),
    /// Ends those threads.
    Rest,
    /// Forgets the rounds that they have finished so far.
    Forget,
    /// Reports the rounds since then.
    Rounds,
    /// Reports this quantile of the time that those took, in microseconds.
    Latency(f64),
    IgnoreSigterm,
    /// Makes this many cgroups below a parent, and charges memory in each. Says whether they stay.
    Wander(String, u32, bool),
    /// Takes this much memory in some other way than by touching private pages, and keeps it.
    Hold(Holding, i64),
    /// Touches this much with bytes that do not compress.
    Noise(i64),
    /// Takes a mebibyte in this way after each rest of this many milliseconds, for ever.
    Leak(Holding, u64),
}

/// The ways in which a process can hold memory or disk space.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Holding {
    PageTables,
    Pipe,
    Socket,
    SharedAnonymous,
    Memfd,
    /// A file in this directory that stays open.
    UnlinkedOpen(PathBuf),
    /// The same, but only mapped.
    UnlinkedMapped(PathBuf),
    /// A file on a tmpfs that it has mounted in a namespace of its own.
    PrivateTmpfs,
    /// An attached System V segment, and whether it is marked for removal.
    Segment(bool),
    MessageQueue,
    /// From the hugepage pool.
    HugePages,
    /// The receive ring of a packet socket, which no cgroup is charged for.
    PacketRing,
    /// This file's page cache, which a pipe refers to so that the kernel cannot reclaim it.
    SplicedCache(PathBuf),
}

/// One round of a background thread's work.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Task {
    /// A fixed amount of arithmetic.
    Compute,
    /// Touches and frees this much.
    Fault(i64),
    /// Reads 4 KiB from somewhere in a file, bypassing the cache.
    Seek(PathBuf),
    /// Reads the next mebibyte of a file through the cache, starting again at its end.
    Scan(PathBuf),
    /// Appends this much to a file through the cache.
    Append(PathBuf, i64),
    /// Writes 4 KiB to somewhere in a file, bypassing the cache.
    Scribble(PathBuf),
    /// Appends 4 KiB to a file, and syncs it.
    Commit(PathBuf),
    /// Uses this many microseconds of CPU time, however fast the guest is.
    Burn(u64),
    /// Sends a short request to a server, and reads its answer.
    Ask(SocketAddr),
    /// Sends a block to a server.
    Upload(SocketAddr),
    /// Receives a block from a server.
    Download(SocketAddr),
    /// Sends a block as UDP datagrams. Any error ends the workload.
    Datagrams(SocketAddr),
}

/// The size of a block of the network tasks.
pub const NETWORK_BLOCK: usize = 8 << 10;

impl Load {
    pub fn resident(bytes: i64) -> Self {
        Self::Grow(bytes, Pages::Small)
    }

    /// Several times quicker to set up, where the size of the steps does not matter.
    pub fn bulk(bytes: i64) -> Self {
        Self::Grow(bytes, Pages::Huge)
    }

    /// A command of plain words.
    pub fn exec(command: &str) -> Self {
        Self::Exec(command.split_whitespace().map(Into::into).collect())
    }

    pub fn shell(script: &str) -> Self {
        Self::Exec(vec!["bash".into(), "-c".into(), script.into()])
    }

    pub fn spinners(count: u32) -> Self {
        Self::Repeat(Task::Compute, count, 0)
    }

    /// More than the guest has.
    pub fn growing() -> Self {
        Self::resident(crate::mib(4096))
    }

    /// The same in memory that the agent cannot take back from a victim that is slow to die.
    pub fn growing_shared() -> Self {
        Self::Grow(crate::mib(4096), Pages::Shared)
    }
}
