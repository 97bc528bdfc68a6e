//! The memory line: spending the reflex's credit, and deciding when offline work must be held.

use core::sync::atomic::AtomicU64;

use aya_ebpf::Global;
use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, PerCpuArray};
use levee_common::{Alarm, Fact, Line, MAX_LINES, MAX_NUMA_NODES, Mark, NODE_LINE, WAKE_GAP};

use crate::growth::PAGE_SIZE;
use crate::hold;
use crate::kernel::{Probed, Reader, fact, now};
use crate::maps::{add, raise};
use crate::place::Place;

#[map]
pub static LINES: Array<Line> = Array::with_max_entries(MAX_LINES, BPF_F_MMAPABLE);

/// What one CPU has charged on a line since the time `since`, and has yet to add to its totals. If
/// hundreds of CPUs added every charge, they would queue for one cache line.
#[repr(C)]
struct Batch {
    since: u64,
    bytes: u64,
    holdable_bytes: u64,
}

#[map]
static BATCHES: PerCpuArray<Batch> = PerCpuArray::with_max_entries(MAX_LINES, 0);

/// The address of the kernel's `vm_node_stat`, or zero where it is hidden.
#[unsafe(no_mangle)]
static NODE_STATS: Global<u64> = Global::new(0);

/// The address of the kernel's `node_data`, or zero where it is hidden or there is one NUMA node.
#[unsafe(no_mangle)]
static NUMA_NODES: Global<u64> = Global::new(0);

/// Zero in a dry run. The verifier then removes all code that could hold anything.
#[unsafe(no_mangle)]
static ARMED: Global<u32> = Global::new(0);

/// The state of a line after a charge. Shifted by the line's index, the states of all lines fit in
/// one word.
#[repr(u64)]
enum Standing {
    HasCredit = 0,
    WithinLead = 1,
    PastTheLine = 1 << MAX_LINES,
}

/// Spends a charge on every line that it falls under, and holds the task if one is running out.
#[inline(always)]
pub fn spend(place: &Place, bytes: u64) {
    // The verifier cannot know that this is zero, nor the value of any sum with it. Linux 5.10's
    // verifier loses track of the constants that a function returns, and would otherwise remove the
    // holds as dead code.
    static ZERO: AtomicU64 = AtomicU64::new(0);
    let (mut standings, holdable) = (get(&ZERO), place.is(Mark::HOLD));
    for index in 0..MAX_LINES {
        if place.lines >> index & 1 != 0 {
            standings += (spend_on(index, bytes, holdable) as u64) << index;
        }
    }
    if ARMED.load() == 0 || !holdable || standings == 0 {
        return;
    }
    // When several lines have run out, the one with the lowest index is named. The node's comes first.
    let past = standings >> MAX_LINES;
    let line = if past == 0 { standings } else { past }.trailing_zeros();
    if hold::ask_for_freeze(place.workload, line, bytes) && past != 0 {
        hold::stop(place, line, bytes);
    }
}

/// Tells the reflex that the counters do not show all growth.
#[inline(always)]
pub fn note_uncounted() {
    if let Some(line) = LINES.get(NODE_LINE) {
        add(line.uncounted.as_ptr(), 1);
    }
}

#[inline(never)]
fn spend_on(index: u32, bytes: u64, holdable: bool) -> Standing {
    let Some(line) = LINES.get(index) else { return Standing::HasCredit };
    if !add_to_batch(index, line, bytes, holdable) || get(&line.active) == 0 {
        return Standing::HasCredit;
    }
    let (spent, least) = (get(&line.spent), get(&line.freeze_below) as i64);
    let mut left = (get(&line.hold_at) - spent) as i64;
    if left >= least && spent < get(&line.wake_at) {
        return Standing::HasCredit;
    }
    set(&line.cpu_batch, 0);
    // Pinned memory is followed rather than free memory: page cache then costs nothing, and the
    // per-CPU free lists, which a probe cannot add up, do not matter.
    let pinned = pinned(index, line);
    if pinned != UNKNOWN {
        left = left.max((get(&line.pinned_ceiling) - pinned - bytes) as i64);
    }
    let has_credit = left >= least;
    let just_ran_out = !has_credit && get(&line.exhausted) == 0;
    if just_ran_out {
        set(&line.exhausted, 1);
    }
    if just_ran_out || spent >= get(&line.wake_at) {
        let time = now();
        if has_credit && is_only_churn(line, spent, pinned, time) {
            set(&line.wake_at, spent + WAKE_GAP / 4);
        } else {
            set(&line.wake_at, spent + WAKE_GAP);
            raise(&Alarm { kind: Alarm::WAKE, time, ..Alarm::default() });
        }
    }
    if has_credit {
        Standing::HasCredit
    } else if left >= get(&line.stop_below) as i64 {
        Standing::WithinLead
    } else {
        Standing::PastTheLine
    }
}

/// Adds a charge to this CPU's batch, and returns whether that has now been added to the line's totals.
#[inline(always)]
fn add_to_batch(index: u32, line: &Line, bytes: u64, holdable: bool) -> bool {
    let Some(batch) = BATCHES.get_ptr_mut(index) else { return false };
    // SAFETY: the value is this CPU's, and the kernel does not run a program twice at once on one CPU.
    let batch = unsafe { &mut *batch };
    let since = get(&line.measured_at);
    if batch.since != since {
        *batch = Batch { since, bytes: 0, holdable_bytes: 0 };
    }
    batch.bytes += bytes;
    batch.holdable_bytes += bytes * u64::from(holdable);
    if batch.bytes < get(&line.cpu_batch) {
        return false;
    }
    add(line.spent.as_ptr(), core::mem::take(&mut batch.bytes));
    add(line.spent_holdable.as_ptr(), core::mem::take(&mut batch.holdable_bytes));
    true
}

/// Whether the reflex has only just measured, and what was charged since has been freed or is page cache.
/// Page tables and pipe buffers look the same, so this is believed only a little beyond the credit.
#[inline(always)]
fn is_only_churn(line: &Line, spent: u64, pinned: u64, time: u64) -> bool {
    time < get(&line.quiet_until)
        && spent < get(&line.hold_at) + 3 * WAKE_GAP
        && pinned != UNKNOWN
        && pinned < get(&line.quiet_below)
}

/// What [`pinned`] returns for a cgroup's limit, and where the kernel hides its counters.
pub const UNKNOWN: u64 = 0;

/// The memory under a line that cannot be reclaimed, by the kernel's own counters.
#[inline(always)]
pub fn pinned(index: u32, line: &Line) -> u64 {
    if index == NODE_LINE {
        let stats = NODE_STATS.load();
        return if stats == 0 { UNKNOWN } else { pinned_by(stats) };
    }
    let (table, mut nodes, mut total) = (NUMA_NODES.load(), get(&line.numa_nodes), UNKNOWN);
    if table == 0 || nodes == 0 {
        return UNKNOWN;
    }
    for _ in 0..MAX_NUMA_NODES {
        let number = (nodes & 0xff) - 1;
        total += pinned_by(Probed::at::<u64>(table + number * 8) + fact(Fact::NumaNodeStats));
        nodes >>= 8;
        if nodes == 0 {
            break;
        }
    }
    total
}

#[inline(always)]
fn pinned_by(stats: u64) -> u64 {
    let stat = |item: Fact| -> u64 { Probed::at(stats + fact(item) * 8) };
    let pages = stat(Fact::StatActiveAnon)
        + stat(Fact::StatInactiveAnon)
        + stat(Fact::StatUnevictable)
        + stat(Fact::StatSlab);
    pages * PAGE_SIZE.load()
}

// Aligned words are read and written whole on every architecture that Levee runs on.
#[inline(always)]
pub fn get(word: &AtomicU64) -> u64 {
    // SAFETY: the pointer comes from a reference.
    unsafe { word.as_ptr().read_volatile() }
}

#[inline(always)]
pub fn set(word: &AtomicU64, value: u64) {
    // SAFETY: the pointer comes from a reference to a cell.
    unsafe { word.as_ptr().write_volatile(value) }
}
