//! Which container goes, and what its application is told.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use levee_tests::hadoop::{
    Application, Container, MANAGERS, PREEMPTED, STEADY, YarnNode, order, wait_long,
};
use levee_tests::{Load, Workload, mib, wait_for, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Uid, seteuid};

const KILLED: i64 = 137;
const SOCKET: &str = "/run/hadoop-yarn/levee.sock";

#[test]
fn a_runaway_is_preempted_although_its_master_is_larger() -> Result<()> {
    let mut node = YarnNode::new()?;
    let job = Application::submit("default", 0)?;
    job.master.run(Load::bulk(mib(400)))?;
    node.guard(mib(200), &format!("{MANAGERS}{STEADY}"))?;
    let (bystander, runaway) = (job.task()?, job.task()?);

    runaway.start(Load::growing())?;

    let (status, diagnostics) = job.end_of(&runaway)?;
    assert_eq!(status, PREEMPTED, "{diagnostics}");
    assert!(diagnostics.contains("Levee's rule `reserve`"), "{diagnostics}");
    assert!(job.master.is_running() && bystander.is_running());
    assert_eq!((node.agent()?.victims()?, node.kernel_oom_kills()?), (vec![runaway.name()], 0));
    let status = node.agent()?.status()?;
    let mut workloads = status["workloads"].as_array().into_iter().flatten();
    assert!(workloads.any(|it| it["name"] == "nodemanager" && it["offline"].is_null()));
    Ok(())
}

#[test]
fn online_growth_passes_over_protected_queues_and_priorities() -> Result<()> {
    let mut node = YarnNode::new()?;
    order(&format!("resize 4096 8 {}", i32::MAX))?;
    let mut tasks = Vec::new();
    for (queue, priority, size) in [("gold", 3, 150), ("default", 8, 150), ("gold", 2, 80)] {
        let job = Application::submit(queue, priority)?;
        let task = job.task()?;
        task.run(Load::bulk(mib(size)))?;
        tasks.push((job, task));
    }
    let protect = "protect = { min_priority = 8, queue = [{ name = 'gold', min_priority = 3 }] }";
    node.guard(mib(100), &format!("{MANAGERS}{STEADY}{protect}"))?;
    let traits = tasks.iter().map(|(_, task)| node.traits(task)).collect::<Result<Vec<_>>>()?;
    assert_eq!((&traits[0]["queue"], &traits[0]["priority"]), (&"root.gold".into(), &3.into()));

    let service = Workload::spawn("nodemanager")?;
    let mut grown = 0;
    while tasks[2].1.is_running() && grown < 400 {
        service.run(Load::resident(mib(10)))?;
        grown += 10;
    }
    service.signal(Signal::SIGKILL)?;

    assert_eq!(tasks[2].0.end_of(&tasks[2].1)?.0, PREEMPTED);
    assert_eq!(node.agent()?.victims()?, [tasks[2].1.name()]);
    let record = node.agent()?.wait_for_record("evict")?;
    let candidates = record["candidates"].as_array().into_iter().flatten();
    assert_eq!(candidates.filter(|it| it["verdict"] == "protected").count(), 5, "{record}");
    Ok(())
}

#[test]
fn without_the_plug_in_or_with_a_slow_one_the_cgroup_is_killed() -> Result<()> {
    let mut node = YarnNode::new()?;
    let job = Application::submit("default", 0)?;
    let (first, second) = (job.task()?, job.task()?);
    node.guard(mib(150), &format!("{MANAGERS}{STEADY}yarn.plugin_socket = '/run/none.sock'"))?;
    node.wait_for_warning("evictions count against their tasks")?;

    first.start(Load::growing())?;
    assert_eq!(job.end_of(&first)?.0, KILLED);
    assert_eq!(node.agent()?.wait_for_record("blamed")?["workload"], first.name());

    node.guard(mib(150), &format!("{MANAGERS}{STEADY}"))?;
    kill(node.node_manager()?, Signal::SIGSTOP)?;
    second.start(Load::growing())?;
    second.wait_until_dead()?;
    assert_eq!(node.kernel_oom_kills()?, 0);
    assert!(job.master.is_running());
    Ok(())
}

#[test]
fn only_root_can_use_the_plug_in() -> Result<()> {
    let _node = YarnNode::new()?;
    let job = Application::submit("default", 0)?;
    let task = job.task()?;
    let ask = |user: u32, task: &Container| -> Result<String> {
        seteuid(Uid::from_raw(user))?;
        let stream = UnixStream::connect(SOCKET);
        seteuid(Uid::from_raw(0))?;
        let (mut stream, mut reply) = (stream?, String::new());
        // A refusal may close it first.
        let _ = stream.write_all(format!("evict {} a test\n", task.id).as_bytes());
        let _ = stream.read_to_string(&mut reply);
        Ok(reply)
    };
    assert!(ask(65534, &task).is_err());
    // As for the NodeManager's own user, who passes the socket's mode.
    fs::set_permissions(SOCKET, Permissions::from_mode(0o666))?;
    let refusal = ask(65534, &task);
    fs::set_permissions(SOCKET, Permissions::from_mode(0o600))?;
    assert_eq!(refusal?, "only root may ask\n");
    assert!(task.is_running());

    assert_eq!(ask(0, &task)?, "ok\n");
    assert_eq!(job.end_of(&task)?.0, PREEMPTED);
    Ok(())
}

#[test]
fn a_mapreduce_job_with_one_attempt_per_task_survives_an_eviction() -> Result<()> {
    let mut node = YarnNode::new()?;
    node.guard(mib(800), &format!("{MANAGERS}{STEADY}"))?;

    let id = order("mapreduce")?;
    let application = || order(&format!("application {}", id.as_str().unwrap_or_default()));
    let end =
        wait_long(
            "the job",
            || Ok(Some(application()?).filter(|it| it["outcome"] != "UNDEFINED")),
        )?;

    assert_eq!((&end["outcome"], &end["attempts"]), (&"SUCCEEDED".into(), &1.into()), "{end}");
    assert_eq!((node.agent()?.victims()?.len(), node.kernel_oom_kills()?), (1, 0));
    Ok(())
}

#[test]
fn the_application_that_fills_a_local_directory_is_killed_through_the_resource_manager()
-> Result<()> {
    let mut node = YarnNode::new()?;
    node.guard(mib(4096), &format!("{MANAGERS}{STEADY}scratch.scan_every = '1s'"))?;
    fill_the_disk(&node)
}

pub fn fill_the_disk(node: &YarnNode) -> Result<()> {
    let (small, large) = (Application::submit("default", 0)?, Application::submit("default", 0)?);
    let (modest, greedy) = (small.task()?, large.task()?);
    modest.run(Load::Write("spill".into(), mib(16)))?;
    // Beside its containers' own directories, where shuffle data lies.
    greedy.run(Load::Write("../shuffle".into(), mib(40)))?;

    let application = || order(&format!("application {}", large.id));
    let end =
        wait_for("the kill", || Ok(Some(application()?).filter(|it| it["outcome"] == "KILLED")))?;
    assert!(end["diagnostics"].to_string().contains("disk-heavy"), "{end}");
    let used =
        || Ok::<_, anyhow::Error>(node.agent()?.status()?["scratch"][0]["used_bytes"].as_i64());
    wait_until("its files to go", || Ok(used()?.is_some_and(|it| it < mib(30))))?;
    assert!(modest.is_running() && small.master.is_running());
    assert_eq!(node.agent()?.status()?["disk_heavy_jobs"][0], large.id);
    Ok(())
}
