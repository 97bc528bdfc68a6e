//! Available memory is what a service can really get.

use anyhow::Result;
use levee_tests::{Load, Node, Workload, kernel, levee, mib, wait_until};

use crate::line::MARGIN;

/// `headroom` is what is really left, and the kernel's own figure is far more.
fn runaway_ends_at(node: &Node, headroom: i64) -> Result<()> {
    let offender = node.start("batch/offender", Load::growing())?;
    offender.wait_until_evicted()?;
    let overshoot = offender.peak()? - headroom;
    assert!(overshoot.abs() < MARGIN, "it went {} MiB past the reserve", overshoot >> 20);
    assert_eq!(node.kernel_oom_kills()?, 0);
    Ok(())
}

fn service_with_cache(node: &Node, path: &str) -> Result<Workload> {
    let service = node.after(path, Load::bulk(mib(500)))?;
    service.run(Load::Read(node.sparse_file(mib(600))?, 1)).map(|_| service)
}

#[test]
fn cache_under_memory_min_is_not_available() -> Result<()> {
    let node = Node::guarded()?;
    node.cgroup("service")?;
    kernel::write(kernel::cgroup("service/memory.min"), mib(1200))?;
    let service = service_with_cache(&node, "service")?;

    runaway_ends_at(&node, node.headroom()? - mib(600))?;

    assert!(service.is_running() && levee("doctor")?.contains("of cache is protected"));
    Ok(())
}

#[test]
fn only_the_protection_that_the_kernel_passes_down_counts() -> Result<()> {
    let node = Node::guarded()?;
    node.cgroup("services/db")?;
    // The service's own memory uses up 500 MiB of what its parent grants.
    kernel::write(kernel::cgroup("services/memory.min"), mib(800))?;
    kernel::write(kernel::cgroup("services/db/memory.min"), "max")?;
    let _service = service_with_cache(&node, "services/db")?;

    runaway_ends_at(&node, node.headroom()? - mib(300))
}

#[test]
fn commit_room_is_guarded_under_strict_overcommit() -> Result<()> {
    let node = Node::new()?;
    node.sysctl("vm.overcommit_memory", 2)?;
    let node = node.guard("")?;
    let (service, bystander) =
        (node.idle("service")?, node.after("batch/bystander", Load::resident(mib(260)))?);
    let figure = |key| kernel::figure("/proc/meminfo", key).map(|kib| kib << 10);
    let mapper = node.idle("batch/mapper")?;
    let mapped = figure("CommitLimit:")? - figure("Committed_AS:")? - mib(100);

    mapper.start(Load::Sparse(mapped, mapped / 4))?;

    mapper.wait_until_evicted()?;
    service.run(Load::resident(mib(200)))?;
    assert_eq!(node.agent()?.wait_for_record("evict")?["figures"]["pool"]["name"], "commit");
    assert!(bystander.is_running() && levee("doctor")?.contains("lacking overcommit"));
    Ok(())
}

#[test]
fn the_reserve_is_a_share_of_what_the_hugepage_pool_leaves() -> Result<()> {
    let node = Node::new()?;
    node.sysctl("vm.nr_hugepages", 730)?;
    let pool = kernel::figure("/proc/meminfo", "Hugetlb:")? << 10;
    assert!(pool > mib(1300));
    let usable = (kernel::figure("/proc/meminfo", "MemTotal:")? << 10) - pool;
    let config = "memory.reserve = '20%'\n[[host.offline]]\nchildren_of = 'batch'";
    let agent = levee_tests::Agent::start(&mut levee_tests::Agent::command("", config, "")?)?;

    let job = node.after("batch/job", Load::resident(mib(100)))?;

    agent.watch_for(2)?;
    assert!(
        (agent.metric("levee_memory_reserve_bytes", &["node"])? as i64 - usable / 5).abs() < mib(2)
    );
    assert!(agent.records(&["drop-off"])?.iter().all(|it| it["rule"] != "high-use"));
    agent.ensure_no_action()?;
    job.start(Load::growing())?;
    job.wait_until_evicted()?;
    wait_until("the record", || Ok(agent.victims()? == ["batch/job"]))
}
