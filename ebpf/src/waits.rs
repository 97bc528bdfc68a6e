//! The histograms of online work's run-queue waits, and the reports of long ones.

use aya_ebpf::bindings::BPF_RB_FORCE_WAKEUP;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, RingBuf};
use levee_common::{
    FIRST_WAIT_BOUND_NS, LongWaitReport, MAX_WORKLOADS, TailWatch, WAIT_BUCKETS, Waits,
};

use crate::kernel::now;
use crate::maps::{add, entry};

const WINDOW_NS: u64 = 1_000_000_000;
const SHORTEST_WINDOW_NS: u64 = 100_000_000;

#[map]
static WAITS: HashMap<u64, Waits> = HashMap::with_max_entries(MAX_WORKLOADS, 0);

#[map]
static TAIL_WATCH: Array<TailWatch> = Array::with_max_entries(1, 0);

/// The control loop reads these reports. They have a buffer of their own so that they never wake the reflex.
#[map]
static LONG_WAITS: RingBuf = RingBuf::with_byte_size(4 << 10, 0);

#[inline(always)]
pub fn waits_of(workload: u64) -> Option<&'static mut Waits> {
    entry(&WAITS, &workload)
}

#[inline(always)]
pub fn count(histogram: &mut [u64; WAIT_BUCKETS], wait: u64) {
    // This has no branch for each bucket, which would multiply the paths that the verifier follows.
    let exceeds = |bucket: usize| (FIRST_WAIT_BOUND_NS << bucket).wrapping_sub(wait) >> 63;
    let mut bucket: u64 = (0..WAIT_BUCKETS - 1).map(exceeds).sum();
    // SAFETY: the instruction changes nothing. It keeps the compiler from dropping the bounds check.
    // An empty one could get a line number of its own, which the kernel refuses.
    unsafe { core::arch::asm!("{0} += 0", inout(reg) bucket) };
    if let Some(count) = histogram.get_mut(bucket as usize) {
        add(count, 1);
    }
}

/// Reports a service once enough of its waits within a second have been long, and more than one in
/// a hundred. CPUs may race here, which only loses a count or repeats a report.
#[inline(always)]
pub fn watch_tail(waits: &mut Waits, behind_offline: u64, report: impl FnOnce() -> LongWaitReport) {
    let Some(watch) = TAIL_WATCH.get_ptr_mut(0) else { return };
    // SAFETY: a map value stays valid while the program runs.
    let watch = unsafe { &mut *watch };
    if watch.long_wait == 0 || behind_offline <= watch.long_wait {
        return;
    }
    let (now, slices) = (now(), waits.all.iter().sum::<u64>());
    if now.saturating_sub(waits.window_began) > WINDOW_NS {
        start_window(waits, slices, now);
    }
    waits.long_waits += 1;
    if waits.long_waits >= watch.least_count
        && waits.long_waits * 100 > slices.saturating_sub(waits.slices_then).max(waits.least_slices)
        && now.saturating_sub(watch.reported_at) >= watch.gap
    {
        watch.reported_at = now;
        start_window(waits, slices, now);
        // If the buffer is full, the next tick finds the waits in the histogram.
        let _ = LONG_WAITS.output::<LongWaitReport>(&report(), BPF_RB_FORCE_WAKEUP.into());
    }
}

/// A window begins with a long wait, so its share of long ones would at first be too high. It
/// therefore counts as having at least the time slices that are usual in `SHORTEST_WINDOW_NS`.
#[inline(always)]
fn start_window(waits: &mut Waits, slices: u64, now: u64) {
    let periods = now.saturating_sub(waits.window_began) / SHORTEST_WINDOW_NS;
    waits.least_slices = slices.saturating_sub(waits.slices_then) / periods.max(1);
    (waits.long_waits, waits.window_began, waits.slices_then) = (0, now, slices);
}
