//! What the probes themselves cost.
//!
//! The kernel can time programs too, but only every program on the host, and at every run.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use levee_common::{Cost, Signal, TIME_EVERY};

use crate::kernel::now;

/// A run that takes longer than this was preempted, and says nothing of the probe's cost.
const LONGEST_RUN_NS: u64 = 1_000_000;

#[map]
static COSTS: PerCpuArray<Cost> = PerCpuArray::with_max_entries(Signal::COUNT, 0);

#[inline(always)]
pub fn counted(signal: Signal, run: impl FnOnce()) {
    let Some(cost) = COSTS.get_ptr_mut(signal as u32) else { return };
    // SAFETY: the value is this CPU's, and stays valid while the program runs. `began` goes
    // through the map so that the verifier follows one path through `run`, and not two.
    unsafe {
        if (*cost).runs >= ((*cost).timed_runs + 1) * TIME_EVERY {
            (&raw mut (*cost).began).write_volatile(now());
        }
        (*cost).runs += 1;
        run();
        let began = (&raw const (*cost).began).read_volatile();
        if began != 0 {
            let took = now() - began;
            if took < LONGEST_RUN_NS {
                (*cost).timed_runs += 1;
                (*cost).timed_for += took;
            }
            (*cost).began = 0;
        }
    }
}
