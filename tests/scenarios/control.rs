//! The operator's controls: pause, reload, taints and `exec`.

use std::fs;
use std::process::Command;

use anyhow::Result;
use levee_tests::{Load, Node, PROGRAMS, kernel, levee, mib, try_levee, wait_until};
use nix::sys::signal::Signal;

fn wait_until_idle(idle: &str) -> Result<()> {
    wait_until("the priority", || Ok(kernel::read(kernel::cgroup("batch/cpu.idle"))? == idle))
}

#[test]
fn a_pause_undoes_throttles_stops_all_action_and_lasts_through_a_restart() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(200))?.guard("")?;
    wait_until_idle("1")?;

    levee("pause")?;

    assert_eq!(kernel::read(kernel::cgroup("batch/cpu.idle"))?, "0");
    let first = node.after("batch/first", Load::bulk(mib(400)))?;
    node.agent()?.ensure_no_action()?;
    node.agent()?.end(Signal::SIGKILL)?;
    let node = node.guard("")?;
    first.run(Load::bulk(mib(100)))?;
    node.agent()?.ensure_no_action()?;
    assert!(levee("status")?.contains("paused"));
    levee("resume")?;
    first.wait_until_evicted()?;
    crate::line::ends_at_the_reserve(&node, &node.idle("batch/second")?, Load::growing())
}

#[test]
fn a_reload_takes_a_good_file_and_keeps_the_last_one_in_place_of_a_bad() -> Result<()> {
    let offline = |path| format!("[[host.offline]]\nchildren_of = '{path}'\n");
    let node = Node::new()?.with_headroom(mib(200))?.guard_with("", &offline("batch"), "")?;
    let agent = node.agent()?;
    wait_until_idle("1")?;

    assert!(
        agent.reload(&format!("listen = '127.0.0.1:1'\n{}", offline("other")))?.contains("listen")
    );
    let refusal = agent.reload("\n[cpu]\nflor = '1'")?;

    assert!(refusal.contains("agent.toml:3: cpu.flor"), "{refusal}");
    assert_eq!(agent.metric("levee_config_ok", &[])?, 0.0);
    wait_until_idle("0")?;
    let promoted = node.after("batch/promoted", Load::bulk(mib(150)))?;
    let offender = node.idle("other/offender")?;
    agent.settle()?;
    offender.start(Load::growing())?;
    offender.wait_until_evicted()?;
    assert!(promoted.is_running());
    Ok(())
}

#[test]
fn need_to_stop_drains_then_stops_offline_work_and_runs_the_command_once() -> Result<()> {
    let config = "eviction.grace = '1s'\n[taints.need_to_stop]\ndrain = '4s'\n\
                  stop_command = ['busybox', 'sh', '-c', 'echo stopped >> /tmp/stopped']";
    let node = Node::new()?.guard(config)?;
    let (service, polite) = (node.idle("service")?, node.idle("batch/polite")?);
    let stubborn = node.after("batch/stubborn", Load::IgnoreSigterm)?;

    levee("taint NeedToStop")?;

    node.agent()?.settle()?;
    assert!(polite.is_running() && !fs::exists("/tmp/stopped")?);
    polite.wait_until_asked_to_leave()?;
    stubborn.wait_until_evicted()?;
    wait_until("the stop command", || Ok(node.agent()?.records(&["stop-command"])?.len() == 2))?;
    node.agent()?.ensure_replays("stop-command")?;
    let node = node.guard(config)?;
    node.agent()?.watch_for(2)?;
    assert_eq!(kernel::read("/tmp/stopped")?, "stopped");
    assert!(service.is_running() && node.agent()?.has_taint("need-to-stop")?);
    levee("taint need-to-stop --clear")?;
    assert!(try_levee("status")?.success);
    Ok(())
}

#[test]
fn exec_runs_offline_work_and_refuses_or_waits_while_the_node_is_tainted() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(200))?;
    levee("taint high-load")?;
    let node = node.guard("")?;
    node.at_end("busybox rmdir /sys/fs/cgroup/batch/hog");
    let refused = try_levee("exec -- busybox touch /tmp/ran")?;
    assert!(refused.code == Some(75) && refused.errors.contains("high-load"), "{}", refused.errors);
    assert_eq!(try_levee("exec --wait=1s -- busybox touch /tmp/ran")?.code, Some(75));
    let waiting = "exec --wait -- busybox cp /proc/self/cgroup /tmp/ran".split(' ');
    let mut waiting = Command::new(format!("{PROGRAMS}/levee")).args(waiting).spawn()?;
    node.agent()?.watch_for(2)?;
    assert!(!fs::exists("/tmp/ran")?);

    levee("taint high-load --clear")?;

    assert!(waiting.wait()?.success());
    assert_eq!(kernel::read("/tmp/ran")?, format!("0::/batch/levee-exec-{}", waiting.id()));
    assert_eq!(try_levee("exec --name hog -- no-such-program")?.code, Some(127));
    // A hold cuts a read short, so one read might end the job by itself.
    try_levee("exec --name hog -- busybox dd if=/dev/zero of=/dev/null bs=400M count=100")?;
    assert_eq!(node.agent()?.victims()?, ["batch/hog"]);
    Ok(())
}

#[test]
fn clearing_need_to_stop_takes_the_kill_back() -> Result<()> {
    let node = Node::new()?.guard("eviction.grace = '5s'\ntaints.need_to_stop.drain = '0s'")?;
    let stubborn = node.after("batch/stubborn", Load::IgnoreSigterm)?;
    levee("taint need-to-stop")?;
    node.agent()?.wait_for_record("evict")?;

    levee("taint need-to-stop --clear")?;

    node.agent()?.watch_for(7)?;
    assert!(stubborn.is_running());
    Ok(())
}
