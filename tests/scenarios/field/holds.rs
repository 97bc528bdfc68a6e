//! A job that is held and spared cannot tell, and neither can what started it.

use std::process::Command;

use anyhow::{Context, Result};
use levee_tests::{Load, Node, PROGRAMS, Pages, Workload, kernel, mib, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::CHEAP;

/// Each stops itself when its child stops. `{}` stands for the job.
const WRAPPERS: [&str; 4] =
    ["runuser -u root -- {}", "su root -c 'exec {}'", "sudo {}", "nsenter --target 1 --pid {}"];
const JOB: &str = "batch/job";

fn node() -> Result<Node> {
    Node::new()?.with_headroom(mib(150))?.guard(CHEAP)
}

/// `script` runs in a shell, in the job's cgroup or outside it.
fn job_under(node: &Node, script: &str, is_inside: bool) -> Result<Workload> {
    let procs = node.cgroup(JOB)?.join("cgroup.procs");
    let script = match is_inside {
        true => format!(
            "echo $$ > {}; {}",
            procs.display(),
            script.replace("{}", &format!("{PROGRAMS}/load --here"))
        ),
        false => script.replace("{}", &format!("{PROGRAMS}/load --in {JOB}")),
    };
    Workload::spawn_by(JOB, Command::new("bash").args(["-c", &script]))
}

/// Starts a job whose end makes room for the growth that it returns.
fn cheap_job(node: &Node, round: usize) -> Result<(Workload, i64)> {
    let cheap = node.after(&format!("batch/cheap-{round}"), Load::resident(mib(70)))?;
    Ok((cheap, node.headroom()? + mib(20)))
}

fn allocator() -> Result<i32> {
    kernel::pids(JOB)?.into_iter().max().context("the job has no process")
}

/// Has the probe stop the job while the agent cannot freeze it.
fn stop_by_the_probe(node: &Node, job: &Workload, growth: i64) -> Result<()> {
    node.agent()?.signal(Signal::SIGSTOP)?;
    job.start(Load::resident(growth))?;
    wait_until("the probe's stop", || Ok(kernel::is_stopped(allocator()?)))
}

fn finish(job: &Workload) -> Result<()> {
    job.outcome()?.context("the job died")?;
    job.start(Load::Exit)?;
    assert!(job.exit_status()?.success());
    Ok(())
}

#[test]
fn a_wrapper_that_stopped_itself_for_a_late_hold_is_resumed() -> Result<()> {
    let node = node()?;
    let rounds = WRAPPERS.into_iter().flat_map(|wrapper| [(wrapper, true), (wrapper, false)]);
    for (round, (wrapper, is_inside)) in rounds.enumerate() {
        println!("{wrapper}, inside the cgroup: {is_inside}");
        let job = job_under(&node, &format!("exec {wrapper}"), is_inside)?;
        let (cheap, growth) = cheap_job(&node, round)?;
        stop_by_the_probe(&node, &job, growth)?;
        wait_until("the wrapper to stop itself", || Ok(job.is_stopped()))?;

        node.agent()?.signal(Signal::SIGCONT)?;

        cheap.wait_until_evicted()?;
        wait_until("the wrapper to go on", || Ok(!job.is_stopped()))?;
        finish(&job)?;
    }
    assert_eq!(node.agent()?.wait_for_record("repair")?["workload"], JOB);
    Ok(())
}

#[test]
fn a_wrapper_outside_an_evicted_job_returns_its_status() -> Result<()> {
    let node = node()?;
    let job = job_under(&node, "exec runuser -u root -- {}", false)?;
    stop_by_the_probe(&node, &job, mib(4096))?;
    wait_until("the wrapper to stop itself", || Ok(job.is_stopped()))?;

    node.agent()?.signal(Signal::SIGCONT)?;

    assert_eq!(job.exit_status()?.code(), Some(128 + Signal::SIGKILL as i32));
    Ok(())
}

#[test]
fn a_script_with_job_control_sees_the_real_status_of_a_step_that_is_held() -> Result<()> {
    let node = node()?;
    for (round, is_inside) in [true, false, true, false].into_iter().enumerate() {
        let script = job_under(&node, "set -m; {}; echo \"ended with $?\"", is_inside)?;
        let (cheap, growth) = cheap_job(&node, round)?;

        script.start(Load::resident(growth))?;

        assert_eq!(script.receive()?, "0", "the step should finish first");
        cheap.wait_until_evicted()?;
        script.start(Load::Exit)?;
        assert_eq!(script.receive()?, "ended with 0");
    }
    assert!(node.agent()?.metric("levee_holds_total", &[])? >= 4.0);

    let script = job_under(&node, "set -m; {}; echo \"ended with $?\"", false)?;
    script.start(Load::growing())?;
    assert_eq!(script.receive()?, "ended with 137");
    Ok(())
}

#[test]
fn a_job_that_allocates_while_a_service_is_past_the_line_is_not_stopped() -> Result<()> {
    let node = Node::new()?
        .with_headroom(mib(200))?
        .guard(&format!("memory.return_deadline = '1h'\n{CHEAP}"))?;
    let script = job_under(&node, "set -m; {}; echo \"ended with $?\"", true)?;
    // Its memory does not return before the thaw, so the node stays past the line.
    node.change("fsfreeze --freeze /scratch", "fsfreeze --unfreeze /scratch")?;
    let cheap = node.after("batch/cheap", Load::WriteInBackground("/scratch/file".into()))?;
    cheap.run(Load::Grow(mib(120), Pages::Shared))?;
    let _service = node.after("service", Load::Grow(node.headroom()? + mib(40), Pages::Small))?;
    node.agent()?.wait_for_record("evict")?;

    script.start(Load::resident(mib(20)))?;

    wait_until("the job to be frozen", || Ok(script.is_frozen()))?;
    levee_tests::run("fsfreeze --unfreeze /scratch")?;
    assert_eq!(script.receive()?, "0");
    Ok(())
}

#[test]
fn what_an_operator_has_stopped_or_frozen_stays_so() -> Result<()> {
    let node = node()?;
    let stop = |pid| kill(Pid::from_raw(pid), Signal::SIGSTOP);
    let paused = node.idle("batch/paused")?;
    paused.set("cgroup.freeze", 1)?;

    // The shell above the wrapper is stopped by the operator, and the wrapper by itself.
    let shell = job_under(&node, "runuser -u root -- {}; echo ended", false)?;
    let (cheap, growth) = cheap_job(&node, 0)?;
    stop_by_the_probe(&node, &shell, growth)?;
    stop(shell.pid())?;
    node.agent()?.signal(Signal::SIGCONT)?;
    cheap.wait_until_evicted()?;
    assert_eq!(shell.receive()?, "0");
    node.agent()?.wait_for_record("repair")?;
    assert!(shell.is_stopped());
    shell.run(Load::Free)?;

    // Then the held process itself is.
    let (cheap, growth) = cheap_job(&node, 1)?;
    stop_by_the_probe(&node, &shell, growth)?;
    stop(allocator()?)?;
    node.agent()?.signal(Signal::SIGCONT)?;
    cheap.wait_until_evicted()?;
    node.agent()?.watch_for(3)?;
    assert_eq!(node.agent()?.metric("levee_held_processes", &[])?, 0.0);
    assert!(kernel::is_stopped(allocator()?) && paused.is_frozen());
    Ok(())
}

#[test]
fn a_long_write_beside_a_services_burst_is_not_taken_for_a_runaway() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(250))?.guard(CHEAP)?;
    let cheap = node.after("batch/cheap", Load::resident(mib(110)))?;
    // The frozen filesystem keeps the write waiting in the kernel until the node is past the line.
    node.at_end("fsfreeze --unfreeze /scratch");
    let script = "exec 3> /scratch/file; fsfreeze --freeze /scratch; echo 0; \
                  dd if=/dev/zero bs=64M count=1 iflag=fullblock status=none >&3; echo \"ended with $?\"";
    let writer = job_under(&node, script, true)?;
    wait_until("its buffer", || Ok(writer.figure("memory.stat", "anon ")? >= mib(64)))?;
    node.agent()?.watch_for(1)?;
    node.agent()?.signal(Signal::SIGSTOP)?;
    let _service = node.after("service", Load::resident(node.headroom()? + mib(60)))?;

    levee_tests::run("fsfreeze --unfreeze /scratch")?;

    wait_until("the write", || Ok(std::fs::metadata("/scratch/file")?.len() == mib(64) as u64))?;
    node.agent()?.signal(Signal::SIGCONT)?;
    assert_eq!(writer.receive()?, "ended with 0");
    assert_eq!(node.agent()?.victims()?, [cheap.name]);
    Ok(())
}
