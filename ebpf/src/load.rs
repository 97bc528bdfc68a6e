//! Load: time spent running, time spent waiting on a run queue, and which offline workload ran meanwhile.
//!
//! All times are the run queue's own clock. The kernel restarts a wait when it moves the task to
//! another CPU, so only the part spent on the last queue is counted.
//!
//! Looking in hash maps is most of what a switch would cost, so each CPU remembers the cgroups that
//! ran lately, and adds up their short waits.

use aya_ebpf::helpers::bpf_get_smp_processor_id;
use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::BtfTracePointContext;
use levee_common::{Counters, FIRST_WAIT_BOUND_NS, Fact, LongWaitReport, Mark, Signal, UNPLACED};

use crate::cost::counted;
use crate::kernel::{Direct, Reader, cgroup_id, cgroup_of};
use crate::maps::{add, counters};
use crate::place::place;
use crate::waits::{count, waits_of, watch_tail};

/// How many offline time slices a CPU remembers. A wait that spans more is blamed only on the latest ones.
const REMEMBERED_SLICES: usize = 8;
/// The cap on a blocker's lead. A new blocker is named once it has caused this much more of a
/// workload's waits than the old one.
const LARGEST_BLOCKER_MARGIN_NS: u64 = 50_000_000;
/// A CPU remembers two to the power of this many cgroups.
const RECENT_BITS: u32 = 4;
/// How long a CPU remembers a cgroup. It is far less than the time between two of the agent's readings.
const REMEMBERED_NS: u64 = 20_000_000;
const LONGEST_UNSAVED_NS: u64 = 200_000;
const LONGEST_UNSAVED_RUN_NS: u64 = 1_000_000;

#[repr(C)]
#[derive(Clone, Copy)]
struct TimeSlice {
    workload: u64,
    start: u64,
    end: u64,
}

#[repr(C)]
struct Recent {
    cgroup: u64,
    until: u64,
    workload: u64,
    /// The flags of the workload's mark.
    flags: u64,
    /// Waiting time that has not yet been added to the workload's counters.
    unsaved: u64,
    /// The same for running time.
    unsaved_run: u64,
    /// The number of waits of the histogram's first bucket that have not yet been added to it.
    unsaved_short_waits: u64,
}

impl Recent {
    #[inline(always)]
    fn is(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }
}

#[repr(C)]
struct Cpu {
    /// When the present time slice began. `slot` is its cgroup's place in `recent`.
    since: u64,
    slot: u64,
    /// Counts the finished offline time slices. `turns` keeps the latest ones as a ring.
    finished: u64,
    turns: [TimeSlice; REMEMBERED_SLICES],
    recent: [Recent; 1 << RECENT_BITS],
}

#[map]
static CPUS: PerCpuArray<Cpu> = PerCpuArray::with_max_entries(1, 0);

/// The workload that each CPU is running. Its present time slice is in no counter yet.
#[map]
static RUNNING: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

/// `sched_switch(preempt, prev, next)`, which fires before the kernel accounts for the wait.
#[btf_tracepoint]
pub fn switch_tracepoint(context: BtfTracePointContext) -> i32 {
    if let (Some(cpu), Some(running)) = (CPUS.get_ptr_mut(0), RUNNING.get_ptr_mut(0)) {
        // SAFETY: only this program writes the values, on one CPU, with interrupts off.
        let (cpu, running) = unsafe { (&mut *cpu, &mut *running) };
        counted(Signal::Load, || switch(cpu, running, context.arg(2)));
    }
    0
}

#[inline(always)]
fn switch(cpu: &mut Cpu, running: &mut u64, next: u64) {
    let queue = Direct::follow(Direct::follow(next, Fact::TaskCfsQueue), Fact::CfsRunQueue);
    let clock: u64 = Direct::field(queue, Fact::RunQueueClock);
    if core::mem::replace(running, UNPLACED) != UNPLACED {
        end_time_slice(cpu, clock);
    }

    // The time of queueing is zero for the idle task.
    let queued: u64 = Direct::field(next, Fact::TaskQueued);
    if queued == 0 {
        return;
    }
    let cgroup = cgroup_of::<Direct>(next);
    let id = cgroup_id::<Direct>(cgroup);
    // Cgroup ids are evenly spaced, so they are hashed with the golden ratio.
    let slot = id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - RECENT_BITS);
    let recent = &mut cpu.recent[slot as usize];
    let is_news = recent.cgroup != id || clock >= recent.until;
    if is_news {
        if recent.unsaved | recent.unsaved_run != 0 {
            save(recent);
        }
        save_short_waits(recent);
        let place = place::<Direct>(cgroup);
        (recent.cgroup, recent.until) = (id, clock + REMEMBERED_NS);
        (recent.workload, recent.flags) = (place.workload, place.flags.into());
    }
    let is_offline = recent.is(Mark::OFFLINE);
    (*running, cpu.since, cpu.slot) = (recent.workload, clock, slot);
    let last_turn = &cpu.turns[cpu.finished.wrapping_sub(1) as usize % REMEMBERED_SLICES];
    let was_behind = !is_offline && last_turn.end > queued;
    // Kernel threads run on every CPU, and would contend for one entry that nothing reads.
    if recent.workload == UNPLACED && !was_behind {
        return;
    }
    let (wait, mut behind_offline) = (clock.saturating_sub(queued), 0);
    recent.unsaved += wait;
    if (is_news || was_behind || recent.unsaved >= LONGEST_UNSAVED_NS)
        && let Some(own) = save(recent)
    {
        own.ran_at = clock;
        if was_behind {
            behind_offline = blame(&cpu.turns, cpu.finished, queued, own);
        }
    }
    if is_offline || recent.workload == UNPLACED {
        return;
    }
    if wait <= FIRST_WAIT_BOUND_NS {
        recent.unsaved_short_waits += 1;
    } else if let Some(waits) = waits_of(recent.workload) {
        count(&mut waits.all, wait);
        count(&mut waits.behind_offline, behind_offline);
        if recent.is(Mark::SERVICE) {
            watch_tail(waits, behind_offline, || LongWaitReport {
                service: recent.workload,
                blocker: last_turn.workload,
                // SAFETY: the helper has no preconditions.
                cpu: unsafe { bpf_get_smp_processor_id() },
                allowed_cpus: Direct::field(next, Fact::TaskAllowedCpus),
            });
        }
    }
}

#[inline(always)]
fn end_time_slice(cpu: &mut Cpu, clock: u64) {
    let recent = &mut cpu.recent[cpu.slot as usize % (1 << RECENT_BITS)];
    if recent.is(Mark::OFFLINE) {
        cpu.turns[cpu.finished as usize % REMEMBERED_SLICES] =
            TimeSlice { workload: recent.workload, start: cpu.since, end: clock };
        cpu.finished += 1;
    }
    recent.unsaved_run += clock.saturating_sub(cpu.since);
    if recent.unsaved_run >= LONGEST_UNSAVED_RUN_NS {
        save(recent);
    }
}

#[inline(always)]
fn save_short_waits(recent: &mut Recent) {
    let short = core::mem::take(&mut recent.unsaved_short_waits);
    if short > 0
        && let Some(waits) = waits_of(recent.workload)
    {
        add(&mut waits.all[0], short);
    }
}

#[inline(always)]
fn save(recent: &mut Recent) -> Option<&'static mut Counters> {
    let waited = core::mem::take(&mut recent.unsaved);
    let ran_for = core::mem::take(&mut recent.unsaved_run);
    let own = counters(recent.workload)?;
    add(&mut own.waited, waited);
    add(&mut own.ran_for, ran_for);
    Some(own)
}

/// Blames each offline time slice since `queued` for the part of the wait that it overlapped,
/// and returns the sum of those parts.
#[inline(always)]
fn blame(
    turns: &[TimeSlice; REMEMBERED_SLICES],
    finished: u64,
    queued: u64,
    own: &mut Counters,
) -> u64 {
    let mut behind_offline = 0;
    for age in 1..=REMEMBERED_SLICES as u64 {
        let turn = &turns[finished.wrapping_sub(age) as usize % REMEMBERED_SLICES];
        if turn.end <= queued {
            break;
        }
        let overlap = turn.end - turn.start.max(queued);
        behind_offline += overlap;
        if age == 1 {
            vote(own, turn.workload, overlap);
        }
        if let Some(culprit) = counters(turn.workload) {
            add(&mut culprit.wait_caused, overlap);
        }
    }
    add(&mut own.waited_behind_offline, behind_offline);
    behind_offline
}

/// Updates the workload's blocker by a majority vote, weighted by time. CPUs may race here, which
/// only loses a vote.
#[inline(always)]
fn vote(own: &mut Counters, workload: u64, overlap: u64) {
    if own.blocker == workload {
        own.blocker_lead = (own.blocker_lead + overlap).min(LARGEST_BLOCKER_MARGIN_NS);
    } else if own.blocker_lead > overlap {
        own.blocker_lead -= overlap;
    } else {
        own.blocker = workload;
        own.blocker_lead = overlap - own.blocker_lead;
    }
}
