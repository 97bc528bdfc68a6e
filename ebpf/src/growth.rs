//! Memory growth: every batch of pages that a task charges to its own cgroup, or gives back.

use aya_ebpf::Global;
use aya_ebpf::helpers::bpf_get_current_task_btf;
use aya_ebpf::macros::{fentry, kprobe, map};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::{FEntryContext, ProbeContext};
use levee_common::{
    Alarm, Allocator, Counters, Fact, LISTING_GAP, Loss, MAX_DEPTH, MAX_WORKLOADS, Mark,
    OFFLINE_OOM_SCORE, OOM_SCORE_ALARM_GAP_NS, Signal, UNPLACED,
};

use crate::cost::counted;
use crate::kernel::{Direct, Probed, Reader, cgroup_of, current_task, fact, has, memory_css, now};
use crate::line;
use crate::maps::{add, counters, entry, known_counters, lose, raise};
use crate::place::place;

#[unsafe(no_mangle)]
pub static PAGE_SIZE: Global<u64> = Global::new(4096);

/// The offline workloads that have lately allocated. The reflex finds them here without looking at
/// every workload, and the control loop removes them.
#[map]
static ALLOCATORS: HashMap<u64, Allocator> = HashMap::with_max_entries(MAX_WORKLOADS, 0);

/// The fentry program of the memory probe. This probe runs most often, so it uses plain loads,
/// which cost far less than helper calls. They need a task whose type the verifier knows, which
/// Linux 5.10 cannot give.
#[fentry]
pub fn charge_fentry(context: FEntryContext) -> i32 {
    let (counter, pages) = (context.arg(0), context.arg(1));
    counted(Signal::Memory, || match has(Fact::TypedTaskHelper) {
        // SAFETY: the helper has no preconditions.
        true => charge::<Direct>(unsafe { bpf_get_current_task_btf() } as u64, counter, pages),
        false => charge::<Probed>(current_task(), counter, pages),
    });
    0
}

#[kprobe]
pub fn charge_kprobe(context: ProbeContext) -> u32 {
    let (counter, pages) = (context.arg(0).unwrap_or(0), context.arg(1).unwrap_or(0));
    counted(Signal::Memory, || charge::<Probed>(current_task(), counter, pages));
    0
}

#[fentry]
pub fn uncharge_fentry(context: FEntryContext) -> i32 {
    let pages = context.arg(1);
    counted(Signal::Memory, || match has(Fact::TypedTaskHelper) {
        // SAFETY: the helper has no preconditions.
        true => uncharge::<Direct>(unsafe { bpf_get_current_task_btf() } as u64, pages),
        false => uncharge::<Probed>(current_task(), pages),
    });
    0
}

#[kprobe]
pub fn uncharge_kprobe(context: ProbeContext) -> u32 {
    let pages = context.arg(1).unwrap_or(0);
    counted(Signal::Memory, || uncharge::<Probed>(current_task(), pages));
    0
}

/// `page_counter_uncharge(counter, nr_pages)`, which tells the agent whose files need reading.
#[inline(always)]
fn uncharge<R: Reader>(task: u64, pages: u64) {
    let workload = place::<R>(cgroup_of::<R>(task)).workload;
    if workload != UNPLACED
        && let Some(counters) = known_counters(workload)
    {
        add(&mut counters.freed_pages, pages);
    }
}

/// `page_counter_try_charge(counter, nr_pages, fail)`
#[inline(always)]
fn charge<R: Reader>(task: u64, counter: u64, pages: u64) {
    // The function also serves swap and huge-page counters, and charges for other cgroups.
    if counter != own_memory_counter::<R>(task) || will_fail::<R>(counter, pages) {
        return;
    }
    let bytes = pages * PAGE_SIZE.load();
    let place = place::<R>(cgroup_of::<R>(task));
    if place.is(Mark::TOO_DEEP) {
        lose(Loss::Depth);
        line::note_uncounted();
    } else if let Some(counters) = counters(place.workload) {
        add(&mut counters.charged, bytes);
        counters.charged_at = now();
        if place.is(Mark::OFFLINE) && counters.charged - counters.charged_when_listed >= LISTING_GAP
        {
            list_as_allocator(place.workload, counters);
        }
        if place.is(Mark::OOM_FIRST) {
            check_oom_score::<R>(task, place.workload, counters);
        }
    } else {
        line::note_uncounted();
    }
    line::spend(&place, bytes);
}

#[inline(always)]
fn list_as_allocator(workload: u64, counters: &mut Counters) {
    counters.charged_when_listed = counters.charged;
    if let Some(allocator) = entry(&ALLOCATORS, &workload) {
        *allocator = Allocator { charged: counters.charged, at: counters.charged_at };
    }
}

/// Tells the agent if the task lacks the offline OOM score, since a probe cannot set the score itself.
#[inline(always)]
fn check_oom_score<R: Reader>(task: u64, workload: u64, counters: &mut Counters) {
    let score: i16 = R::field(R::follow(task, Fact::TaskSignals), Fact::SignalsOomScore);
    let time = counters.charged_at;
    if score != OFFLINE_OOM_SCORE && time - counters.oom_score_alarm_at >= OOM_SCORE_ALARM_GAP_NS {
        counters.oom_score_alarm_at = time;
        raise(&Alarm { kind: Alarm::OOM_SCORE, time, workload, ..Alarm::default() });
    }
}

#[inline(always)]
fn own_memory_counter<R: Reader>(task: u64) -> u64 {
    memory_css::<R>(task) - fact(Fact::MemcgCss) + fact(Fact::MemcgCounter)
}

/// Whether a limit will refuse this charge. At a limit the kernel tries a whole batch before each
/// single page, and counting those attempts would inflate the total 65 times.
#[inline(always)]
fn will_fail<R: Reader>(mut counter: u64, pages: u64) -> bool {
    for _ in 0..MAX_DEPTH {
        let usage: u64 = R::field(counter, Fact::CounterUsage);
        if usage + pages > R::field(counter, Fact::CounterMax) {
            return true;
        }
        counter = R::follow(counter, Fact::CounterParent);
        if counter == 0 {
            break;
        }
    }
    false
}
