//! Load: time spent waiting on a run queue, and which offline workload ran meanwhile.
//!
//! All times are the run queue's own clock. The kernel restarts a wait when it moves the task to
//! another CPU, so only the part spent on the last queue is counted.

use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::BtfTracePointContext;
use levee_common::{Fact, Mark, UNPLACED};

use crate::kernel::{Direct, Reader, cgroup_of};
use crate::maps::{add, counters};
use crate::place::place;

/// Offline turns that a CPU remembers. A wait that spans more blames only the latest.
const TURNS: usize = 8;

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
        switch(unsafe { &mut *cpu }, context.arg(2));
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
    if queued < clock
        && let Some(own) = counters(place.workload)
    {
        add(&mut own.waited, clock - queued);
        if !offline {
            blame(cpu, queued, &mut own.waited_behind_offline);
        }
    }
}

/// Charges the offline turns since `queued` with the part of the wait that they filled.
#[inline(always)]
fn blame(cpu: &Cpu, queued: u64, behind_offline: &mut u64) {
    for age in 1..=TURNS as u64 {
        let turn = &cpu.turns[cpu.finished.wrapping_sub(age) as usize % TURNS];
        if turn.end <= queued {
            break;
        }
        let overlap = turn.end - turn.start.max(queued);
        add(behind_offline, overlap);
        if let Some(culprit) = counters(turn.workload) {
            add(&mut culprit.wait_caused, overlap);
        }
    }
}
