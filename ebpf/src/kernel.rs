//! Reading the kernel's structures by the offsets that the agent found in its BTF.

use aya_ebpf::Global;
use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use aya_ebpf::helpers::{bpf_get_current_task, bpf_ktime_get_ns};
use levee_common::Fact;

#[unsafe(no_mangle)]
static FACTS: [u32; Fact::COUNT] = [Fact::MISSING; Fact::COUNT];

/// Non-zero where workloads are cgroups of the v1 memory hierarchy.
#[unsafe(no_mangle)]
static LEGACY: Global<u32> = Global::new(0);

#[inline(always)]
pub fn fact(fact: Fact) -> u64 {
    // SAFETY: a reference to a static. The read is volatile because the loader replaces the table.
    u64::from(unsafe { core::ptr::read_volatile(&FACTS[fact as usize]) })
}

#[inline(always)]
pub fn has(wanted: Fact) -> bool {
    fact(wanted) != u64::from(Fact::MISSING)
}

/// A way to read kernel memory. Addresses are plain integers, and a failed read gives zero.
pub trait Reader {
    fn at<T: Copy + Default>(address: u64) -> T;

    #[inline(always)]
    fn field<T: Copy + Default>(base: u64, field: Fact) -> T {
        Self::at(base + fact(field))
    }

    /// Reads a member that points at another structure.
    #[inline(always)]
    fn follow(base: u64, field: Fact) -> u64 {
        Self::field(base, field)
    }
}

/// Plain loads: fast, but only from pointers whose type the verifier knows, which are the
/// arguments of a BTF tracepoint or an fentry program, the typed current task, and whatever is
/// reached from them.
pub struct Direct;

impl Reader for Direct {
    #[inline(always)]
    fn at<T: Copy + Default>(address: u64) -> T {
        // SAFETY: the verifier checks the load against the kernel's BTF, and the kernel turns a
        // fault into a zero.
        unsafe { core::ptr::read_volatile(address as *const T) }
    }
}

/// A reader that makes a helper call for each read. It works from any address and any kind of program.
pub struct Probed;

impl Reader for Probed {
    #[inline(always)]
    fn at<T: Copy + Default>(address: u64) -> T {
        // The helper writes zeros if it fails. A branch on its result at each read would give the
        // verifier of Linux 5.10 more paths than it can follow.
        let mut value = T::default();
        // SAFETY: the helper checks the address, and `T` is always an integer.
        unsafe {
            bpf_probe_read_kernel((&raw mut value).cast(), size_of::<T>() as u32, address as _)
        };
        value
    }
}

#[inline(always)]
pub fn current_task() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_get_current_task() }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_ktime_get_ns() }
}

/// Returns when a task's process started (`CLOCK_BOOTTIME`), which guards against PID reuse.
#[inline(always)]
pub fn started(task: u64) -> u64 {
    Probed::field(Probed::follow(task, Fact::TaskLeader), Fact::TaskStarted)
}

#[inline(always)]
pub fn is_legacy() -> bool {
    LEGACY.load() != 0
}

#[inline(always)]
pub fn cgroup_of<R: Reader>(task: u64) -> u64 {
    if is_legacy() {
        return R::follow(memory_css::<R>(task), Fact::CssCgroup);
    }
    R::follow(R::follow(task, Fact::TaskCgroups), Fact::CssSetCgroup)
}

#[inline(always)]
pub fn memory_css<R: Reader>(task: u64) -> u64 {
    let subsystems = R::follow(task, Fact::TaskCgroups) + fact(Fact::CssSetSubsystems);
    R::at(subsystems + fact(Fact::MemorySubsystem) * 8)
}

#[inline(always)]
pub fn cgroup_id<R: Reader>(cgroup: u64) -> u64 {
    R::field(R::follow(cgroup, Fact::CgroupNode), Fact::NodeId)
}

/// Defines the two ways to enter a kernel function: an fentry program, and a kprobe for kernels
/// that refuse it. Both pass the listed arguments to `handler`.
macro_rules! function_entry {
    ($signal:ident, $fentry:ident, $kprobe:ident, $handler:ident($($argument:literal),*)) => {
        #[aya_ebpf::macros::fentry]
        pub fn $fentry(context: aya_ebpf::programs::FEntryContext) -> i32 {
            crate::cost::counted(levee_common::Signal::$signal, || {
                $handler($(context.arg::<u64>($argument)),*)
            });
            0
        }

        #[aya_ebpf::macros::kprobe]
        pub fn $kprobe(context: aya_ebpf::programs::ProbeContext) -> u32 {
            crate::cost::counted(levee_common::Signal::$signal, || {
                $handler($(context.arg::<u64>($argument).unwrap_or(0)),*)
            });
            0
        }
    };
}

pub(crate) use function_entry;
