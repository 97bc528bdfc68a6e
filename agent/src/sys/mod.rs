//! The system calls that no safe wrapper offers. All of the agent's `unsafe` is here.
#![expect(unsafe_code, reason = "the thin system layer")]

pub mod gssapi;
pub(crate) mod https;
pub(crate) mod privileges;
mod sections;
pub mod state_dir;
pub(crate) mod worker;

use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::{self, NonNull};
use std::time::Duration;

use aya::Pod;
use aya::maps::{HashMap, IterableMap, MapData};
use levee_common::{Alarm, Line, MAX_LINES};
use levee_policies::units::Moment;
use libbpf_rs::libbpf_sys::{self, bpf_map_lookup_batch};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::sys::signal::{
    SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction,
};
use nix::sys::stat::Mode;
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::sys::wait::waitpid;
use nix::time::ClockId;
use nix::unistd::{ForkResult, Pid, fork, gettid, setsid, write};
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Returns the time on `CLOCK_MONOTONIC`, which is the clock that the probes use.
pub fn now() -> Moment {
    let time = ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default();
    Moment(time.as_nanos() as u64)
}

/// A pidfd: a handle on one process that is safe against PID reuse.
pub struct PidFd(OwnedFd);

impl PidFd {
    pub fn open(pid: i32) -> Result<Self, Errno> {
        // SAFETY: the call takes no pointers.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }))
    }

    pub fn signal(&self, signal: Signal) -> Result<(), Errno> {
        let (fd, info) = (self.0.as_raw_fd(), ptr::null::<libc::siginfo_t>());
        // SAFETY: a null `info` is allowed.
        let sent =
            unsafe { libc::syscall(libc::SYS_pidfd_send_signal, fd, signal as i32, info, 0) };
        Errno::result(sent).map(drop)
    }

    /// Frees the private memory of a process that has been killed. The kernel refuses for any other
    /// process, and for all before Linux 5.15.
    pub(crate) fn release_memory(&self) -> Result<(), Errno> {
        // SAFETY: the call takes no pointers.
        Errno::result(unsafe { libc::syscall(libc::SYS_process_mrelease, self.0.as_raw_fd(), 0) })
            .map(drop)
    }

    /// Returns whether the process has exited, after waiting up to `timeout` for it to do so.
    pub(crate) fn has_exited(&self, timeout: PollTimeout) -> bool {
        loop {
            match poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], timeout) {
                Err(Errno::EINTR) => {}
                outcome => return outcome != Ok(0),
            }
        }
    }
}

/// Gives the calling thread the lowest real-time priority or, failing that, the best ordinary one.
pub fn raise_thread_priority() -> Result<(), Errno> {
    let nice = raise_nice_value();
    set_real_time(gettid(), true).or(nice)
}

/// Gives the calling thread the best ordinary priority.
pub(crate) fn raise_nice_value() -> Result<(), Errno> {
    // SAFETY: the call takes no pointers.
    Errno::result(unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, -20) }).map(drop)
}

/// Moves a thread to the lowest real-time priority, or back to its ordinary one.
pub fn set_real_time(thread: Pid, is_real_time: bool) -> Result<(), Errno> {
    let policy = if is_real_time { libc::SCHED_FIFO } else { libc::SCHED_OTHER };
    let priority = libc::sched_param { sched_priority: is_real_time.into() };
    // SAFETY: the pointer comes from a reference.
    Errno::result(unsafe { libc::sched_setscheduler(thread.as_raw(), policy, &priority) }).map(drop)
}

pub fn is_real_time(thread: Pid) -> bool {
    // SAFETY: the call takes no pointers.
    unsafe { libc::sched_getscheduler(thread.as_raw()) == libc::SCHED_FIFO }
}

/// Runs `call`, and keeps interrupting its system calls once it has taken longer than `limit`.
pub fn with_time_limit<T>(limit: Duration, call: impl FnOnce() -> T) -> Result<T, Errno> {
    extern "C" fn do_nothing(_: libc::c_int) {}
    let action = SigAction::new(SigHandler::Handler(do_nothing), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler does nothing, and the agent has no other use for this signal.
    unsafe { sigaction(Signal::SIGALRM, &action) }?;
    let (signal, thread_id) = (Signal::SIGALRM, gettid().as_raw());
    let this_thread = SigEvent::new(SigevNotify::SigevThreadId { signal, thread_id, si_value: 0 });
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, this_thread)?;
    timer.set(Expiration::Interval(limit.into()), TimerSetTimeFlags::empty())?;
    Ok(call())
}

/// Keeps a child from inheriting the agent's exemption from the OOM killer.
pub fn without_oom_exemption(command: &mut Command) -> &mut Command {
    let reset = || {
        let file = open(c"/proc/self/oom_score_adj", OFlag::O_WRONLY, Mode::empty())?;
        Ok(write(file, b"0").map(drop)?)
    };
    // SAFETY: between the fork and the exec, it only makes system calls and allocates nothing.
    unsafe { command.pre_exec(reset) }
}

/// Whether a BPF program that restricts devices or the network is attached to this cgroup itself.
pub(crate) fn has_cgroup_filter(cgroup: impl AsFd) -> io::Result<bool> {
    use libbpf_sys::*;
    let kinds =
        [BPF_CGROUP_DEVICE, BPF_CGROUP_INET_INGRESS, BPF_CGROUP_INET_EGRESS, BPF_CGROUP_INET4_BIND];
    for kind in kinds {
        let (fd, mut flags, mut count) = (cgroup.as_fd().as_raw_fd(), 0, 0);
        // SAFETY: with a count of zero, the kernel reports the number of programs and writes no ids.
        let outcome =
            unsafe { bpf_prog_query(fd, kind, 0, &mut flags, ptr::null_mut(), &mut count) };
        match Errno::from_raw(-outcome) {
            _ if outcome == 0 && count > 0 => return Ok(true),
            // These two mean that the kernel has no such programs at all.
            Errno::UnknownErrno | Errno::EINVAL | Errno::ENOSYS => {}
            error => return Err(error.into()),
        }
    }
    Ok(false)
}

/// Runs `task` in a new process that is not this one's child, is in a session of its own, and has
/// only standard error open. The caller must have a single thread.
pub(crate) fn detach(task: impl FnOnce()) -> Result<(), Errno> {
    // SAFETY: the process has one thread, so the child may do anything.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        return waitpid(child, None).map(drop);
    }
    // SAFETY: as above. No owner of a closed descriptor runs again, since `_exit` skips them all.
    unsafe {
        if let Ok(ForkResult::Child) = fork() {
            let _ = setsid();
            libc::syscall(libc::SYS_close_range, 0, 1, 0);
            libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, 0);
            task();
        }
        libc::_exit(0)
    }
}

pub fn lock_memory(addresses: Range<u64>) -> Result<(), Errno> {
    let (start, length) = (addresses.start as *const _, (addresses.end - addresses.start) as usize);
    // SAFETY: the call changes no memory, and refuses addresses that are not mapped.
    Errno::result(unsafe { libc::mlock(start, length) }).map(drop)
}

/// Drops a read-only mapping's pages, if they are all the same as its file's. Each is read and locked again
/// when it is next used. `map` must come from this process's `smaps`.
pub(crate) fn unmap_if_unmodified_file(map: &MemoryMap) -> Result<(), Errno> {
    let is_unmodified_file = matches!(map.pathname, MMapPath::Path(_))
        && map.perms.contains(MMPermissions::PRIVATE)
        && !map.perms.contains(MMPermissions::WRITE)
        && map.extension.map.get("Anonymous") == Some(&0);
    if !is_unmodified_file {
        return Ok(());
    }
    let (start, length) = (map.address.0 as *mut _, (map.address.1 - map.address.0) as usize);
    // SAFETY: the mapping holds nothing that its file does not, and it cannot be written to.
    unsafe {
        libc::munlock(start, length);
        libc::madvise(start, length, libc::MADV_DONTNEED);
        Errno::result(libc::mlock2(start, length, libc::MLOCK_ONFAULT)).map(drop)
    }
}

/// Where the program's tables for unwinding the stack begin.
pub fn unwind_tables() -> Option<u64> {
    Some(load_address()? + program_header_address(libc::PT_GNU_EH_FRAME)?)
}

/// What has been added to the addresses in the program's file.
fn load_address() -> Option<u64> {
    // SAFETY: the call takes no pointers.
    Some(unsafe { libc::getauxval(libc::AT_PHDR) } - program_header_address(libc::PT_PHDR)?)
}

fn program_header_address(kind: u32) -> Option<u64> {
    // SAFETY: the calls take no pointers.
    let [at, count] = [libc::AT_PHDR, libc::AT_PHNUM].map(|key| unsafe { libc::getauxval(key) });
    // SAFETY: the kernel has mapped that many program headers there, for the life of the process.
    let headers =
        unsafe { std::slice::from_raw_parts(at as *const libc::Elf64_Phdr, count as usize) };
    headers.iter().find(|it| it.p_type == kind).map(|it| it.p_vaddr)
}

/// The least size from which a block is [mapped separately](map_blocks_separately_from).
pub(crate) const LARGE_BLOCK: usize = 128 << 10;

/// Makes `malloc` give each block of at least `size` a mapping of its own, which is unmapped when it is
/// freed. By default it soon takes even megabytes from the heap, where they would stay locked.
pub(crate) fn map_blocks_separately_from(size: usize) {
    let size = libc::c_int::try_from(size.max(LARGE_BLOCK)).unwrap_or(libc::c_int::MAX);
    #[cfg(target_env = "gnu")]
    // SAFETY: the calls take no pointers.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, size);
        // Otherwise the heap would shrink and grow again by one such block.
        libc::mallopt(libc::M_TRIM_THRESHOLD, size.saturating_mul(2));
    }
}

pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointers.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Lets the control loop wait until `source` is readable.
pub fn watch(source: impl AsFd) -> io::Result<AsyncFd<OwnedFd>> {
    let copy = source.as_fd().try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` keeps one descriptor open for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) }?)
}

/// Reads all of a BPF hash map. It takes one system call for each batch of 32 to 128 entries, where
/// iterating takes two per entry.
pub fn entries<K: Pod + Default, V: Pod + Default>(map: &HashMap<MapData, K, V>) -> Vec<(K, V)> {
    // The kernel returns whole buckets, so a batch must have room for the fullest.
    let batch = ((16 << 10) / size_of::<V>()).clamp(32, 128);
    let (mut keys, mut values) = (Vec::<K>::with_capacity(batch), Vec::<V>::with_capacity(batch));
    let (fd, mut bucket, mut all) = (map.map().fd().as_fd().as_raw_fd(), 0_u32, Vec::new());
    loop {
        let (mut count, place) = (batch as u32, (&raw mut bucket).cast());
        let (keys_at, values_at) = (keys.as_mut_ptr().cast(), values.as_mut_ptr().cast());
        // SAFETY: aya has checked the sizes of `K` and `V` against the map's, each vector has room
        // for `count` of them, and a hash map's position is the number of a bucket.
        let outcome = unsafe {
            bpf_map_lookup_batch(fd, place, place, keys_at, values_at, &mut count, ptr::null())
        };
        // The last batch comes with `ENOENT`.
        if outcome == 0 || outcome == -libc::ENOENT {
            // SAFETY: the kernel has filled in `count` of each, and every bit pattern is valid.
            unsafe {
                keys.set_len(count as usize);
                values.set_len(count as usize);
            }
            all.extend(keys.drain(..).zip(values.drain(..)));
        }
        if outcome != 0 {
            return all;
        }
    }
}

/// Reads a record of the probes' ring buffer.
pub fn alarm_from(bytes: &[u8]) -> Option<Alarm> {
    record_from(bytes)
}

pub(crate) fn record_from<T: Pod>(bytes: &[u8]) -> Option<T> {
    // SAFETY: the length is checked, and every bit pattern is valid for the probes' records.
    (bytes.len() >= size_of::<T>()).then(|| unsafe { ptr::read_unaligned(bytes.as_ptr().cast()) })
}

/// The probes' array of lines, mapped so that granting credit needs no system call.
pub struct MappedLines(NonNull<[Line; MAX_LINES as usize]>);

// SAFETY: the mapping belongs to no thread, and is used only through atomics.
unsafe impl Send for MappedLines {}

impl MappedLines {
    const SIZE: usize = size_of::<[Line; MAX_LINES as usize]>();

    pub fn new(map: impl AsFd) -> io::Result<Self> {
        let size = NonZeroUsize::new(Self::SIZE).ok_or(Errno::EINVAL)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel chooses the address, and refuses a mapping larger than the map.
        Ok(Self(unsafe { mmap(None, size, access, MapFlags::MAP_SHARED, map, 0) }?.cast()))
    }

    pub fn all(&self) -> &[Line] {
        // SAFETY: the mapping lives as long as `self`, and every bit pattern is a `Line`.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for MappedLines {
    fn drop(&mut self) {
        // SAFETY: no borrow of the mapping outlives `self`.
        let _ = unsafe { munmap(self.0.cast(), Self::SIZE) };
    }
}
