//! An offline reader and an online service's hot files.

use anyhow::Result;
use levee_tests::{Load, Node, Task, Workload, mib, wait_until};

fn refaults(service: &Workload, seconds: u64) -> Result<f64> {
    service.rate("memory.stat", "workingset_refault_file ", seconds)
}

/// A service with 300 MiB of hot files, and little memory free, beside an endless reader.
fn service_and_reader(node: &Node) -> Result<(Workload, Workload)> {
    let service = node.after("service", Load::bulk(mib(1000)))?;
    let hot = node.sparse_file_named("hot", mib(300))?;
    service.run(Load::Read(hot.clone(), 1))?;
    service.run(Load::Repeat(Task::Scan(hot), 1, 10))?;
    let stream = Task::Scan(node.sparse_file(mib(6144))?);
    Ok((service, node.after("batch/reader", Load::Repeat(stream, 1, 2))?))
}

#[test]
fn caps_a_stream_before_hot_files_are_lost() -> Result<()> {
    let node = Node::guarded()?;

    let (service, reader) = service_and_reader(&node)?;

    wait_until("the reader to pass memory", || Ok(reader.run(Load::Rounds)? > 1200))?;
    assert!(service.figure("memory.stat", "workingset_refault_file ")? * 4096 < mib(30));
    assert_eq!(node.agent()?.throttled()?, ["batch/reader"]);
    Ok(())
}

#[test]
fn caps_a_reader_that_pushes_hot_files_out() -> Result<()> {
    let node = Node::new()?.guard("cache = { look_ahead = '0s', lift_after = '3s' }")?;

    let (agent, (service, reader)) = (node.agent()?, service_and_reader(&node)?);

    wait_until("a cap", || Ok(reader.get("memory.high")? != "max"))?;
    wait_until("the refaults to stop", || Ok(refaults(&service, 4)? == 0.0))?;
    assert!(reader.rate("memory.stat", "pgsteal ", 1)? > 0.0, "the reader has stalled");
    reader.run(Load::Rest)?;
    wait_until("the cap to be lifted", || Ok(reader.get("memory.high")? == "max"))?;
    assert!(agent.victims()?.is_empty());
    node.agent()?.ensure_replays("throttle")
}

#[test]
fn refaults_at_a_services_own_limit_are_not_blamed_on_a_reader() -> Result<()> {
    let node = Node::new()?;
    let service = node.idle("service")?;
    service.set("memory.max", mib(32))?;
    service.run(Load::Repeat(Task::Scan(node.sparse_file_named("hot", mib(40))?), 1, 10))?;
    let node = node.guard("")?;

    let reader =
        node.after("batch/reader", Load::Repeat(Task::Scan(node.sparse_file(mib(6144))?), 1, 0))?;

    wait_until("the reader's cache", || Ok(reader.figure("memory.current", "")? > mib(400)))?;
    assert!(refaults(&service, 3)? > 1000.0);
    node.agent()?.ensure_no_action()?;
    crate::line::is_still_guarded(&node)
}
