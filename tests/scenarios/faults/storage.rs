//! Disks that are full, read-only or hung, files that are damaged, and a log that nobody reads.

use std::fs;
use std::io::{self, Write};

use anyhow::Result;
use levee_tests::{Agent, Load, kernel, levee, run, wait_until};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::Signal;

use super::crashes::every_line_of_the_audit_log_is_whole;
use super::still_holds_the_line;
use crate::lifecycle::tight_node;

const STATE: &str = "/var/lib/levee";
const CHECKPOINT: &str = "/var/lib/levee/checkpoint.json";

fn fill(dir: &str) {
    assert!(fs::write(format!("{dir}/filler"), vec![0; 1 << 20]).is_err());
}

#[test]
fn a_full_state_disk_is_reported_and_written_once_it_has_room() -> Result<()> {
    let node = tight_node()?;
    node.mount(STATE, "-t tmpfs -o size=64k tmpfs")?;
    fill(STATE);
    let node = node.guard("")?;

    levee("taint high-load")?;
    still_holds_the_line(&node)?;

    node.agent()?.wait_for_warning("some records could not be written")?;
    assert!(levee("doctor")?.contains("lacking state directory"));
    fs::remove_file(format!("{STATE}/filler"))?;
    wait_until("the checkpoint", || {
        Ok(kernel::read(CHECKPOINT).is_ok_and(|it| it.contains("high-load")))
    })?;
    levee("taint high-load --clear")?;
    node.agent()?.wait_for_record("untaint")?;
    every_line_of_the_audit_log_is_whole().map(drop)
}

#[test]
fn a_read_only_state_disk_is_reported() -> Result<()> {
    let node = tight_node()?;
    node.mount(STATE, "-t tmpfs -o ro tmpfs")?;
    let node = node.guard("")?;

    still_holds_the_line(&node)?;

    node.agent()?.wait_for_warning("some records could not be written")
}

#[test]
fn a_hung_state_disk_delays_nothing() -> Result<()> {
    let node = tight_node()?;
    fs::create_dir_all("/scratch/state")?;
    node.mount(STATE, "--bind /scratch/state")?;
    let node = node.guard("")?;
    node.change("fsfreeze --freeze /scratch", "fsfreeze --unfreeze /scratch")?;

    let outcome = still_holds_the_line(&node).and_then(|()| node.agent()?.watch_for(2));

    run("fsfreeze --unfreeze /scratch")?;
    assert_eq!(outcome.and_then(|()| node.agent()?.victims())?, ["batch/offender"]);
    Ok(())
}

#[test]
fn with_no_room_for_a_journal_it_evicts_but_does_nothing_that_needs_undoing() -> Result<()> {
    let node = tight_node()?;
    node.mount("/run/levee", "-t tmpfs -o size=64k tmpfs")?;
    fill("/run/levee");
    let node = node.guard("")?;

    let offender = node.start("batch/offender", Load::growing())?;

    offender.wait_until_evicted()?;
    node.agent()?.wait_for_warning("can be evicted but not held")?;
    assert_eq!(node.agent()?.metric("levee_holds_total", &[])?, 0.0);
    offender.ensure_unthrottled()
}

#[test]
fn a_truncated_or_newer_checkpoint_is_kept_and_reported() -> Result<()> {
    let mut node = tight_node()?;
    fs::create_dir_all(STATE)?;
    for (text, cause) in [(r#"{"format":1,"taints":[{"#, "EOF"), (r#"{"format":2}"#, "newer Levee")]
    {
        fs::write(CHECKPOINT, text)?;

        node = node.guard("")?;

        node.agent()?.wait_for_warning(cause)?;
        levee("taint high-load")?;
        still_holds_the_line(&node)?;
        node.agent()?.end(Signal::SIGTERM)?;
        assert_eq!(kernel::read(format!("{CHECKPOINT}.unreadable"))?, text);
    }
    Ok(())
}

#[test]
fn a_blocked_log_delays_neither_protection_nor_a_stop() -> Result<()> {
    let (node, (_unread, mut log)) = (tight_node()?, io::pipe()?);
    log.write_all(&vec![0; fcntl(&log, FcntlArg::F_GETPIPE_SZ)? as usize])?;
    let mut command = node.command("", "", "--offline batch --log-level debug")?;
    let agent = Agent::spawn_logging_to(&mut command, log)?.when_ready()?;

    still_holds_the_line(&node)?;

    assert_eq!(agent.victims()?, ["batch/offender"]);
    assert!(agent.end(Signal::SIGTERM)?.success());
    assert_eq!(kernel::read(kernel::cgroup("batch/cpu.idle"))?, "0");
    Ok(())
}
