//! Memory growth: every batch of pages that a task charges to its own cgroup.

use aya_ebpf::Global;
use levee_common::{Fact, Loss, MAX_DEPTH, Mark};

use crate::kernel::{
    Probed, Reader, cgroup_of, current_task, fact, function_entry, memory_css, now,
};
use crate::line;
use crate::maps::{add, counters, lose};
use crate::place::place;

#[unsafe(no_mangle)]
pub static PAGE_SIZE: Global<u64> = Global::new(4096);

function_entry!(Memory, charge_fentry, charge_kprobe, charge(0, 1));

/// `page_counter_try_charge(counter, nr_pages, fail)`
#[inline(always)]
fn charge(counter: u64, pages: u64) {
    let task = current_task();
    // The function also serves swap and huge-page counters, and charges for other cgroups.
    if counter != own_memory_counter(task) || will_fail(counter, pages) {
        return;
    }
    let bytes = pages * PAGE_SIZE.load();
    let place = place::<Probed>(cgroup_of::<Probed>(task));
    if place.is(Mark::TOO_DEEP) {
        lose(Loss::Depth);
        line::note_uncounted();
    } else if let Some(counters) = counters(place.workload) {
        add(&mut counters.charged, bytes);
        counters.charged_at = now();
    } else {
        line::note_uncounted();
    }
    line::spend(&place, bytes);
}

#[inline(always)]
fn own_memory_counter(task: u64) -> u64 {
    memory_css::<Probed>(task) - fact(Fact::MemcgCss) + fact(Fact::MemcgCounter)
}

/// At a limit the kernel tries a whole batch before each single page. Counting those attempts
/// would inflate the total 65 times.
#[inline(always)]
fn will_fail(mut counter: u64, pages: u64) -> bool {
    for _ in 0..MAX_DEPTH {
        let usage: u64 = Probed::field(counter, Fact::CounterUsage);
        if usage + pages > Probed::field(counter, Fact::CounterMax) {
            return true;
        }
        counter = Probed::follow(counter, Fact::CounterParent);
        if counter == 0 {
            break;
        }
    }
    false
}
