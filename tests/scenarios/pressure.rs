//! Stalls and kernel OOM kills: which of them are a shortage, and the taint that follows.

use anyhow::Result;
use levee_tests::{Load, Node, Pages, kernel, levee, mib, run, wait_until};
use nix::sys::signal::Signal;

use crate::line::is_still_guarded;

const LRU_GEN: &str = "/sys/kernel/mm/lru_gen/enabled";

#[test]
fn ignores_a_service_that_thrashes_and_dies_at_its_own_limit() -> Result<()> {
    let node = Node::new()?.guard("memory.stall.above = '2%'")?;
    let (agent, job, service) = (node.agent()?, node.idle("batch/job")?, node.idle("service")?);
    service.set("memory.max", mib(32))?;

    service.start(Load::Read(node.sparse_file(mib(100))?, u32::MAX))?;
    for _ in 0..4 {
        job.run(Load::resident(mib(40)))?;
        agent.settle()?;
    }
    let stalled = || agent.metric("levee_workload_stalled_seconds_total", &["service"]);
    wait_until("the service to have stalled", || Ok(stalled()? > 0.3))?;
    let second = node.start("service", Load::growing())?;
    second.wait_until_exited()?;

    assert_eq!(agent.wait_for_record("kernel-oom")?["workload"], "service");
    agent.ensure_no_action()?;
    assert!(job.is_running() && !agent.is_tainted()?);
    Ok(())
}

fn acted_with_swap_left(node: &Node) -> Result<()> {
    assert!(kernel::figure("/proc/meminfo", "SwapFree:")? << 10 > mib(1024));
    assert_eq!(node.agent()?.victims()?, ["batch/offender"]);
    assert_eq!(node.kernel_oom_kills()?, 0);
    Ok(())
}

#[test]
fn evicts_at_the_reserve_however_much_zram_is_left() -> Result<()> {
    let node = Node::new()?;
    node.swap_to_zram()?;
    let node = node.guard("")?;
    let service = node.after("service", Load::bulk(mib(1000)))?;

    node.start("batch/offender", Load::growing())?.wait_until_evicted()?;

    assert_eq!(service.figure("memory.swap.current", "")?, 0);
    acted_with_swap_left(&node)
}

#[test]
fn evicts_a_grower_that_pushes_a_service_into_swap() -> Result<()> {
    let node = Node::new()?;
    run("fallocate --length 3G /scratch/swap")?;
    node.swap_to("/scratch/swap")?;
    // The multi-generational LRU would take the protected cache below and swap nothing.
    kernel::write("/tmp/lru_gen", kernel::read(LRU_GEN)?)?;
    node.at_end(&format!("busybox dd if=/tmp/lru_gen of={LRU_GEN}"));
    kernel::write(LRU_GEN, "n")?;
    // Active cache that the kernel keeps in preference to anonymous memory. It counts as available, so
    // the reserve is never reached and only the stalls tell of the shortage.
    let cache = node.idle("cache")?;
    cache.set("memory.low", mib(1000))?;
    cache.run(Load::Read(node.sparse_file(mib(900))?, 3))?;
    let bystander = node.after("batch/bystander", Load::resident(mib(30)))?;
    let service = node.after("service", Load::resident(mib(400)))?;
    let node = node.guard("")?;
    service.start(Load::Sweep)?;

    let offender = node.idle("batch/offender")?;
    // So that it is the service's pages that go.
    offender.set("memory.swap.max", 0)?;
    offender.run(Load::bulk(mib(450)))?;
    offender.start(Load::Creep(mib(30)))?;
    offender.wait_until_evicted()?;

    let record = node.agent()?.wait_for_record("evict")?;
    assert_eq!(
        (&record["rule"], &record["figures"]["stalled_workload"]),
        (&"stall".into(), &"service".into())
    );
    assert!(service.is_running() && bystander.is_running());
    node.agent()?.ensure_replays("evict")?;
    acted_with_swap_left(&node)
}

/// An online process takes all memory, which Levee may not prevent.
fn run_the_node_out_of_memory(node: &Node) -> Result<()> {
    // The kernel stops waiting for its victim before the victim's memory is back. If an allocation
    // fails just then and there is nothing else that it may kill, it panics.
    let spare = |_| node.after("service", Load::bulk(mib(64)));
    let _spares = (0..3).map(spare).collect::<Result<Vec<_>>>()?;
    node.start("service", Load::Grow(mib(4096), Pages::Huge))?.wait_until_exited()?;
    assert!(node.kernel_oom_kills()? > 0);
    node.agent()?.wait_for_record("kernel-oom")?;
    wait_until("the taint", || node.agent()?.is_tainted())
}

#[test]
fn a_node_oom_sets_a_taint_that_outlasts_a_restart_and_clears_by_its_rule() -> Result<()> {
    let node = Node::new()?.guard("taints.oom.clear_after = '1h'")?;
    run_the_node_out_of_memory(&node)?;
    let record = node.agent()?.wait_for_record("kernel-oom")?;
    assert_eq!(record["workload"], "service");
    assert!(record["summary"].as_str().is_some_and(|text| text.contains("node was out of memory")));
    node.agent()?.wait_for_record("taint")?;
    node.agent()?.end(Signal::SIGKILL)?;

    let ballast = node.after("service", Load::bulk(mib(500)))?;
    let node = node.guard("[taints.oom]\nclear_after = '1s'\nclear_below = '30%'")?;
    let agent = node.agent()?;
    assert!(agent.is_tainted()?);
    agent.watch_for(2)?;
    assert!(agent.is_tainted()?, "memory use is still above the threshold");

    ballast.run(Load::Free)?;
    wait_until("the taint to clear", || Ok(!agent.is_tainted()?))?;
    agent.wait_for_record("untaint").map(drop)
}

#[test]
fn without_the_oom_probe_only_a_node_oom_taints_and_reset_all_clears_it() -> Result<()> {
    let node = Node::new()?.guard("probes.oom = 'off'")?;
    let (agent, limited) = (node.agent()?, node.idle("limited")?);
    limited.set("memory.max", mib(32))?;
    agent.settle()?;
    limited.start(Load::growing())?;
    agent.wait_for_record("kernel-oom")?;
    agent.settle()?;
    assert!(!agent.is_tainted()?);

    run_the_node_out_of_memory(&node)?;

    levee("reset")?;
    assert!(agent.is_tainted()?);
    agent.settle()?;
    levee("reset --all")?;
    assert!(!agent.is_tainted()?);
    Ok(())
}

#[test]
fn an_oom_kill_at_a_shared_limit_taints() -> Result<()> {
    let node = Node::new()?;
    node.cgroup("shared/batch")?;
    kernel::write(kernel::cgroup("shared/memory.max"), mib(150))?;
    let service = node.idle("shared/service")?;
    let node = node.guard_with("", "", "--offline shared/batch")?;

    service.start(Load::growing())?;

    let summary = node.agent()?.wait_for_record("kernel-oom")?["summary"].to_string();
    assert!(summary.contains("the shared limit of shared ran out"), "{summary}");
    wait_until("the taint", || node.agent()?.is_tainted())
}

#[test]
fn a_limit_that_only_offline_work_is_under_is_no_shortage() -> Result<()> {
    let node = Node::new()?;
    kernel::write(kernel::cgroup("batch/memory.max"), mib(200))?;
    let node = node.guard("")?;

    let job = node.after("batch/job", Load::resident(mib(180)))?;

    node.agent()?.ensure_no_action()?;
    assert!(job.is_running());
    kernel::write(kernel::cgroup("batch/memory.max"), "max")?;
    is_still_guarded(&node)
}
