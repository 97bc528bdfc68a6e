//! The memory line stops what eats the reserve, and nothing else.

use anyhow::Result;
use levee_tests::{Load, Node, Pages, Workload, kernel, mib, wait_until};
use nix::sys::signal::Signal;

/// How far a runaway may go. The benchmark holds the tight targets; this only has to show that the
/// line, and not the kernel or a lucky poll, stopped it.
pub const MARGIN: i64 = mib(48);
/// How far ahead of the reserve a grower is frozen in this guest.
pub const LEAD: i64 = mib(8);

/// Lets a runaway loose, and checks that it ends at the reserve: neither early nor late.
pub fn ends_at_the_reserve(node: &Node, offender: &Workload, load: Load) -> Result<()> {
    let headroom = node.headroom()? + offender.figure("memory.stat", "anon ")?;
    offender.start(load)?;
    offender.wait_until_evicted()?;

    let overshoot = offender.peak()? - headroom;
    assert!(overshoot.abs() < MARGIN, "it went {} MiB past the reserve", overshoot >> 20);
    assert_eq!(node.kernel_oom_kills()?, 0);
    Ok(())
}

fn evicts_a_runaway(pages: Pages) -> Result<Node> {
    let node = Node::guarded()?;
    let service = node.after("service", Load::bulk(mib(800)))?;

    ends_at_the_reserve(&node, &node.idle("batch/offender")?, Load::Grow(mib(4096), pages))?;

    assert!(service.is_running());
    assert_eq!(node.agent()?.victims()?, ["batch/offender"]);
    Ok(node)
}

/// Shows that the guard was awake during a scenario in which it should do nothing.
pub fn is_still_guarded(node: &Node) -> Result<()> {
    node.start("batch/latecomer", Load::Grow(mib(4096), Pages::Huge))?.wait_until_evicted()
}

#[test]
fn evicts_a_runaway_at_the_reserve_and_says_why() -> Result<()> {
    let node = evicts_a_runaway(Pages::Small)?;

    let agent = node.agent()?;
    let record = agent.wait_for_record("evict")?;
    assert_eq!(record["rule"], "reserve");
    assert_eq!(record["figures"]["pool"]["reserve_bytes"], mib(300));
    assert_eq!(record["candidates"][0]["verdict"], "chosen");
    assert!(agent.metric("levee_holds_total", &[])? >= 1.0);
    // The slope gave warning before the reserve was reached.
    assert_eq!(agent.records(&["drop-off"])?[0]["rule"], "slope");
    assert!(!agent.is_tainted()?);
    Ok(())
}

#[test]
fn evicts_a_runaway_of_huge_pages() -> Result<()> {
    let huge_faults = || kernel::figure("/proc/vmstat", "thp_fault_alloc ");
    let before = huge_faults()?;
    evicts_a_runaway(Pages::Huge)?;
    assert!(huge_faults()? > before + 100, "the load got no huge pages");
    Ok(())
}

#[test]
fn evicts_a_runaway_inside_one_populating_call() -> Result<()> {
    evicts_a_runaway(Pages::Populated).map(drop)
}

#[test]
fn the_probe_kills_a_populating_runaway_when_the_agent_cannot() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(200))?.guard("")?;
    let (agent, offender) = (node.agent()?, node.after("batch/offender", Load::Detach(1))?);
    let headroom = node.headroom()?;
    agent.signal(Signal::SIGSTOP)?;

    offender.start(Load::Grow(mib(4096), Pages::Populated))?;
    offender.wait_until_exited()?;
    agent.signal(Signal::SIGCONT)?;

    // Its other process follows.
    offender.wait_until_evicted()?;
    assert!((mib(16)..mib(32) + MARGIN).contains(&(offender.peak()? - headroom)));
    let record = agent.wait_for_record("extreme-kill")?;
    assert_eq!((&record["rule"], &record["risky"]), (&"last-resort".into(), &true.into()));
    wait_until("the taint", || agent.is_tainted())
}

#[test]
fn leaves_a_file_reader_alone_with_20_mib_of_headroom() -> Result<()> {
    let node = Node::guarded()?;
    let reader = node.idle("batch/reader")?;
    let _service = node.after("service", Load::GrowUntilAvailable(node.reserve + mib(20)))?;

    reader.run(Load::Read(node.sparse_file(mib(6144))?, 1))?;
    // Twice what the cache holds, so that every page of a second pass is a refault.
    reader.run(Load::Read(node.sparse_file(mib(640))?, 2))?;

    node.agent()?.ensure_no_action()?;
    assert!(node.agent()?.metric("levee_workload_charged_bytes_total", &[&reader.name])? > 7e9);
    reader.start(Load::growing())?;
    reader.wait_until_evicted()
}

#[test]
fn the_probe_renews_a_readers_credit_while_the_reflex_is_late() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(60))?.guard("")?;
    let reader = node.idle("batch/reader")?;
    node.agent()?.signal(Signal::SIGSTOP)?;

    reader.run(Load::Read(node.sparse_file(mib(600))?, 1))?;

    reader.start(Load::growing())?;
    reader.wait_until_held()
}

#[test]
fn evicts_a_reader_that_turns_to_allocating() -> Result<()> {
    let node = Node::guarded()?;
    let _service = node.after("service", Load::bulk(mib(1000)))?;
    let reader = node.after("batch/reader", Load::Read(node.sparse_file(mib(1100))?, 1))?;
    let usage_as_cache = reader.figure("memory.current", "")?;
    assert!(usage_as_cache > node.headroom()?, "its cache should fill memory");

    reader.start(Load::GrowWatching(mib(4096)))?;
    reader.wait_until_evicted()?;

    assert!(reader.peak()? < usage_as_cache + mib(150), "its usage should stay flat");
    assert_eq!(node.agent()?.victims()?, ["batch/reader"]);
    let available = &node.agent()?.wait_for_record("evict")?["figures"]["pool"]["available_bytes"];
    let at_the_line = node.reserve - MARGIN..=node.reserve + LEAD;
    assert!(available.as_i64().is_some_and(|it| at_the_line.contains(&it)));
    assert_eq!(node.kernel_oom_kills()?, 0);
    Ok(())
}

#[test]
fn leaves_churn_and_growth_that_stops_short_alone() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(500))?.guard("")?;
    let (churner, grower) = (node.idle("batch/churner")?, node.idle("batch/grower")?);
    // With the churner at its peak, the grower ends 100 MiB short of the reserve.
    let room = node.headroom()? - mib(100) - mib(100);

    churner.start(Load::Churn(mib(100), 4))?;
    grower.run(Load::resident(room))?;
    assert!(churner.outcome()?.is_some());
    churner.run(Load::Churn(mib(100), 3))?;

    node.agent()?.ensure_no_action()?;
    grower.start(Load::growing())?;
    grower.wait_until_evicted()
}

#[test]
fn judges_a_sparse_mapping_by_what_it_touched() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(300))?.guard("")?;
    let sparse = node.after("batch/sparse", Load::Sparse(mib(20 << 10), mib(50)))?;
    node.agent()?.ensure_no_action()?;

    ends_at_the_reserve(&node, &node.idle("batch/offender")?, Load::growing())?;

    assert!(sparse.is_running());
    Ok(())
}

#[test]
fn counts_the_hugepage_pool_as_unavailable() -> Result<()> {
    let node = Node::guarded()?;
    let pool = |pages: u32| format!("busybox sysctl vm.nr_hugepages={pages}");
    node.change(&pool(512), &pool(0))?;
    assert!(kernel::figure("/proc/meminfo", "HugePages_Total:")? >= 400);

    ends_at_the_reserve(&node, &node.idle("batch/offender")?, Load::growing())
}

#[test]
fn the_timer_notices_memory_that_is_taken_without_a_charge() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(300))?.guard("")?;
    let idler = node.after("batch/idler", Load::bulk(mib(200)))?;

    node.change("busybox sysctl vm.nr_hugepages=80", "busybox sysctl vm.nr_hugepages=0")?;

    idler.wait_until_evicted()
}

#[test]
fn evicts_before_a_shared_parents_limit_causes_an_oom_kill() -> Result<()> {
    let node = Node::new()?;
    node.cgroup("shared/batch")?;
    kernel::write(kernel::cgroup("shared/memory.max"), mib(1024))?;
    let service = node.after("shared/service", Load::bulk(mib(400)))?;
    let outsider = node.after("batch/outsider", Load::bulk(mib(400)))?;
    let node = node.guard_with("", "", "--offline shared/batch --offline batch")?;

    let offender = node.start("shared/batch/offender", Load::growing())?;
    offender.wait_until_evicted()?;

    let peak = kernel::figure(kernel::cgroup("shared/memory.peak"), "")?;
    assert!((peak - (mib(1024) - node.reserve)).abs() < MARGIN, "the parent peaked at {peak}");
    assert!(service.is_running() && outsider.is_running());
    assert_eq!(node.agent()?.wait_for_record("evict")?["figures"]["pool"]["name"], "/shared");
    assert_eq!(node.kernel_oom_kills()?, 0);
    Ok(())
}
