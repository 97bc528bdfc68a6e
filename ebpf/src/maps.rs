//! The maps that several probes write to: counters, alarms and losses.

use aya_ebpf::bindings::{BPF_NOEXIST, BPF_RB_FORCE_WAKEUP};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, RingBuf};
use levee_common::{Alarm, Counters, Loss, MAX_WORKLOADS};

// The counters are shared between CPUs, with atomic adds, so that the map's size does not depend on
// the CPU count.
#[map]
static COUNTERS: HashMap<u64, Counters> = HashMap::with_max_entries(MAX_WORKLOADS, 0);

#[map]
static ALARMS: RingBuf = RingBuf::with_byte_size(64 << 10, 0);

#[map]
static LOSSES: Array<u64> = Array::with_max_entries(Loss::ALL.len() as u32, 0);

/// Adds atomically to a word of a map. It fetches nothing, since Linux 5.10 cannot.
#[inline(always)]
pub fn add(total: *mut u64, amount: u64) {
    // SAFETY: the verifier proves that `total` lies within a map value.
    unsafe { core::arch::asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) total, in(reg) amount) }
}

/// The value for `key`, created as zeroes if it is new.
#[inline(always)]
#[expect(clippy::mut_from_ref, reason = "the value lives in the kernel, not in the handle")]
pub fn entry<K, V: Default>(map: &'static HashMap<K, V>, key: &K) -> Option<&'static mut V> {
    let value = map.get_ptr_mut(key).or_else(|| {
        // Another CPU may insert the entry first, which is just as good.
        let _ = map.insert(key, V::default(), BPF_NOEXIST.into());
        map.get_ptr_mut(key)
    });
    if value.is_none() {
        lose(Loss::Counter);
    }
    // SAFETY: a map value stays valid while the program runs.
    value.map(|value| unsafe { &mut *value })
}

#[inline(always)]
pub fn counters(workload: u64) -> Option<&'static mut Counters> {
    known_counters(workload).or_else(|| {
        create_counters(workload);
        known_counters(workload)
    })
}

/// This is a function of its own because the new value takes a quarter of a program's stack.
#[inline(never)]
fn create_counters(workload: u64) {
    entry(&COUNTERS, &workload);
}

/// A workload's counters, if it has any yet.
#[inline(always)]
pub fn known_counters(workload: u64) -> Option<&'static mut Counters> {
    // SAFETY: a map value stays valid while the program runs.
    COUNTERS.get_ptr_mut(workload).map(|value| unsafe { &mut *value })
}

/// Sends an alarm to the agent. Returns whether there was room for it in the ring buffer.
#[inline(always)]
pub fn raise(alarm: &Alarm) -> bool {
    let fitted = ALARMS.output::<Alarm>(alarm, BPF_RB_FORCE_WAKEUP.into()).is_ok();
    if !fitted {
        lose(Loss::Alarm);
    }
    fitted
}

#[inline(always)]
pub fn lose(loss: Loss) {
    if let Some(count) = LOSSES.get_ptr_mut(loss as u32) {
        add(count, 1);
    }
}
