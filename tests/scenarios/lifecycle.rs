//! Cgroups and processes that come and go, and an agent that does.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use anyhow::Result;
use levee_tests::{Load, Node, Workload, kernel, levee, mib, run, wait_until};
use nix::sys::signal::Signal;

use crate::line::ends_at_the_reserve;

pub fn tight_node() -> Result<Node> {
    Node::new()?.with_headroom(mib(200))
}

/// Stops the agent, so that the kernel's hold on a runaway lasts.
pub fn lasting_hold(node: &Node) -> Result<Workload> {
    node.agent()?.signal(Signal::SIGSTOP)?;
    let offender = node.start("batch/offender", Load::resident(mib(400)))?;
    offender.wait_until_held().map(|()| offender)
}

#[test]
fn finds_the_offender_while_cgroups_come_and_go() -> Result<()> {
    let node = tight_node()?;
    node.bare_cgroup(&kernel::cgroup("plain"))?;
    node.bare_cgroup(&kernel::cgroup("plain/uncontrolled"))?;
    let uncontrolled = Workload::spawn("plain/uncontrolled")?;
    uncontrolled.run(Load::resident(mib(10)))?;
    assert!(uncontrolled.figure("memory.current", "").is_err());
    let bystanders = node.bystanders(2, mib(10))?;
    let node = node.guard_with("", "", "--offline batch --offline plain")?;

    let stop = AtomicBool::new(false);
    let churn = || -> Result<usize> {
        let dirs: Vec<_> =
            (0..100).map(|n| kernel::cgroup(&format!("batch/fleeting-{n}"))).collect();
        let mut made = 0;
        while made < 300 || !stop.load(Relaxed) {
            dirs.iter().try_for_each(fs::create_dir)?;
            dirs.iter().try_for_each(fs::remove_dir)?;
            made += dirs.len();
        }
        Ok(made)
    };
    thread::scope(|scope| {
        let churning = scope.spawn(churn);
        let evicted =
            node.start("batch/offender", Load::growing()).and_then(|it| it.wait_until_evicted());
        stop.store(true, Relaxed);
        churning.join().expect("the churn panicked").and(evicted)
    })?;

    let agent = node.agent()?;
    assert_eq!(agent.victims()?, ["batch/offender"]);
    assert!(uncontrolled.is_running() && bystanders.iter().all(Workload::is_running));
    wait_until("the removed cgroups' series to go", || {
        Ok(!agent.get("/metrics")?.1.contains("fleeting"))
    })?;
    assert_eq!(agent.status()?["warnings"], serde_json::json!([]));

    // Without the controller, a runaway is weighed by its processes.
    uncontrolled.start(Load::growing())?;
    uncontrolled.wait_until_evicted()?;
    assert!(bystanders.iter().all(Workload::is_running));
    Ok(())
}

#[test]
fn leaves_alone_a_process_that_reuses_a_held_pid() -> Result<()> {
    let node = tight_node()?.guard("")?;
    let offender = lasting_hold(&node)?;
    offender.signal(Signal::SIGKILL)?;
    offender.wait_until_exited()?;
    kernel::write("/proc/sys/kernel/ns_last_pid", offender.pid() - 1)?;
    let successor = node.idle("service")?;
    assert_eq!(successor.pid(), offender.pid());
    // Stopped by someone else, so that a stray SIGCONT would show as well as a SIGKILL.
    successor.signal(Signal::SIGSTOP)?;

    let agent = node.agent()?;
    agent.signal(Signal::SIGCONT)?;

    assert!(agent.victims()?.is_empty());
    assert_eq!(agent.metric("levee_holds_total", &[])?, 1.0);
    assert_eq!(agent.metric("levee_held_processes", &[])?, 0.0);
    assert!(successor.is_stopped());
    Ok(())
}

#[test]
fn leaves_alone_a_cgroup_that_reuses_a_name() -> Result<()> {
    let node = tight_node()?.guard("")?;
    let offender = lasting_hold(&node)?;
    node.agent()?.end(Signal::SIGKILL)?;
    offender.signal(Signal::SIGKILL)?;
    offender.wait_until_exited()?;
    fs::remove_dir(kernel::cgroup("batch/offender"))?;
    fs::remove_dir(kernel::cgroup("batch"))?;
    let successor = node.idle("batch/offender")?;
    successor.signal(Signal::SIGSTOP)?;
    wait_until("the stop", || Ok(successor.is_stopped()))?;

    assert!(levee("reset")?.contains("Resumed 0"));

    assert!(successor.is_stopped());
    Ok(())
}

#[test]
fn a_dying_victims_kill_does_not_reach_a_new_cgroup_of_its_name() -> Result<()> {
    let node = tight_node()?.guard("")?;
    let agent = node.agent()?;
    node.change("fsfreeze --freeze /scratch", "fsfreeze --unfreeze /scratch")?;
    let victim = node.after("batch/job", Load::WriteInBackground("/scratch/file".into()))?;
    victim.start(Load::growing())?;
    agent.wait_for_record("evict")?;
    agent.signal(Signal::SIGSTOP)?;
    run("fsfreeze --unfreeze /scratch")?;
    victim.wait_until_evicted()?;
    fs::remove_dir(kernel::cgroup("batch/job"))?;
    let successor = node.after("batch/job", Load::resident(mib(10)))?;

    agent.signal(Signal::SIGCONT)?;

    assert_eq!(agent.victims()?, ["batch/job"]);
    // It has the victim's name, so it may first have to wait out that job's back-off.
    wait_until("the new job to run", || Ok(successor.is_running()))?;
    // Nor does it inherit the victim's place in the ledger.
    successor.start(Load::growing())?;
    successor.wait_until_evicted()
}

#[test]
fn empties_a_cgroup_of_detached_children_and_endless_forks() -> Result<()> {
    let node = tight_node()?.guard("")?;
    let offender = node.after("batch/offender", Load::Detach(5))?;
    node.bare_cgroup(&kernel::cgroup("batch/offender/nested"))?;
    let nested = Workload::spawn("batch/offender/nested")?;
    offender.run(Load::ForkForever)?;

    offender.start(Load::growing())?;

    offender.wait_until_evicted()?;
    assert!(nested.is_dead());
    assert_eq!(node.agent()?.victims()?, ["batch/offender"]);
    Ok(())
}

#[test]
fn empties_a_cgroup_where_cgroup_kill_is_refused() -> Result<()> {
    let node = tight_node()?.guard("")?;
    let offender = node.after("batch/offender", Load::Detach(20))?;
    let file = kernel::cgroup("batch/offender/cgroup.kill").display().to_string();
    node.change(
        &format!("busybox mount --bind /dev/full {file}"),
        &format!("busybox umount {file}"),
    )?;

    ends_at_the_reserve(&node, &offender, Load::growing())?;

    run(&format!("busybox umount {file}")).map(drop)
}

#[test]
fn reports_a_victim_that_cannot_die_and_guards_on() -> Result<()> {
    let node = tight_node()?.guard("memory.return_deadline = '1s'")?;
    let agent = node.agent()?;
    node.change("fsfreeze --freeze /scratch", "fsfreeze --unfreeze /scratch")?;
    let victim = node.after("batch/victim", Load::WriteInBackground("/scratch/file".into()))?;

    victim.start(Load::growing())?;

    assert_eq!(agent.wait_for_record("stuck")?["workload"], "batch/victim");
    agent.settle()?;
    assert_eq!(agent.metric("levee_stuck_victims", &[])?, 1.0);
    node.start("batch/second", Load::growing())?.wait_until_evicted()?;
    run("fsfreeze --unfreeze /scratch")?;
    wait_until("it to go", || Ok(agent.metric("levee_stuck_victims", &[])? == 0.0))
}

#[test]
fn takes_back_the_private_memory_of_a_victim_that_cannot_die() -> Result<()> {
    let node = tight_node()?.guard("")?;
    node.change("fsfreeze --freeze /scratch", "fsfreeze --unfreeze /scratch")?;
    let victim = node.after("batch/victim", Load::WriteInBackground("/scratch/file".into()))?;

    victim.start(Load::growing())?;

    node.agent()?.wait_for_record("evict")?;
    wait_until("its memory to return", || Ok(victim.figure("memory.current", "")? < mib(20)))?;
    assert_eq!(victim.figure("cgroup.events", "populated")?, 1);
    Ok(())
}

#[test]
fn idle_priority_is_lifted_for_as_long_as_a_victim_is_dying() -> Result<()> {
    let node = tight_node()?.guard("memory.return_deadline = '10m'")?;
    let is_idle =
        || Ok::<_, anyhow::Error>(kernel::read(kernel::file("batch", "cpu.idle"))? == "1");
    node.change("fsfreeze --freeze /scratch", "fsfreeze --unfreeze /scratch")?;
    let victim = node.after("batch/victim", Load::WriteInBackground("/scratch/file".into()))?;
    wait_until("idle priority", is_idle)?;

    victim.start(Load::growing())?;

    wait_until("ordinary priority", || Ok(!is_idle()?))?;
    node.agent()?.watch_for(3)?;
    assert!(!is_idle()?);
    run("fsfreeze --unfreeze /scratch")?;
    wait_until("idle priority again", is_idle)
}

#[test]
fn reset_resumes_what_a_killed_agent_held() -> Result<()> {
    let node = tight_node()?.guard("")?;
    let paused_service = node.idle("service")?;
    paused_service.signal(Signal::SIGSTOP)?;
    let offender = lasting_hold(&node)?;
    node.agent()?.end(Signal::SIGKILL)?;
    assert!(offender.is_stopped());

    assert!(levee("reset")?.contains("Resumed 1"));

    assert!(offender.outcome()?.is_some() && paused_service.is_stopped());
    assert!(levee("audit")?.contains("resumed 1 process"));
    Ok(())
}

#[test]
fn a_restart_resumes_what_a_killed_agent_held_even_with_the_rule_gone() -> Result<()> {
    let node = tight_node()?.guard("")?;
    let offender = lasting_hold(&node)?;
    node.agent()?.end(Signal::SIGKILL)?;

    let _node = node.guard_with("", "memory.mode = 'observe'", "")?;

    assert!(offender.outcome()?.is_some());
    Ok(())
}

/// A hold that goes on while the agent runs: the victim's memory does not return.
fn hold_behind_a_dying_victim(node: &Node) -> Result<Workload> {
    let waiter = node.idle("batch/waiter")?;
    node.change("fsfreeze --freeze /scratch", "fsfreeze --unfreeze /scratch")?;
    let victim = node.after("batch/victim", Load::WriteInBackground("/scratch/file".into()))?;
    victim.start(Load::growing_shared())?;
    node.agent()?.wait_for_record("evict")?;
    waiter.start(Load::resident(mib(30)))?;
    waiter.wait_until_held().map(|()| waiter)
}

#[test]
fn stopping_the_agent_resumes_what_it_holds() -> Result<()> {
    let node = tight_node()?.guard("[memory]\nreturn_deadline = '1h'\nmax_hold = '1h'")?;
    let waiter = hold_behind_a_dying_victim(&node)?;

    assert!(node.agent()?.end(Signal::SIGTERM)?.success());

    assert!(waiter.outcome()?.is_some());
    assert!(!fs::exists("/run/levee/journal.json")?);
    Ok(())
}

#[test]
fn a_hold_expires() -> Result<()> {
    let node = tight_node()?.guard("[memory]\nreturn_deadline = '1h'\nmax_hold = '1s'")?;
    let waiter = hold_behind_a_dying_victim(&node)?;
    let size = waiter.figure("memory.current", "")?;

    wait_until("it to move on", || Ok(waiter.figure("memory.current", "")? > size + mib(1)))?;

    assert_eq!(node.agent()?.wait_for_record("hold")?["workload"], "batch/waiter");
    Ok(())
}
