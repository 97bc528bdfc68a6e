//! Load: time spent waiting on a run queue, and which offline workload ran meanwhile.
//!
//! All times are the run queue's own clock. The kernel restarts a wait when it moves the task to
//! another CPU, so only the part spent on the last queue is counted.

use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::BtfTracePointContext;
use levee_common::{Counters, Fact, Mark, Signal, UNPLACED};

use crate::cost::counted;
use crate::kernel::{Direct, Reader, cgroup_of};
use crate::maps::{add, counters};
use crate::place::place;

/// Offline turns that a CPU remembers. A wait that spans more blames only the latest.
const TURNS: usize = 8;
/// A new blocker is named once it has filled this much more of a workload's waits than the old.
const LONGEST_LEAD_NS: u64 = 50_000_000;

#[repr(C)]
#[derive(Clone, Copy)]
struct Turn {
    workload: u64,
    start: u64,
    end: u64,
}

#[repr(C)]
struct Cpu {
    /// The offline workload that is running, or `UNPLACED` if none is.
    running: u64,
    since: u64,
    /// Counts the finished turns, which `turns` keeps as a ring.
    finished: u64,
    turns: [Turn; TURNS],
}

#[map]
static CPUS: PerCpuArray<Cpu> = PerCpuArray::with_max_entries(1, 0);

/// `sched_switch(preempt, prev, next)`, which fires before the kernel accounts for the wait.
#[btf_tracepoint]
pub fn switch_tracepoint(context: BtfTracePointContext) -> i32 {
    if let Some(cpu) = CPUS.get_ptr_mut(0) {
        // SAFETY: only this program uses the value, on one CPU, with interrupts off.
        let cpu = unsafe { &mut *cpu };
        counted(Signal::Load, || switch(cpu, context.arg(2)));
    }
    0
}

#[inline(always)]
fn switch(cpu: &mut Cpu, next: u64) {
    let queue = Direct::follow(Direct::follow(next, Fact::TaskCfsQueue), Fact::CfsRunQueue);
    let clock: u64 = Direct::field(queue, Fact::RunQueueClock);
    if cpu.running != UNPLACED {
        cpu.turns[cpu.finished as usize % TURNS] =
            Turn { workload: cpu.running, start: cpu.since, end: clock };
        cpu.finished += 1;
        cpu.running = UNPLACED;
    }

    // Zero for the idle task.
    let queued: u64 = Direct::field(next, Fact::TaskQueued);
    if queued == 0 {
        return;
    }
    let place = place::<Direct>(cgroup_of::<Direct>(next));
    let offline = place.is(Mark::OFFLINE);
    if offline {
        cpu.running = place.workload;
        cpu.since = clock;
    }
    // Kernel threads run on every CPU, and would contend for one entry that nothing reads.
    if place.workload == UNPLACED
        && cpu.turns[cpu.finished.wrapping_sub(1) as usize % TURNS].end <= queued
    {
        return;
    }
    let Some(own) = counters(place.workload) else { return };
    own.ran_at = clock;
    if queued < clock {
        add(&mut own.waited, clock - queued);
        if !offline {
            blame(cpu, queued, own);
        }
    }
}

/// Charges the offline turns since `queued` with the part of the wait that they filled.
#[inline(always)]
fn blame(cpu: &Cpu, queued: u64, own: &mut Counters) {
    for age in 1..=TURNS as u64 {
        let turn = &cpu.turns[cpu.finished.wrapping_sub(age) as usize % TURNS];
        if turn.end <= queued {
            break;
        }
        let overlap = turn.end - turn.start.max(queued);
        add(&mut own.waited_behind_offline, overlap);
        if age == 1 {
            vote(own, turn.workload, overlap);
        }
        if let Some(culprit) = counters(turn.workload) {
            add(&mut culprit.wait_caused, overlap);
        }
    }
}

/// A majority vote, weighted by time. CPUs may race here, which only loses a vote.
#[inline(always)]
fn vote(own: &mut Counters, workload: u64, overlap: u64) {
    if own.blocker == workload {
        own.blocker_lead = (own.blocker_lead + overlap).min(LONGEST_LEAD_NS);
    } else if own.blocker_lead > overlap {
        own.blocker_lead -= overlap;
    } else {
        own.blocker = workload;
        own.blocker_lead = overlap - own.blocker_lead;
    }
}
