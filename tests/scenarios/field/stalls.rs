//! Stalls that are no shortage, on a node that reclaims while a job grows.

use anyhow::Result;
use levee_tests::{Load, Node, Task, Workload, kernel, mib};

/// Levee must leave the reader's cache to the kernel, or the node would not be reclaiming.
const CONFIG: &str = "cache.mode = 'off'\nmemory.reclaim_cache = false\nmemory.stall = { above = '2%', lasting = '2s' }";

/// Keeps the node reclaiming, as on any server with a full page cache, while a job grows.
fn is_spared(node: &Node, stalling: &Workload) -> Result<()> {
    let agent = node.agent()?;
    let _ballast = node.after("ballast", Load::bulk(mib(900)))?;
    let reader = node.after("batch/reader", Load::Read(node.sparse_file(mib(900))?, 1))?;
    reader.run(Load::Repeat(Task::Scan(node.sparse_file_named("stream", mib(6144))?), 1, 20))?;
    let stalled = || agent.metric("levee_workload_stalled_seconds_total", &[&stalling.name]);
    let (before, scanned) = (stalled()?, kernel::figure("/proc/vmstat", "pgscan_kswapd ")?);

    let job = node.start("batch/job", Load::Creep(mib(10)))?;

    agent.watch_for(12)?;
    println!("it stalled for {} s", stalled()? - before);
    assert!(stalled()? - before > 12.0 * 0.02, "the service should have stalled");
    assert!(kernel::figure("/proc/vmstat", "pgscan_kswapd ")? > scanned);
    assert!(agent.victims()?.is_empty() && job.is_running());
    Ok(())
}

#[test]
fn a_service_that_thrashes_at_its_slices_limit_evicts_nothing() -> Result<()> {
    let node = Node::new()?;
    let service = node.idle("db.slice/db")?;
    kernel::write(kernel::cgroup("db.slice/memory.max"), mib(32))?;
    service.start(Load::Read(node.sparse_file_named("data", mib(100))?, u32::MAX))?;

    is_spared(&node.guard(CONFIG)?, &service)
}
