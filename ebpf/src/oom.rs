//! OOM: each kill by the kernel, its victim, and which limit ran out.

use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::BtfTracePointContext;
use levee_common::{Alarm, Fact, Signal};

use crate::cost::counted;
use crate::kernel::{Probed, Reader, cgroup_id, cgroup_of, fact, function_entry, now};
use crate::maps::{add, counters, raise};
use crate::place::{Place, place};

const CONSTRAINT_NONE: u32 = 0;
const ORDER_SYSRQ: i32 = -1;

/// The `oom_control` of the latest call to the OOM killer. The kernel allows one call at a time.
#[map]
static OOM_CONTROL: Array<u64> = Array::with_max_entries(1, 0);

function_entry!(Oom, oom_fentry, oom_kprobe, out_of_memory(0));

/// `out_of_memory(oc)`, which does not always kill.
#[inline(always)]
fn out_of_memory(control: u64) {
    if let Some(latest) = OOM_CONTROL.get_ptr_mut(0) {
        // SAFETY: the value stays valid while the program runs.
        unsafe { *latest = control };
    }
}

/// `mark_victim(task or pid, ...)`, which always fires within `out_of_memory`.
#[btf_tracepoint]
pub fn victim_tracepoint(context: BtfTracePointContext) -> i32 {
    if let Some(control @ 1..) = OOM_CONTROL.get(0).copied() {
        counted(Signal::Oom, || victim(control, &context));
    }
    0
}

#[inline(always)]
fn victim(control: u64, context: &BtfTracePointContext) {
    let chosen = Probed::follow(control, Fact::OomChosen);
    // A task that is dying already gets marked without being chosen.
    if chosen == 0 {
        return;
    }
    // With `memory.oom.group` the chosen task's whole cgroup dies. Where the tracepoint does not
    // name each task, the chosen one stands for them.
    let task = if fact(Fact::VictimIsTask) == 1 { context.arg(0) } else { chosen };
    let Place { workload, lines, .. } = place::<Probed>(cgroup_of::<Probed>(task));
    // The victim was outside the scope.
    if lines == 0 {
        return;
    }
    if let Some(counters) = counters(workload) {
        add(&mut counters.oom_kills, 1);
    }

    let memcg = Probed::follow(control, Fact::OomMemcg);
    let (kind, detail) = if memcg != 0 {
        let cgroup = Probed::follow(memcg + fact(Fact::MemcgCss), Fact::CssCgroup);
        (Alarm::OOM_LIMIT, cgroup_id::<Probed>(cgroup))
    } else if Probed::field::<i32>(control, Fact::OomOrder) == ORDER_SYSRQ {
        (Alarm::OOM_OTHER, 0)
    } else if Probed::field::<u32>(control, Fact::OomConstraint) == CONSTRAINT_NONE {
        (Alarm::OOM_NODE, 0)
    } else {
        (Alarm::OOM_NUMA, 0)
    };
    let pid = Probed::field(task, Fact::TaskProcess);
    raise(&Alarm { kind, pid, time: now(), workload, detail });
}
