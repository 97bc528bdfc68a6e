//! The pool of CPUs that offline work is confined to.

use anyhow::Result;
use levee_tests::kernel::either;
use levee_tests::{Load, Node, Task, Workload, expect, kernel, levee, wait_for, wait_until};
use nix::sys::signal::Signal;

use crate::cpu::BEYOND_IDLE;

/// Any wait for a time slice is long, and no quota follows.
pub const SENSITIVE: &str = "cpu = { tail = '250us', lasting = '1h', ease_every = '2s' }\n";

pub fn requests() -> Load {
    Load::Requests(Task::Burn(1000), 200)
}

/// The CPUs that the workload's main thread may run on.
pub fn affinity(workload: &Workload) -> Result<String> {
    let status = kernel::read(format!("/proc/{}/status", workload.pid()))?;
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    Ok(list.unwrap_or_default().trim().into())
}

/// Gives `jobs` so much weight that a service has to wait for it, on any number of CPUs.
pub fn outweigh_services() -> Result<()> {
    kernel::write(kernel::file("jobs", either("cpu.weight", "cpu.shares")), either("2000", "20480"))
}

fn guarded() -> Result<Node> {
    Node::new()?.guard_with("", &format!("{SENSITIVE}{BEYOND_IDLE}"), "")
}

fn wait_until_confined(job: &Workload) -> Result<String> {
    wait_for("a pool", || Ok(Some(affinity(job)?).filter(|cpus| cpus != "0-1")))
}

#[test]
fn long_waits_confine_batch_work_away_from_a_pinned_service_until_that_is_idle() -> Result<()> {
    let node = Node::new()?;
    let service = node.after("service", Load::Spin(1, 0))?;
    let node = node.guard_with("", &format!("{SENSITIVE}{BEYOND_IDLE}"), "")?;
    let (agent, job) = (node.agent()?, node.after("jobs/spinners", Load::spinners(4))?);
    agent.watch_for(3)?;
    assert_eq!(affinity(&job)?, "0-1");

    service.run(requests())?;

    wait_until("the job to leave the service's CPU", || Ok(affinity(&job)? == "0"))?;
    let record = agent.wait_for_pool_record("throttle")?;
    assert_eq!(
        [&record["workload"], &record["figures"]["harmed_workload"]],
        ["jobs/spinners", "service"]
    );
    agent.settle()?;
    let behind = || agent.metric("levee_workload_wait_behind_offline_seconds_sum", &["service"]);
    let slices = || agent.metric("levee_workload_wait_seconds_count", &["service"]);
    let before = (behind()?, slices()?);
    agent.watch_for(3)?;
    assert!(behind()? == before.0 && slices()? > before.1 + 100.0);
    assert_eq!((affinity(&service)?, agent.metric("levee_offline_cpus", &[])?), ("1".into(), 1.0));
    assert!(levee("status")?.contains("jobs/spinners has CPU 0"));

    service.run(Load::Rest)?;
    wait_until("the job to have every CPU", || Ok(affinity(&job)? == "0-1"))?;
    agent.wait_for_pool_record("unthrottle")?;
    assert!(agent.victims()?.is_empty());
    agent.ensure_replays("throttle")
}

#[test]
fn a_pool_is_undone_by_a_pause_and_after_a_crash_and_can_be_set_again() -> Result<()> {
    let node = guarded()?;
    let job = node.after("jobs/spinners", Load::spinners(4))?;
    let _service = node.after("service", requests())?;
    wait_until_confined(&job)?;

    levee("pause")?;
    assert_eq!(affinity(&job)?, "0-1");
    levee("resume")?;
    wait_until_confined(&job)?;
    node.agent()?.end(Signal::SIGKILL)?;
    levee("reset")?;

    assert_eq!(affinity(&job)?, "0-1");
    Ok(())
}

#[test]
fn long_waits_that_one_core_does_not_end_lead_to_a_quota_and_never_to_an_eviction() -> Result<()> {
    let config =
        "cpu = { tail = '250us', lasting = '1s', above = '100%' }\neviction.breaches = 1\n";
    let node = Node::new()?.guard_with("", &format!("{config}{BEYOND_IDLE}"), "")?;
    let job = node.after("jobs/spinners", Load::spinners(4))?;

    // It has a thread on each CPU.
    let service = node.idle("service")?;
    for cpu in [0, 1] {
        service.run(Load::Spin(cpu, 0))?;
        service.run(requests())?;
    }

    wait_until_confined(&job)?;
    wait_until("a quota", || job.has_quota())?;
    node.agent()?.watch_for(8)?;
    assert!(node.agent()?.victims()?.is_empty());
    Ok(())
}

mod smt {
    use super::*;

    /// The guest has two NUMA nodes, of the CPUs 0-3 and 4-7. Each pair of CPUs is a core.
    fn with_cpusets() -> Result<Node> {
        let node = Node::new()?;
        kernel::write(kernel::cgroup("cgroup.subtree_control"), "+cpuset")?;
        let siblings = kernel::read("/sys/devices/system/cpu/cpu5/topology/thread_siblings_list")?;
        anyhow::ensure!(siblings == "4-5", "the guest has no SMT");
        Ok(node)
    }

    #[test]
    fn batch_work_keeps_off_the_numa_node_and_the_siblings_of_dedicated_services() -> Result<()> {
        let node = with_cpusets()?;
        let [first, second] = [node.idle("first")?, node.idle("second")?];
        for (service, cpu) in [(&first, 5), (&second, 0)] {
            service.set("cpuset.cpus", cpu)?;
            service.set("cpuset.cpus.partition", "root")?;
        }
        let node = node.guard("cpu.ease_every = '2s'")?;
        let job = node.after("batch/job", Load::Repeat(Task::Burn(5000), 1, 10))?;
        let has = |cpus: &str| {
            wait_until(&format!("the job to have CPUs {cpus}"), || Ok(affinity(&job)? == cpus))
        };

        first.run(requests())?;
        has("2-3")?;
        assert_eq!(
            node.agent()?.wait_for_pool_record("throttle")?["figures"]["dedicated_workload"],
            "first"
        );
        second.run(requests())?;
        has("2-3,6-7")?;
        for service in [&first, &second] {
            service.run(Load::Rest)?;
        }
        has("1-4,6-7")?;

        for (service, cpu) in [(&first, "5"), (&second, "0")] {
            assert_eq!([service.get("cpuset.cpus.partition")?, affinity(service)?], ["root", cpu]);
        }
        Ok(())
    }

    #[test]
    fn the_pool_is_whole_cores_and_cpus_that_someone_else_has_set_stay() -> Result<()> {
        let node = with_cpusets()?;
        let (job, other) = (node.idle("jobs/spinners")?, node.idle("jobs/other")?);
        kernel::write(kernel::cgroup("jobs/cgroup.subtree_control"), "+cpuset")?;
        other.set("cpuset.cpus", "0,7")?;
        let node = node.guard_with("", &format!("{SENSITIVE}{BEYOND_IDLE}"), "")?;
        outweigh_services()?;
        job.run(Load::spinners(12))?;

        let service = node.after("service", requests())?;

        let pool = wait_for("a pool", || Ok(Some(affinity(&job)?).filter(|cpus| cpus != "0-7")))?;
        let is_whole = |range: &str| {
            let ends = range
                .split_once('-')
                .and_then(|(first, last)| first.parse::<u8>().ok().zip(last.parse::<u8>().ok()));
            ends.is_some_and(|(first, last)| first % 2 == 0 && last % 2 == 1)
        };
        expect!(pool.split(',').all(is_whole), "the pool is {pool}");
        node.agent()?.wait_for_warning("someone else has set it to 0,7")?;
        assert_eq!([other.get("cpuset.cpus")?, affinity(&service)?], ["0,7", "0-7"]);
        Ok(())
    }
}
