//! Checking the process's privileges, and protecting it from the memory shortages that it handles.

use std::os::unix::fs::MetadataExt;
use std::panic::resume_unwind;
use std::{fs, io, thread};

use anyhow::{Result, ensure};
use nix::libc::{MCL_CURRENT, MCL_FUTURE, MCL_ONFAULT};
use nix::sys::mman::{MlockAllFlags, mlockall, munlockall};
use nix::sys::prctl::set_thp_disable;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use procfs::process::Process;
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use crate::sys::{self, sections};

const CAP_KILL: u32 = 5;
pub const CAP_IPC_LOCK: u32 = 14;
pub const CAP_SYS_PTRACE: u32 = 19;
pub const CAP_SYS_NICE: u32 = 23;
pub const CAP_SYS_RESOURCE: u32 = 24;
const ALL_ON_FAULT: MlockAllFlags =
    MlockAllFlags::from_bits_retain(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT);
/// The kernel gives the first PID namespace this fixed inode number.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub fn has_capability(number: u32) -> bool {
    Process::myself().and_then(|me| me.status()).is_ok_and(|it| it.capeff >> number & 1 != 0)
}

/// Runs `task` while the calling thread lacks a capability.
pub(crate) fn without<T>(capability: CapabilitySet, task: impl FnOnce() -> T) -> io::Result<T> {
    let usual = capabilities(None)?;
    set_capabilities(None, CapabilitySets { effective: usual.effective - capability, ..usual })?;
    let result = task();
    set_capabilities(None, usual)?;
    Ok(result)
}

pub fn require_for_enforcing() -> Result<()> {
    ensure!(
        has_capability(CAP_KILL),
        "Levee may not signal other processes, so it could protect nothing: run it as root \
         (it needs CAP_KILL), or only watch with --dry-run"
    );
    Ok(())
}

pub fn in_host_pid_namespace() -> bool {
    // A kernel without PID namespaces has no such file.
    fs::metadata("/proc/self/ns/pid").ok().is_none_or(|it| it.ino() == HOST_PID_NAMESPACE)
}

/// Locks memory, opts out of the OOM killer and lifts limits. Returns a warning for each failure.
pub fn harden() -> Vec<String> {
    // Before Linux 5.11, maps count as locked memory.
    let unlimited = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY).is_ok();
    // Under a limit, locking future memory would make allocations fail.
    let locked = (unlimited || has_capability(CAP_IPC_LOCK)) && lock().is_ok();
    sys::map_blocks_separately_from(sys::LARGE_BLOCK);
    // One huge page would hold, locked, far more than the agent uses of it.
    let _ = set_thp_disable(true);
    let exempt = fs::write("/proc/self/oom_score_adj", "-1000").is_ok();
    // The agent keeps a file descriptor open for each workload.
    let files = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    [
        (locked, "memory is not locked, so a shortage can slow the agent: it needs CAP_IPC_LOCK"),
        (exempt, "the kernel's OOM killer may choose the agent: it needs CAP_SYS_RESOURCE"),
        (files.is_ok(), "the limit on open files could not be raised"),
    ]
    .into_iter()
    .filter(|(done, _)| !done)
    .map(|(_, warning)| warning.to_owned())
    .collect()
}

/// Reads in and locks all that the reflex may use, so that it never waits for a disk. The rest of the
/// agent is locked page by page, as it is first used.
fn lock() -> Result<()> {
    let needed = sections::needed_by_reflex()?;
    mlockall(ALL_ON_FAULT)?;
    // In this order the two kinds of lock end up in separate mappings, which `release_startup_code` relies on.
    Ok(needed.into_iter().try_for_each(sys::lock_memory)?)
}

fn is_locked() -> bool {
    Process::myself().and_then(|me| me.status()).is_ok_and(|it| it.vmlck > Some(0))
}

/// Runs a task that allocates and frees a great deal, and hands back what it has freed. The task gets a
/// thread, and so a heap, of its own. Memory is unlocked meanwhile, as the kernel takes back no locked
/// pages, so call this before the reflex starts.
pub(crate) fn run_and_release_heap<T: Send>(task: impl FnOnce() -> T + Send) -> Result<T> {
    let was_locked = is_locked() && munlockall().is_ok();
    let result = thread::scope(|scope| scope.spawn(task).join());
    sys::trim_heap();
    if was_locked {
        lock()?;
    }
    Ok(result.unwrap_or_else(|panic| resume_unwind(panic)))
}

/// Hands back the code that only the start needed, by dropping all that the reflex does not use. What is
/// used again is read back from the page cache.
pub(crate) fn release_startup_code() -> Result<()> {
    if is_locked() {
        let needed = sections::needed_by_reflex()?;
        for map in Process::myself()?.smaps()? {
            let (start, end) = map.address;
            if needed.iter().all(|it| it.end <= start || it.start >= end) {
                sys::unmap_if_unmodified_file(&map)?;
            }
        }
    }
    Ok(())
}
