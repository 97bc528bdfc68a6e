//! Stalls: thread time spent waiting for memory.
//!
//! The kernel calls these two functions even when PSI is off at boot.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use levee_common::Fact;

use crate::kernel::{Probed, Reader, cgroup_of, current_task, function_entry, now};
use crate::maps::{add, counters};
use crate::place::place;

const PF_KTHREAD: u32 = 0x0020_0000;
/// A stall this old is assumed to have ended unseen, and no longer hides the thread's later ones.
const STALE_NS: u64 = 30_000_000_000;

#[repr(C)]
#[derive(Clone, Copy)]
struct Stall {
    since: u64,
    /// The address of the caller's `flags`, which pairs an end with its start when stalls nest.
    token: u64,
}

/// The outermost stall of each thread. An LRU map would recycle live entries on a host with more
/// than 64 CPUs, since each CPU reserves a batch.
#[map]
static STALLS: HashMap<u32, Stall> = HashMap::with_max_entries(8192, 0);

const RECENT_THREADS: u32 = 4096;
/// Each entry holds a thread id and the second in which that thread last stalled. The index is the
/// id modulo the array's size.
#[map]
static LAST_STALLED: Array<u64> = Array::with_max_entries(RECENT_THREADS, 0);

function_entry!(Stall, stall_enter_fentry, stall_enter_kprobe, enter(0));
function_entry!(Stall, stall_leave_fentry, stall_leave_kprobe, leave(0));

/// `psi_memstall_enter(flags)`
#[inline(always)]
fn enter(token: u64) {
    // Background reclaim in kernel threads calls this function too, but delays nobody.
    if Probed::field::<u32>(current_task(), Fact::TaskFlags) & PF_KTHREAD != 0 {
        return;
    }
    let since = now();
    let nested = outermost().is_some_and(|s| s.token != token && since - s.since < STALE_NS);
    if !nested {
        let _ = STALLS.insert(thread(), Stall { since, token }, 0);
    }
}

/// `psi_memstall_leave(flags)`
#[inline(always)]
fn leave(token: u64) {
    let Some(stall) = outermost().filter(|stall| stall.token == token) else { return };
    let _ = STALLS.remove(thread());
    let place = place::<Probed>(cgroup_of::<Probed>(current_task()));
    if let Some(counters) = counters(place.workload) {
        let time = now();
        add(&mut counters.stalled, time - stall.since);
        if is_first_this_second(time) {
            add(&mut counters.stalled_threads, 1);
        }
    }
}

#[inline(always)]
fn is_first_this_second(time: u64) -> bool {
    let stamp = u64::from(thread()) << 32 | (time / 1_000_000_000);
    // SAFETY: the value stays valid while the program runs.
    let swap = |slot: *mut u64| unsafe { slot.replace(stamp) };
    LAST_STALLED.get_ptr_mut(thread() % RECENT_THREADS).map(swap) != Some(stamp)
}

#[inline(always)]
fn outermost() -> Option<Stall> {
    // SAFETY: the value is copied at once, and stays valid while the program runs.
    unsafe { STALLS.get(thread()) }.copied()
}

#[inline(always)]
fn thread() -> u32 {
    bpf_get_current_pid_tgid() as u32
}
