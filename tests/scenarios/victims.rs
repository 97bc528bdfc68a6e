//! Who is evicted, and who is spared.

use anyhow::Result;
use levee_tests::{Load, Node, Workload, kernel, mib, wait_until};
use nix::sys::signal::Signal;

use crate::line::{ends_at_the_reserve, is_still_guarded};

#[test]
fn evicts_in_order_only_as_many_as_cover_online_growth() -> Result<()> {
    let node = Node::new()?.guard(
        "[[host.offline]]\ncgroup = 'batch/cheap'\npriority = -1\n\
         [[host.offline]]\ncgroup = 'batch/dear'\npriority = 1",
    )?;
    let dear = node.after("batch/dear", Load::bulk(mib(250)))?;
    let _plain = node.after("batch/plain", Load::bulk(mib(200)))?;
    let _cheap = node.after("batch/cheap", Load::bulk(mib(150)))?;

    let service = node.after("service", Load::bulk(node.headroom()? + mib(250)))?;

    assert_eq!(node.agent()?.victims()?, ["batch/cheap", "batch/plain"]);
    assert!(dear.is_running() && service.is_running());
    assert!(node.headroom()? > 0);
    Ok(())
}

#[test]
fn spares_bystanders_while_the_victims_memory_returns() -> Result<()> {
    let node = Node::new()?.guard("memory.return_deadline = '5m'")?;
    let bystanders = node.bystanders(5, mib(10))?;
    let service = node.idle("service")?;
    // A thread that cannot die keeps all of the offender's memory until the thaw.
    node.change("fsfreeze --freeze /scratch", "fsfreeze --unfreeze /scratch")?;
    let offender = node.after("batch/offender", Load::WriteInBackground("/scratch/file".into()))?;

    offender.start(Load::growing_shared())?;
    node.agent()?.wait_for_record("evict")?;
    service.run(Load::resident(mib(20)))?;
    node.agent()?.settle()?;
    assert!(offender.figure("memory.current", "")? > mib(1000) && node.headroom()? < 0);
    levee_tests::run("fsfreeze --unfreeze /scratch")?;

    offender.wait_until_evicted()?;
    assert_eq!(node.agent()?.victims()?, ["batch/offender"]);
    assert!(bystanders.iter().all(Workload::is_running));
    assert_eq!(node.kernel_oom_kills()?, 0);
    Ok(())
}

#[test]
fn evicts_enough_of_forty_growers_and_lets_the_rest_go_on() -> Result<()> {
    let (node, each) = (Node::new()?.with_headroom(mib(650))?.guard("")?, mib(20));
    let jobs: Vec<_> =
        (0..40).map(|n| node.idle(&format!("batch/job-{n}"))).collect::<Result<_>>()?;

    jobs.iter().try_for_each(|job| job.start(Load::resident(each)))?;
    let finished = jobs.iter().map(Workload::outcome).collect::<Result<Vec<_>>>()?;

    let victims = node.agent()?.victims()?;
    for (job, finished) in jobs.iter().zip(finished) {
        assert!(
            victims.contains(&job.name) || (finished.is_some() && job.is_running()),
            "{}",
            job.name
        );
    }
    // The deficit is covered, and there is no room for even one of the victims to have lived.
    let left = node.headroom()?;
    assert!((-mib(4)..each + mib(12)).contains(&left), "{} MiB left after {victims:?}", left >> 20);
    assert_eq!(node.kernel_oom_kills()?, 0);
    Ok(())
}

fn spares_and_taints(node: &Node, bystanders: &[Workload]) -> Result<()> {
    let agent = node.agent()?;
    let report = agent.wait_for_record("no-relief")?;
    assert_eq!(report["candidates"][0]["verdict"], "would-not-help");
    wait_until("the taint", || agent.is_tainted())?;
    // They are not held either.
    for bystander in bystanders {
        bystander.run(Load::Churn(mib(2), 5))?;
    }
    agent.settle()?;
    assert!(bystanders.iter().all(Workload::is_running));
    Ok(())
}

#[test]
fn spares_small_workloads_when_an_exited_one_has_filled_tmpfs() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(300))?;
    let bystanders = node.bystanders(5, mib(10))?;
    let filler =
        node.after("batch/filler", Load::Write("/tmp/left".into(), node.headroom()? + mib(120)))?;
    filler.start(Load::Exit)?;
    filler.wait_until_exited()?;

    let node = node.guard("")?;

    spares_and_taints(&node, &bystanders)?;
    assert!(node.agent()?.victims()?.is_empty());
    // The line has only moved: growth is still stopped.
    is_still_guarded(&node)
}

#[test]
fn ends_a_workload_that_is_filling_tmpfs_and_spares_the_rest() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(300))?.guard("")?;
    let bystanders = node.bystanders(5, mib(10))?;

    node.start("batch/filler", Load::Write("/tmp/left".into(), mib(800)))?.wait_until_evicted()?;

    spares_and_taints(&node, &bystanders)?;
    assert_eq!(node.agent()?.victims()?, ["batch/filler"]);
    Ok(())
}

#[test]
fn evicts_another_for_a_protected_allocator_and_then_uses_extreme_kill() -> Result<()> {
    let node = Node::new()?.guard("[[host.offline]]\ncgroup = 'batch/master'\nprotected = true")?;
    let other = node.after("batch/other", Load::bulk(mib(300)))?;

    let master = node.after("batch/master", Load::bulk(node.headroom()? + mib(100)))?;

    other.wait_until_evicted()?;
    let agent = node.agent()?;
    assert_eq!(agent.wait_for_record("hold")?["workload"], "batch/master");
    assert!(master.is_running() && !agent.is_tainted()?);

    master.start(Load::growing())?;

    master.wait_until_evicted()?;
    assert_eq!(agent.victims()?, ["batch/other", "batch/master"]);
    let record = agent.wait_for_record("extreme-kill")?;
    assert_eq!((&record["workload"], &record["risky"]), (&"batch/master".into(), &true.into()));
    assert!(agent.is_tainted()?);
    assert_eq!(node.kernel_oom_kills()?, 0);
    Ok(())
}

#[test]
fn an_unreadable_workload_never_outranks_a_measured_offender() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(400))?;
    let node = node.guard("[[host.offline]]\ncgroup = 'batch/unknown'\npriority = -9")?;
    let unknown = node.after("batch/unknown", Load::resident(mib(50)))?;
    let stat = kernel::cgroup("batch/unknown/memory.stat").display().to_string();
    node.change(
        &format!("busybox mount --bind /etc/passwd {stat}"),
        &format!("busybox umount {stat}"),
    )?;

    ends_at_the_reserve(&node, &node.idle("batch/offender")?, Load::growing())?;

    assert!(unknown.is_running());
    let agent = node.agent()?;
    assert_eq!(agent.wait_for_record("evict")?["candidates"][1]["verdict"], "unmeasured");
    assert_eq!(agent.try_metric("levee_workload_memory_bytes", &["batch/unknown"])?, None);
    Ok(())
}

#[test]
fn a_workload_that_may_not_be_held_is_evicted_without_a_stop() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(300))?;
    let node = node.guard("[[host.offline]]\ncgroup = 'batch/locker'\nnever_hold = true")?;

    node.start("batch/locker", Load::growing())?.wait_until_evicted()?;

    assert_eq!(node.agent()?.victims()?, ["batch/locker"]);
    assert_eq!(node.agent()?.metric("levee_holds_total", &[])?, 0.0);
    Ok(())
}

#[test]
fn not_even_extreme_kill_ends_a_workload_that_may_not_be_killed() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(100))?;
    let node = node.guard("[[host.offline]]\ncgroup = 'batch/vital'\nnever_kill = true")?;

    let vital = node.after("batch/vital", Load::resident(mib(200)))?;

    let report = node.agent()?.wait_for_record("no-relief")?;
    assert_eq!(report["candidates"][0]["verdict"], "never-kill");
    assert!(node.agent()?.victims()?.is_empty() && vital.is_running());
    Ok(())
}

#[test]
fn a_workload_that_has_just_freed_its_memory_is_not_blamed_for_it() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(400))?;
    let node = node.guard("[[host.offline]]\ncgroup = 'batch/shrunk'\npriority = -1")?;
    let (shrunk, offender) =
        (node.after("batch/shrunk", Load::bulk(mib(300)))?, node.idle("batch/offender")?);
    let agent = node.agent()?;
    agent.settle()?;
    agent.signal(Signal::SIGSTOP)?;
    shrunk.signal(Signal::SIGKILL)?;
    offender.start(Load::bulk(mib(4096)))?;
    offender.wait_until_held()?;

    agent.signal(Signal::SIGCONT)?;

    offender.wait_until_evicted()?;
    assert_eq!(agent.victims()?, ["batch/offender"]);
    Ok(())
}
