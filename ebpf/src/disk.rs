//! Disk IO: bytes, operations and latency, for each workload and disk.
//!
//! The owner is taken from the request and never from the current task, so writeback counts
//! against the workload that dirtied the pages.

use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::BtfTracePointContext;
use levee_common::{DiskCounters, DiskKey, Fact, MAX_DISK_ENTRIES, Signal};

use crate::cost::counted;
use crate::kernel::{Direct, Reader, has, now};
use crate::maps::{add, entry};
use crate::place::io_owner;

const REQ_OP_MASK: u32 = 0xff;
const REQ_OP_READ: u32 = 0;
const REQ_OP_WRITE: u32 = 1;

#[map]
static DISKS: HashMap<DiskKey, DiskCounters> = HashMap::with_max_entries(MAX_DISK_ENTRIES, 0);

/// `block_rq_complete(rq, error, nr_bytes)`, which fires for each completed part of a request.
#[btf_tracepoint]
pub fn complete_tracepoint(context: BtfTracePointContext) -> i32 {
    counted(Signal::Disk, || complete(context.arg(0), context.arg(2)));
    0
}

#[inline(always)]
fn complete(request: u64, bytes: u32) {
    let operation = Direct::field::<u32>(request, Fact::RequestFlags) & REQ_OP_MASK;
    let bio = Direct::follow(request, Fact::RequestBio);
    if bio == 0 || bytes == 0 || !matches!(operation, REQ_OP_READ | REQ_OP_WRITE) {
        return;
    }
    let disk = if has(Fact::RequestDisk) {
        Direct::follow(request, Fact::RequestDisk)
    } else {
        Direct::follow(Direct::follow(request, Fact::RequestQueue), Fact::QueueDisk)
    };
    let blkcg = Direct::follow(Direct::follow(bio, Fact::BioGroup), Fact::GroupBlkcg);
    let key = DiskKey {
        workload: io_owner::<Direct>(Direct::follow(blkcg, Fact::BlkcgCgroup)),
        major: Direct::field(disk, Fact::DiskMajor),
        minor: Direct::field(disk, Fact::DiskMinor),
    };
    let Some(counters) = entry(&DISKS, &key) else { return };
    let transfers = if operation == REQ_OP_READ { &mut counters.read } else { &mut counters.write };
    add(&mut transfers.bytes, bytes.into());
    if bytes >= Direct::field(request, Fact::RequestRemaining) {
        add(&mut transfers.operations, 1);
        // The start time is zero where the disk's `iostats` is off.
        let started: u64 = Direct::field(request, Fact::RequestStarted);
        if started != 0 {
            add(&mut transfers.latency, now().saturating_sub(started));
        }
    }
}
