//! The memory line: spending the reflex's credit, and holding offline tasks once it is gone.

use core::sync::atomic::AtomicU64;

use aya_ebpf::Global;
use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_send_signal};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use aya_log_ebpf::{debug, warn};
use levee_common::{
    Alarm, Fact, Hold, Line, Loss, MAX_HOLDS, MAX_LINES, Mark, NODE_LINE, OVERRUN_CHARGE,
    OVERRUN_DEFICIT, WAKE_GAP,
};

use crate::growth::PAGE_SIZE;
use crate::kernel::{Probed, Reader, current_task, fact, now};
use crate::maps::{add, lose, raise};
use crate::place::Place;

const SIGKILL: u32 = 9;
const SIGSTOP: u32 = 19;

#[map]
static LINES: Array<Line> = Array::with_max_entries(MAX_LINES, BPF_F_MMAPABLE);

#[map]
static HOLDS: HashMap<u32, Hold> = HashMap::with_max_entries(MAX_HOLDS, 0);

/// The address of the kernel's `vm_node_stat`, or zero where it is hidden.
#[unsafe(no_mangle)]
static NODE_STATS: Global<u64> = Global::new(0);

/// Zero in a dry run. The verifier then removes all code that could send a signal.
#[unsafe(no_mangle)]
static ARMED: Global<u32> = Global::new(0);

#[unsafe(no_mangle)]
static AGENT_PID: Global<u32> = Global::new(0);

/// Spends a charge on every line that it falls under, and holds the task if one has run out.
#[inline(always)]
pub fn spend(place: &Place, bytes: u64) {
    let holdable = place.is(Mark::HOLD);
    let mut ran_out = MAX_LINES;
    // Downwards, so that the node's line is the one named when several have run out.
    for index in (0..MAX_LINES).rev() {
        if place.lines >> index & 1 != 0 && !spend_on(index, bytes, holdable) {
            ran_out = index;
        }
    }
    if ARMED.load() != 0 && holdable && ran_out < MAX_LINES {
        hold(place, ran_out, bytes);
    }
}

/// Tells the reflex that the counters do not show all growth.
#[inline(always)]
pub fn note_uncounted() {
    if let Some(line) = LINES.get(NODE_LINE) {
        add(line.uncounted.as_ptr(), 1);
    }
}

/// Returns whether the line had credit for the charge.
#[inline(never)]
fn spend_on(index: u32, bytes: u64, holdable: bool) -> bool {
    let Some(line) = LINES.get(index) else { return true };
    add(line.spent.as_ptr(), bytes);
    if holdable {
        add(line.spent_holdable.as_ptr(), bytes);
    }
    if get(&line.active) == 0 {
        return true;
    }
    let spent = get(&line.spent);
    let has_credit = spent <= get(&line.hold_at)
        || (index == NODE_LINE && past_the_line(line, bytes).is_some_and(|past| past <= 0));
    let just_ran_out = !has_credit && get(&line.exhausted) == 0;
    if just_ran_out {
        set(&line.exhausted, 1);
    }
    if just_ran_out || spent >= get(&line.wake_at) {
        let time = now();
        if has_credit && index == NODE_LINE && is_only_churn(line, spent, time) {
            set(&line.wake_at, spent + WAKE_GAP / 4);
        } else {
            set(&line.wake_at, spent + WAKE_GAP);
            raise(&Alarm { kind: Alarm::WAKE, time, ..Alarm::default() });
        }
    }
    has_credit
}

/// The reflex has only just measured, and what was charged since has been freed or is cache. Page
/// tables and pipes' buffers look the same, so this is believed only a little beyond the credit.
#[inline(always)]
fn is_only_churn(line: &Line, spent: u64, time: u64) -> bool {
    time < get(&line.quiet_until)
        && spent < get(&line.hold_at) + 3 * WAKE_GAP
        && pinned().is_some_and(|it| it < get(&line.quiet_below))
}

/// How far this charge takes the node past its line, by the kernel's own counters.
///
/// It follows pinned memory rather than free memory: page cache then costs nothing, and the
/// per-CPU free lists, which a probe cannot add up, do not matter.
#[inline(always)]
fn past_the_line(line: &Line, bytes: u64) -> Option<i64> {
    Some((pinned()? + bytes - get(&line.pinned_ceiling)) as i64)
}

#[inline(always)]
fn pinned() -> Option<u64> {
    let stats = NODE_STATS.load();
    if stats == 0 {
        return None;
    }
    let stat = |item: Fact| -> u64 { Probed::at(stats + fact(item) * 8) };
    let pages = stat(Fact::StatActiveAnon)
        + stat(Fact::StatInactiveAnon)
        + stat(Fact::StatUnevictable)
        + stat(Fact::StatSlab);
    Some(pages * PAGE_SIZE.load())
}

/// Marks the current process as held, then stops it. No mark, no signal.
#[inline(never)]
fn hold(place: &Place, line: u32, bytes: u64) {
    let pid = (bpf_get_current_pid_tgid() >> 32) as u32;
    if pid == AGENT_PID.load() {
        return;
    }
    let leader = Probed::follow(current_task(), Fact::TaskLeader);
    let started = Probed::field(leader, Fact::TaskStarted);
    let time = now();
    let mut hold =
        Hold { workload: place.workload, started, held_at: time, line, ..Hold::default() };
    // SAFETY: the value stays valid while the program runs.
    if let Some(earlier) = unsafe { HOLDS.get(pid) }
        && earlier.started == started
    {
        if earlier.killed != 0 {
            return;
        }
        hold.held_at = earlier.held_at;
        hold.charged = earlier.charged + bytes;
    }
    let is_new = hold.charged == 0;
    hold.signalled_at = time;
    if HOLDS.insert(pid, hold, 0).is_err() {
        lose(Loss::Hold);
        warn!((), "cannot hold process {}: too many are held already", pid);
        return;
    }

    let past = match LINES.get(NODE_LINE) {
        Some(node) if line == NODE_LINE => past_the_line(node, bytes).unwrap_or(0),
        _ => 0,
    };
    let last_resort =
        place.is(Mark::KILL) && hold.charged >= OVERRUN_CHARGE && past >= OVERRUN_DEFICIT as i64;
    // SAFETY: the helper has no preconditions.
    let error = unsafe { bpf_send_signal(if last_resort { SIGKILL } else { SIGSTOP }) };
    if error != 0 {
        if is_new {
            let _ = HOLDS.remove(pid);
        }
        lose(Loss::Hold);
        debug!((), "cannot hold process {}: error {}", pid, error);
        return;
    }

    // The reflex removes a mark and then resumes the process. If it did both between the mark
    // above and the signal, only this second mark gets the process resumed.
    hold.signalled_at = now();
    hold.killed = last_resort.into();
    let _ = HOLDS.insert(pid, hold, 0);
    if is_new || last_resort {
        let kind = if last_resort { Alarm::LAST_RESORT } else { Alarm::WAKE };
        let alarm = Alarm { kind, pid, time, workload: place.workload, detail: past as u64 };
        if !raise(&alarm) && last_resort {
            hold.killed = Hold::UNREPORTED;
            let _ = HOLDS.insert(pid, hold, 0);
        }
    }
}

// Aligned words are read and written whole on every architecture that Levee runs on.
#[inline(always)]
fn get(word: &AtomicU64) -> u64 {
    // SAFETY: the pointer comes from a reference.
    unsafe { word.as_ptr().read_volatile() }
}

#[inline(always)]
fn set(word: &AtomicU64, value: u64) {
    // SAFETY: the pointer comes from a reference to a cell.
    unsafe { word.as_ptr().write_volatile(value) }
}
