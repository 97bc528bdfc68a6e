//! A service that is bound to one of two NUMA nodes of 1 GiB.

use std::process::Command;

use anyhow::Result;
use levee_tests::{Load, Node, PROGRAMS, Pages, Workload, kernel, mib, wait_until};

fn in_cpuset(node: &Node, path: &str, numa_node: u32) -> Result<Workload> {
    node.cgroup(path)?;
    for parent in ["", "batch"] {
        kernel::write(kernel::cgroup(parent).join("cgroup.subtree_control"), "+cpuset")?;
    }
    kernel::write(kernel::cgroup(path).join("cpuset.mems"), numa_node)?;
    Workload::spawn(path)
}

fn with_policy(node: &Node, path: &str, policy: &str) -> Result<Workload> {
    node.cgroup(path)?;
    Workload::spawn_by(
        path,
        Command::new("numactl").args([policy, &format!("{PROGRAMS}/load"), "--in", path]),
    )
}

#[test]
fn a_job_in_the_same_cpuset_goes_at_that_nodes_reserve() -> Result<()> {
    let node = Node::guarded()?;
    let service = in_cpuset(&node, "service", 1)?;
    service.run(Load::resident(mib(600)))?;
    // It is the largest job, but its memory lies on the other node.
    let elsewhere = with_policy(&node, "batch/elsewhere", "--membind=0")?;
    elsewhere.run(Load::bulk(mib(400)))?;
    let job = in_cpuset(&node, "batch/job", 1)?;

    job.start(Load::resident(mib(550)))?;

    job.wait_until_evicted()?;
    assert_eq!(node.agent()?.victims()?, ["batch/job"]);
    assert_eq!(node.agent()?.wait_for_record("evict")?["figures"]["pool"]["name"], "numa:1");
    assert!(service.is_running() && elsewhere.is_running() && node.kernel_oom_kills()? == 0);
    Ok(())
}

#[test]
fn a_service_with_a_memory_policy_gets_its_node_back_and_a_reader_there_is_not_held() -> Result<()>
{
    let node = Node::guarded()?;
    let job = with_policy(&node, "batch/job", "--preferred=1")?;
    job.run(Load::bulk(mib(500)))?;
    let elsewhere = with_policy(&node, "batch/elsewhere", "--membind=0")?;
    elsewhere.run(Load::bulk(mib(550)))?;
    let (agent, service) = (node.agent()?, with_policy(&node, "service", "--membind=1")?);
    service.run(Load::resident(mib(20)))?;
    let headroom = || agent.try_metric("levee_memory_headroom_bytes", &["numa:1"]);
    wait_until("that node to be guarded", || Ok(headroom()?.is_some()))?;
    agent.settle()?;
    service.run(Load::resident(headroom()?.unwrap_or_default() as i64 - mib(30)))?;
    with_policy(&node, "batch/reader", "--preferred=1")?
        .run(Load::Read(node.sparse_file(mib(600))?, 1))?;
    assert_eq!(agent.metric("levee_holds_total", &[])?, 0.0);

    service.run(Load::resident(mib(300)))?;

    assert_eq!(agent.victims()?, ["batch/job"]);
    assert!(elsewhere.is_running() && node.kernel_oom_kills()? == 0);
    Ok(())
}

#[test]
fn an_oom_kill_that_is_confined_to_a_node_taints_and_claims_no_job_elsewhere() -> Result<()> {
    let node = Node::guarded()?;
    let (service, elsewhere) =
        (in_cpuset(&node, "service", 1)?, in_cpuset(&node, "batch/elsewhere", 0)?);
    elsewhere.start(Load::Creep(mib(10)))?;
    node.agent()?.watch_for(2)?;

    service.start(Load::Grow(mib(1500), Pages::Huge))?;

    service.wait_until_exited()?;
    assert!(node.agent()?.wait_for_record("kernel-oom")?["summary"].to_string().contains("NUMA"));
    assert!(node.agent()?.victims()?.is_empty() && elsewhere.is_running());
    node.agent()?.wait_for_taint("oom", true)
}
