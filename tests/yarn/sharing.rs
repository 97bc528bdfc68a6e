//! Parking, the CPU pool and the network allowance, for containers.

use std::time::Instant;

use anyhow::Result;
use levee_tests::hadoop::{Application, MANAGERS, STEADY, YarnNode};
use levee_tests::{Load, Node, Task, expect, kernel, mib, wait_until};

#[test]
fn a_growing_container_is_parked_until_an_older_one_makes_room() -> Result<()> {
    let mut node = YarnNode::new()?;
    let job = Application::submit("default", 0)?;
    let (old, newcomer) = (job.task()?, job.task()?);
    old.run(Load::resident(mib(400)))?;
    node.guard(mib(100), &format!("{MANAGERS}{STEADY}"))?;
    node.traits(&newcomer)?;

    newcomer.start(Load::resident(mib(200)))?;

    assert_eq!(node.agent()?.wait_for_record("park")?["workload"], newcomer.name());
    old.start(Load::Exit)?;
    node.agent()?.wait_for_record("unpark")?;
    assert!(newcomer.is_running() && node.agent()?.victims()?.is_empty());
    Ok(())
}

#[test]
fn containers_are_confined_to_a_pool_and_new_ones_still_start() -> Result<()> {
    let mut node = YarnNode::new()?;
    let job = Application::submit("default", 0)?;
    let task = job.task()?;
    let host = Node::new()?.quiet();
    let service = host.idle("service")?;
    let sensitive = "cpu.tail = '250us'\ncpu.lasting = '1h'\ncpu.ease_every = '2s'\nhost.online = [{ cgroup = 'service' }]";
    node.guard(mib(4096), &format!("{MANAGERS}{STEADY}{sensitive}"))?;
    let cpus = |name: &str| kernel::read(kernel::file(name, "cpuset.cpus.effective"));
    // Its kernel work cannot be preempted, so idle priority does not help the service.
    task.run(Load::Repeat(Task::Fault(mib(4)), 4, 0))?;

    service.run(Load::Requests(Task::Burn(1000), 200))?;

    wait_until("a pool", || Ok(cpus("hadoop-yarn").is_ok_and(|cpus| cpus != "0-1")))?;
    task.run(Load::Rest)?;
    assert!(job.task()?.is_running());
    service.run(Load::Rest)?;
    wait_until("every CPU", || Ok(cpus("hadoop-yarn")? == "0-1"))
}

#[test]
fn a_containers_traffic_keeps_to_the_allowance() -> Result<()> {
    let mut node = YarnNode::new()?;
    let task = Application::submit("default", 0)?.task()?;
    node.guard(mib(4096), &format!("{MANAGERS}{STEADY}network.allowance = '2 Mbit/s'"))?;
    let sent = || kernel::figure("/sys/class/net/eth0/statistics/tx_bytes", "");

    task.run(Load::Repeat(Task::Datagrams(levee_tests::NOWHERE), 1, 2))?;

    node.agent()?.watch_for(3)?;
    let (before, began) = (sent()?, Instant::now());
    node.agent()?.watch_for(5)?;
    let megabits = (sent()? - before) as f64 * 8e-6 / began.elapsed().as_secs_f64();
    expect!((1.0..3.0).contains(&megabits), "the node sent {megabits:.1} Mbit/s");
    Ok(())
}
