//! Reclaim that fails, which is the last thing that the kernel tries before its OOM killer.

use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use levee_common::{Alarm, NODE_LINE};

use crate::kernel::now;
use crate::line::{LINES, get, set};
use crate::maps::raise;

/// The largest allocation order that is reported. Larger allocations can fail from fragmentation on
/// a node that has plenty of memory.
const LARGEST_ORDER: i32 = 0;
const ALARM_GAP_NS: u64 = 10_000_000;

/// `reclaim_retry_zone(zone, order, reclaimable, available, min, no_progress_loops, enough)`, which
/// fires when an allocation has failed again after direct reclaim.
#[btf_tracepoint]
pub fn retry_tracepoint(context: BtfTracePointContext) -> i32 {
    let (order, fruitless_rounds): (i32, i32) = (context.arg(1), context.arg(5));
    if order <= LARGEST_ORDER
        && fruitless_rounds > 0
        && let Some(node) = LINES.get(NODE_LINE)
    {
        let time = now();
        if time - get(&node.reclaim_failed_at) >= ALARM_GAP_NS {
            set(&node.reclaim_failed_at, time);
            raise(&Alarm { kind: Alarm::WAKE, time, ..Alarm::default() });
        }
    }
    0
}
