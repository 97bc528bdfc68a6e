//! Who else sends stop signals while the probe holds a process.
//!
//! `su`, `sudo` and similar programs stop themselves when their child stops. The reflex resumes
//! those, and must tell them from a process that an operator has stopped.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::BtfTracePointContext;
use levee_common::{Alarm, Fact, NODE_LINE, StopSignals};

use crate::hold::SIGSTOP;
use crate::kernel::{Probed, Reader, now, started};
use crate::line::{LINES, get};
use crate::maps::{entry, raise};

const SIGCONT: u32 = 18;
/// The last of the four stop signals, which begin at `SIGSTOP`.
const SIGTTOU: u32 = 22;
/// The value that replaces the `siginfo` pointer when the kernel or a probe sends a signal.
const SEND_SIG_PRIV: u64 = 1;

#[map]
static STOP_SIGNALS: HashMap<u32, StopSignals> = HashMap::with_max_entries(1024, 0);

/// `signal_generate(signal, info, task, group, result)`
#[btf_tracepoint]
pub fn signal_tracepoint(context: BtfTracePointContext) -> i32 {
    let signal: u32 = context.arg(0);
    if (SIGCONT..=SIGTTOU).contains(&signal)
        && let Some(node) = LINES.get(NODE_LINE)
        && get(&node.stops_made) != get(&node.stops_settled)
    {
        note(signal, context.arg::<u64>(1) == SEND_SIG_PRIV, context.arg(2));
    }
    0
}

#[inline(always)]
fn note(signal: u32, is_from_kernel: bool, task: u64) {
    let pid: u32 = Probed::field(task, Fact::TaskProcess);
    if signal == SIGCONT {
        let _ = STOP_SIGNALS.remove(pid);
        return;
    }
    if is_from_kernel && signal == SIGSTOP {
        return;
    }
    let Some(signals) = entry(&STOP_SIGNALS, &pid) else { return };
    let (started, time) = (started(task), now());
    if signals.started != started {
        *signals = StopSignals { started, ..StopSignals::default() };
    }
    // A terminal's Ctrl-Z comes from the kernel, whichever task is running.
    let sender = if is_from_kernel { 0 } else { (bpf_get_current_pid_tgid() >> 32) as u32 };
    if sender == pid {
        signals.by_itself_at = time;
        raise(&Alarm { kind: Alarm::WAKE, time, ..Alarm::default() });
    } else {
        (signals.sender, signals.signal) = (sender, signal);
    }
}
