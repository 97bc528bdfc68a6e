//! The harness for whatever runs Levee in a guest: scenarios, the demo and the benchmarks.
//!
//! It creates cgroups, exhausts memory and kills, so it refuses to work anywhere else. [`cluster`]
//! alone runs outside, and drives a guest that is a Kubernetes node.

mod agent;
pub mod cluster;
mod crowd;
mod disk;
pub mod hadoop;
pub mod kernel;
mod link;
mod load;
mod node;
pub mod oomd;
mod report;
mod witness;
mod workload;

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

pub use agent::{
    Agent, Outcome, PROBES_OFF, TAINTED, http_get, levee, levee_json, probe_seconds, try_levee,
    unless_unguarded,
};
pub use crowd::Crowd;
pub use disk::{SLOW_DISK, SLOW_IOPS};
pub use link::{FAR, FAR_EXEMPT, FAR_V6, Link, NOWHERE, PORT, megabits};
pub use load::{Holding, Load, NETWORK_BLOCK, Pages, Task};
pub use node::{Node, RESERVE};
pub use report::{Samples, Scorecard, publish, table};
pub use witness::Witness;
pub use workload::Workload;

const POLL_GAP: Duration = Duration::from_millis(100);
/// Where the guest has our programs.
pub const PROGRAMS: &str = "/opt/levee";
/// The Spark job in `tests/spark` makes this file once a task is waiting, and ends by printing this line.
pub const SPARK_MARK: &str = "/scratch/spark-is-waiting";
pub const SPARK_ANSWER: &str = "The sum is 333833500";
/// Set for a run in which the guard is off, to show that a scenario then fails.
pub const UNGUARDED: &str = "LEVEE_UNGUARDED";

/// Begins the message of a check that is made for a scenario, as opposed to a failure to set the
/// scenario up. A run without the guard accepts only the former.
pub const UNMET: &str = "expectation not met: ";

/// Like `ensure!`, for something that a scenario expects of the guard.
#[macro_export]
macro_rules! expect {
    ($holds:expr, $($message:tt)+) => {
        anyhow::ensure!($holds, "{}{}", $crate::UNMET, format_args!($($message)+))
    };
}

pub const fn mib(count: i64) -> i64 {
    count << 20
}

pub fn as_mib(bytes: i64) -> f64 {
    bytes as f64 / mib(1) as f64
}

/// A JSON string without its quotes. Any other value stays as JSON.
pub fn text(value: &serde_json::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

pub fn ensure_guest() -> Result<()> {
    let in_guest = procfs::cmdline()?.iter().any(|argument| argument == "levee.guest");
    ensure!(in_guest, "this runs only in a throwaway guest: use `cargo xtask test guest`");
    Ok(())
}

/// Guests are slow and noisy, so the deadline is generous.
pub fn patience() -> Duration {
    Duration::from_secs(if std::env::var_os(UNGUARDED).is_some() { 20 } else { 120 })
}

/// Waits until `look` finds something that the scenario expects.
pub fn wait_for<T>(what: &str, look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    expected(what, poll(what, patience(), POLL_GAP, look)?)
}

/// Waits for a step in setting a scenario up or clearing it away.
fn set_up<T>(what: &str, look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    poll(what, patience(), POLL_GAP, look)?.with_context(|| format!("gave up waiting for {what}"))
}

fn set_up_until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    set_up(what, || Ok(holds()?.then_some(())))
}

fn expected<T>(what: &str, found: Option<T>) -> Result<T> {
    found.with_context(|| format!("{UNMET}gave up waiting for {what}"))
}

/// Returns `None` if `look` finds nothing in time.
fn poll<T>(
    what: &str,
    patience: Duration,
    gap: Duration,
    mut look: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let deadline = Instant::now() + patience;
    while Instant::now() < deadline {
        if let Some(found) = look().with_context(|| format!("waiting for {what}"))? {
            return Ok(Some(found));
        }
        sleep(gap);
    }
    Ok(None)
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_for(what, || Ok(holds()?.then_some(())))
}

/// Runs a command of plain words, and returns its output.
pub fn run(command: &str) -> Result<String> {
    let mut words = command.split_whitespace();
    let output = Command::new(words.next().context("an empty command")?).args(words).output();
    let output = output.with_context(|| format!("running `{command}`"))?;
    ensure!(
        output.status.success(),
        "`{command}` failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}
