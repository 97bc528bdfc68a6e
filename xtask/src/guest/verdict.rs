//! Deciding how a job ended. Only an explicit pass from a healthy kernel is one.

use std::fmt::{self, Display};
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

/// The guest's init writes it, followed by `pass` or `fail`, after each job.
const MARKER: &str = "LEVEE-VERDICT ";
const UNMET: &str = "expectation not met: ";
const KERNEL_TROUBLE: [&str; 4] = ["Kernel panic", "BUG: ", "Oops: ", "general protection fault"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Passed,
    Failed,
    Hung,
    Missing,
    Panicked,
}

impl Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Passed => "passed",
            Self::Failed => "failed",
            Self::Hung => "hung",
            Self::Missing => "left no verdict",
            Self::Panicked => "made the kernel panic",
        })
    }
}

impl Verdict {
    pub fn with_console(self, console: &[u8]) -> Self {
        let console = String::from_utf8_lossy(console);
        if KERNEL_TROUBLE.iter().any(|sign| console.contains(sign)) { Self::Panicked } else { self }
    }
}

/// The kernel patches its own code by way of a breakpoint. On rare occasions QEMU runs a stale
/// translation of that breakpoint after the kernel has removed it, which the kernel cannot survive.
pub fn is_emulator_fault(console: &[u8]) -> bool {
    String::from_utf8_lossy(console).contains("Oops: int3:")
}

/// Passes lines to `output` until a verdict comes, the guest stops, or time runs out.
pub fn await_for(
    patience: Duration,
    mut next_line: impl FnMut(Instant) -> Result<String, RecvTimeoutError>,
    mut output: impl FnMut(&str),
) -> Verdict {
    let deadline = Instant::now() + patience;
    loop {
        match next_line(deadline) {
            Ok(line) => match line.split_once(MARKER) {
                Some((_, "pass")) => return Verdict::Passed,
                Some(_) => return Verdict::Failed,
                None => output(&line),
            },
            Err(RecvTimeoutError::Timeout) => return Verdict::Hung,
            Err(RecvTimeoutError::Disconnected) => return Verdict::Missing,
        }
    }
}

/// Whether a scenario failed at one of its own assertions or expectations, and not while it was
/// being set up. The harness marks the checks that it makes for a scenario with [`UNMET`].
pub fn failed_its_own_check(output: &str) -> bool {
    let panicked_in = |program| output.contains(&format!(" panicked at tests/{program}/"));
    output.contains(UNMET) || ["scenarios", "kubernetes", "yarn"].into_iter().any(panicked_in)
}

/// What a failed job gave as its reason, for a summary.
pub fn reason(output: &str) -> String {
    let is_other = |line: &&str| !line.starts_with("Error: ") && !line.contains(" panicked at ");
    output.lines().skip_while(is_other).take(4).flat_map(|line| [" | ", line]).collect()
}

#[cfg(test)]
mod tests {
    use RecvTimeoutError::{Disconnected, Timeout};

    use super::*;

    fn verdict(lines: &[&str], end: RecvTimeoutError) -> Verdict {
        let mut lines = lines.iter().map(|line| line.to_string());
        await_for(Duration::from_secs(60), |_| lines.next().ok_or(end), |_| {})
    }

    #[test]
    fn only_an_explicit_pass_is_one() {
        assert_eq!(verdict(&["output", "LEVEE-VERDICT pass"], Timeout), Verdict::Passed);
        assert_eq!(verdict(&["LEVEE-VERDICT fail"], Timeout), Verdict::Failed);
        assert_eq!(verdict(&["test result: ok"], Timeout), Verdict::Hung);
        assert_eq!(verdict(&["test result: ok"], Disconnected), Verdict::Missing);
    }

    #[test]
    fn a_failure_to_set_a_scenario_up_is_not_its_own_check() {
        for (output, is_own) in [
            ("thread 'line::x' (7) panicked at tests/scenarios/line.rs:12:5:", true),
            ("Error: expectation not met: gave up waiting for a record of evict", true),
            ("Error: gave up waiting for the agent to be ready", false),
            ("Error: No such file or directory (os error 2)", false),
            ("thread 'line::x' (7) panicked at tests/src/node.rs:40:9:", false),
        ] {
            assert_eq!(failed_its_own_check(output), is_own, "{output}");
        }
    }

    #[test]
    fn only_a_stale_breakpoint_is_blamed_on_the_emulator() {
        assert!(is_emulator_fault(b"[ 33.9] Oops: int3: 0000 [#1] PREEMPT SMP NOPTI"));
        assert!(!is_emulator_fault(b"[ 33.9] Oops: 0002 [#1] PREEMPT SMP NOPTI"));
    }

    #[test]
    fn a_kernel_panic_overrules_a_pass() {
        let console = b"[ 9.1] Kernel panic - not syncing: System is deadlocked on memory";
        assert_eq!(Verdict::Passed.with_console(console), Verdict::Panicked);
        assert_eq!(Verdict::Passed.with_console(b"[ 9.1] Out of memory: Killed"), Verdict::Passed);
    }
}
