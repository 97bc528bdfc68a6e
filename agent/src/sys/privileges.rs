//! Checking the process's privileges, and protecting it from the memory shortages that it handles.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use anyhow::{Result, ensure};
use nix::libc::{MCL_CURRENT, MCL_FUTURE, MCL_ONFAULT};
use nix::sys::mman::{MlockAllFlags, mlockall, munlockall};
use nix::sys::prctl::set_thp_disable;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use procfs::process::{MMPermissions, MMapPath, Process};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use crate::sys;
use crate::sys::sections::ReadOnlySection;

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
    let locked = (unlimited || has_capability(CAP_IPC_LOCK))
        && load_code().is_ok()
        && mlockall(ALL_ON_FAULT).is_ok();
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

/// Reads in and locks all of the agent and the C library that the reflex may use, so that it never
/// waits for a disk. The rest is locked page by page, as it is first used.
fn load_code() -> Result<()> {
    for section in ReadOnlySection::all()?.iter().filter(|section| !section.is_on_demand) {
        sys::lock_memory(section.addresses())?;
    }
    let (me, is_libc) =
        (Process::myself()?, |name: &OsStr| name.as_encoded_bytes().starts_with(b"libc."));
    let program = me.exe()?;
    for map in me.maps()? {
        if let MMapPath::Path(file) = &map.pathname
            && map.perms.contains(MMPermissions::READ)
            && (file.file_name().is_some_and(is_libc)
                || (*file == program && map.perms.contains(MMPermissions::WRITE)))
        {
            sys::lock_memory(map.address.0..map.address.1)?;
        }
    }
    Ok(())
}

/// Hands back what only the start needed: many megabytes of heap from reading BTF, and the code that
/// loaded the probes. Memory is unlocked meanwhile, as the kernel takes back no locked pages. Call it
/// before the reflex starts.
pub fn shed_heap() -> Result<()> {
    let status = Process::myself().and_then(|me| me.status());
    let was_locked = status.is_ok_and(|it| it.vmlck > Some(0)) && munlockall().is_ok();
    let sections = if was_locked { ReadOnlySection::all()? } else { Vec::new() };
    sys::trim_heap();
    sections.iter().filter(|section| section.is_on_demand).try_for_each(sys::unmap_file_pages)?;
    if was_locked {
        // Resident pages are locked at once, and the code is still resident.
        mlockall(ALL_ON_FAULT)?;
    }
    Ok(())
}
