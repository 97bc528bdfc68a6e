//! What is undone after a crash, a bad configuration or a reload, and what is not repeated.

use std::fs;

use anyhow::Result;
use levee_tests::{Agent, Load, Node, PROGRAMS, Workload, kernel, levee, mib, run, wait_until};
use nix::sys::signal::Signal;

use crate::lifecycle::{lasting_hold, tight_node};

const PATIENT: &str = "[memory]\nreturn_deadline = '1h'\nmax_hold = '1h'\n";

/// A victim whose memory does not return until the scratch disk thaws.
fn stuck_victim(node: &Node) -> Result<Workload> {
    node.change("fsfreeze --freeze /scratch", "fsfreeze --unfreeze /scratch")?;
    let victim = node.after("batch/victim", Load::WriteInBackground("/scratch/file".into()))?;
    victim.start(Load::growing_shared())?;
    node.agent()?.wait_for_record("evict").map(|_| victim)
}

fn frozen_job(node: &Node) -> Result<(Workload, Workload)> {
    let job = node.idle("batch/job")?;
    let victim = stuck_victim(node)?;
    job.start(Load::resident(mib(30)))?;
    wait_until("the job to be frozen", || Ok(job.is_frozen())).map(|()| (job, victim))
}

#[test]
fn a_freeze_is_undone_after_a_crash_and_an_operators_is_not() -> Result<()> {
    let node = tight_node()?.guard(PATIENT)?;
    let paused = node.idle("batch/paused")?;
    paused.set("cgroup.freeze", 1)?;
    let (job, _victim) = frozen_job(&node)?;
    node.agent()?.end(Signal::SIGKILL)?;
    assert!(job.is_frozen());

    levee("reset")?;

    assert!(job.outcome()?.is_some() && paused.is_frozen());
    Ok(())
}

#[test]
fn a_wrapper_outside_the_cgroup_is_resumed_after_a_crash() -> Result<()> {
    let node = tight_node()?.guard("")?;
    node.cgroup("batch/job")?;
    let words = ["-u", "root", "--", &format!("{PROGRAMS}/load"), "--in", "batch/job"];
    let job = Workload::spawn_by("batch/job", std::process::Command::new("runuser").args(words))?;
    node.agent()?.signal(Signal::SIGSTOP)?;
    job.start(Load::resident(mib(300)))?;
    wait_until("the wrapper to stop itself", || Ok(job.is_stopped()))?;
    node.agent()?.end(Signal::SIGKILL)?;

    levee("reset")?;

    assert!(job.outcome()?.is_some() && !job.is_stopped());
    Ok(())
}

#[test]
fn a_start_that_fails_still_undoes_what_a_dead_agent_left() -> Result<()> {
    let node = tight_node()?.guard("")?;
    let idle = kernel::cgroup("batch/cpu.idle");
    wait_until("idle priority", || Ok(kernel::read(&idle)? == "1"))?;
    let offender = lasting_hold(&node)?;
    node.agent()?.end(Signal::SIGKILL)?;

    assert!(!Agent::command("", "memory.reserv = '1 GiB'", "")?.status()?.success());

    assert!(!offender.is_stopped() && kernel::read(&idle)? == "0");
    Ok(())
}

#[test]
fn an_undo_that_failed_is_tried_again_and_a_damaged_journal_is_kept() -> Result<()> {
    let node = tight_node()?.guard("")?;
    let idle = kernel::cgroup("batch/cpu.idle").display().to_string();
    wait_until("idle priority", || Ok(kernel::read(&idle)? == "1"))?;
    node.agent()?.end(Signal::SIGKILL)?;
    node.change(&format!("mount --bind -o ro {idle} {idle}"), &format!("umount {idle}"))?;
    node.cgroup("other")?;

    let node = node.guard_with("", "", "--offline other")?;
    wait_until("a throttle of its own", || {
        Ok(kernel::read(kernel::cgroup("other/cpu.idle"))? == "1")
    })?;
    run(&format!("umount {idle}"))?;

    wait_until("the old limit to be lifted", || Ok(kernel::read(&idle)? == "0"))?;
    node.agent()?.end(Signal::SIGKILL)?;
    let journal = fs::read_to_string("/run/levee/throttles.json")?;
    fs::write("/run/levee/throttles.json", journal.replace("\"format\":1", "\"format\":99"))?;
    let node = node.guard("")?;
    node.agent()?.wait_for_warning("throttles.json.unreadable")?;
    node.agent()?.end(Signal::SIGTERM)?;
    // As if a newer Levee, which can read it, had been installed.
    fs::write("/run/levee/throttles.json.unreadable", journal)?;
    levee("reset")?;
    assert_eq!(kernel::read(kernel::cgroup("other/cpu.idle"))?, "0");
    Ok(())
}

#[test]
fn work_that_a_reload_makes_online_is_released_at_once() -> Result<()> {
    let selector = |root| format!("{PATIENT}[[host.offline]]\nchildren_of = '{root}'");
    let node = tight_node()?;
    node.cgroup("other")?;
    let node = node.guard_with("", &selector("batch"), "")?;
    let job = node.idle("batch/job")?;
    let _victim = stuck_victim(&node)?;
    job.start(Load::resident(mib(30)))?;
    job.wait_until_held()?;

    node.agent()?.reload(&selector("other"))?;

    wait_until("the job to go on", || Ok(job.is_running()))?;
    // For a while the journal still lists the old root, in case the agent dies before that.
    let journal: serde_json::Value = serde_json::from_slice(&fs::read("/run/levee/journal.json")?)?;
    assert_eq!(journal["armed"].as_array().map(Vec::len), Some(2));
    Ok(())
}

#[test]
fn a_kill_is_not_repeated_after_a_pause() -> Result<()> {
    let node = tight_node()?.guard(PATIENT)?;
    // Without `cgroup.kill`, a kill is repeated until the cgroup is empty.
    let file = node.cgroup("batch/victim")?.join("cgroup.kill").display().to_string();
    node.change(
        &format!("busybox mount --bind /dev/full {file}"),
        &format!("busybox umount {file}"),
    )?;
    let _victim = stuck_victim(&node)?;

    levee("pause")?;

    let newcomer = node.idle("batch/victim")?;
    node.agent()?.watch_for(2)?;
    assert!(newcomer.is_running());
    Ok(())
}

#[test]
fn new_work_is_found_and_evicted_while_the_journals_disk_hangs() -> Result<()> {
    let node = tight_node()?;
    fs::create_dir_all("/scratch/runtime")?;
    node.mount("/run/levee", "--bind /scratch/runtime")?;
    let node = node.guard_with("", "[[host.offline]]\ncgroup = 'jobs/*'", "")?;
    node.change("fsfreeze --freeze /scratch", "fsfreeze --unfreeze /scratch")?;

    let offender = node.idle("jobs/offender")?;
    let outcome = node.agent()?.watch_for(2).and_then(|()| {
        offender.start(Load::growing())?;
        offender.wait_until_evicted()
    });

    run("fsfreeze --unfreeze /scratch")?;
    outcome
}

#[test]
fn a_reload_keeps_the_configuration_while_its_file_is_missing() -> Result<()> {
    let node = Node::new()?;
    fs::create_dir_all("/etc/levee")?;
    node.at_end("busybox rm -r /etc/levee");
    fs::write("/etc/levee/levee.toml", "memory.mode = 'observe'")?;
    let agent = Agent::start(std::process::Command::new(format!("{PROGRAMS}/levee")).arg("run"))?;
    fs::remove_file("/etc/levee/levee.toml")?;

    assert!(agent.reload("")?.contains("FAILED"));

    assert_eq!(agent.status()?["mode"], "observe");
    Ok(())
}

#[test]
fn the_stop_command_is_not_exempt_from_the_oom_killer() -> Result<()> {
    let command = "['cp', '/proc/self/oom_score_adj', '/tmp/score']";
    let _node = Node::new()?
        .guard(&format!("taints.need_to_stop = {{ drain = '0s', stop_command = {command} }}"))?;

    levee("taint need-to-stop")?;

    wait_until("the command", || Ok(kernel::read("/tmp/score").is_ok_and(|it| !it.is_empty())))?;
    assert_eq!(kernel::read("/tmp/score")?, "0");
    Ok(())
}
