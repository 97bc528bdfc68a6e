//! Holding offline work at a memory line.
//!
//! A probe cannot freeze a cgroup, so it asks the reflex to, a little ahead of the line. If the
//! reflex is late, the probe stops the allocating process itself, which its parent can see.

use aya_ebpf::Global;
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_send_signal};
use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use aya_log_ebpf::{debug, warn};
use levee_common::{Alarm, Fact, FreezeRequest, Hold, Line, Loss, MAX_HOLDS, Mark, NODE_LINE};

use crate::kernel::{Probed, Reader, current_task, now, started};
use crate::line::{LINES, UNKNOWN, get, pinned};
use crate::maps::{add, lose, raise};
use crate::place::Place;

const SIGKILL: u32 = 9;
pub const SIGSTOP: u32 = 19;

/// With this many workloads waiting to be frozen, the processes of any other are stopped instead.
const MAX_FREEZE_REQUESTS: u32 = 1024;

#[map]
static FREEZE_REQUESTS: HashMap<u64, FreezeRequest> =
    HashMap::with_max_entries(MAX_FREEZE_REQUESTS, 0);

#[map]
static HOLDS: HashMap<u32, Hold> = HashMap::with_max_entries(MAX_HOLDS, 0);

#[unsafe(no_mangle)]
static AGENT_PID: Global<u32> = Global::new(0);

/// Asks the reflex to freeze a workload. Returns whether the freeze is late: since it was asked for, this
/// workload has charged all of [`Line::charge_until_frozen`], or offline work as a whole has done so with no
/// pass of the reflex.
#[inline(never)]
pub fn ask_for_freeze(workload: u64, index: u32, bytes: u64) -> bool {
    let (Some(line), Some(node)) = (LINES.get(index), LINES.get(NODE_LINE)) else { return true };
    let allowed = get(&line.charge_until_frozen);
    if allowed == 0 {
        return true;
    }
    add(line.spent_unfrozen.as_ptr(), bytes);
    let is_reflex_late = get(&line.spent_unfrozen) >= get(&line.late_at);
    if let Some(request) = FREEZE_REQUESTS.get_ptr_mut(workload) {
        // SAFETY: the value stays valid while the program runs.
        let request = unsafe { &mut *request };
        add(&mut request.charged, bytes);
        return is_reflex_late || request.charged >= allowed;
    }
    let time = now();
    let request = FreezeRequest { asked_at: time, charged: bytes, line: index.into() };
    if FREEZE_REQUESTS.insert(workload, request, BPF_NOEXIST.into()).is_err() {
        // Either another CPU has just asked, or the map is full.
        return is_reflex_late || FREEZE_REQUESTS.get_ptr(workload).is_none();
    }
    add(node.freeze_requests.as_ptr(), 1);
    raise(&Alarm { kind: Alarm::WAKE, time, workload, ..Alarm::default() });
    is_reflex_late
}

/// Records the current process as held, then stops it. If it cannot be recorded, no signal is sent.
#[inline(never)]
pub fn stop(place: &Place, index: u32, bytes: u64) {
    let pid = (bpf_get_current_pid_tgid() >> 32) as u32;
    let (Some(line), Some(node)) = (LINES.get(index), LINES.get(NODE_LINE)) else { return };
    if pid == AGENT_PID.load() {
        return;
    }
    let (pinned, time, started) = (pinned(index, line), now(), started(current_task()));
    // SAFETY: the value is copied at once, and stays valid while the program runs.
    let earlier = unsafe { HOLDS.get(pid) }.filter(|earlier| earlier.started == started);
    let is_new = earlier.is_none();
    let mut hold = Hold::default();
    if let Some(earlier) = earlier {
        if earlier.killed != 0 {
            return;
        }
        hold = *earlier;
        hold.charged += bytes;
        hold.overran = overran(&hold, line, pinned);
    } else {
        (hold.workload, hold.started, hold.held_at) = (place.workload, started, time);
        (hold.pinned_then, hold.unholdable_then) = (pinned, unholdable(line));
        note_ancestors(&mut hold);
        add(node.stops_made.as_ptr(), 1);
    }
    (hold.line, hold.signalled_at) = (index, time);
    if HOLDS.insert(pid, hold, 0).is_err() {
        lose(Loss::Hold);
        warn!((), "cannot hold process {}: too many are held already", pid);
        return;
    }

    let past = match index == NODE_LINE && pinned != UNKNOWN {
        true => (pinned + bytes - get(&line.pinned_ceiling)) as i64,
        false => 0,
    };
    let limit = get(&line.overrun);
    let last_resort = place.is(Mark::KILL) && past >= limit as i64 && hold.overran >= limit / 2;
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

/// Returns how much of what a held process has charged cannot have been page cache. `SIGSTOP` does
/// not interrupt a long write, whose page cache is charged. So a process is blamed for no more than
/// the rise in pinned memory that online work's charges do not explain.
#[inline(always)]
fn overran(hold: &Hold, line: &Line, pinned: u64) -> u64 {
    if pinned == UNKNOWN {
        return hold.charged;
    }
    let unexplained = (pinned - hold.pinned_then) - (unholdable(line) - hold.unholdable_then);
    hold.charged.min((unexplained as i64).max(0) as u64)
}

#[inline(always)]
fn unholdable(line: &Line) -> u64 {
    get(&line.spent) - get(&line.spent_holdable)
}

/// Records the current process's ancestors. It must be done now, since the chain is lost once the
/// process has been killed.
#[inline(always)]
fn note_ancestors(hold: &mut Hold) {
    let mut task = current_task();
    for pid in &mut hold.ancestors {
        task = Probed::follow(task, Fact::TaskParent);
        *pid = Probed::field(task, Fact::TaskProcess);
    }
}
