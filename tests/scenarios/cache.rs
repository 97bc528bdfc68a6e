//! An offline reader and an online service's hot files.

use anyhow::Result;
use levee_tests::{Load, Node, Task, Workload, mib, wait_until};

fn refaults(service: &Workload, seconds: u64) -> Result<f64> {
    service.rate("memory.stat", "workingset_refault_file ", seconds)
}

#[test]
fn m15_caps_a_reader_that_pushes_hot_files_out() -> Result<()> {
    let node = Node::new()?.guard("cache.lift_after = '3s'")?;
    let (agent, service) = (node.agent()?, node.after("service", Load::bulk(mib(1100)))?);
    let hot = node.sparse_file_named("hot", mib(300))?;
    service.run(Load::Read(hot.clone(), 1))?;
    service.run(Load::Repeat(Task::Scan(hot), 1, 10))?;

    let reader =
        node.after("batch/reader", Load::Repeat(Task::Scan(node.sparse_file(mib(6144))?), 1, 0))?;

    wait_until("a cap", || Ok(reader.get("memory.high")? != "max"))?;
    wait_until("the refaults to stop", || Ok(refaults(&service, 4)? == 0.0))?;
    assert!(reader.rate("memory.stat", "pgsteal ", 1)? > 0.0, "the reader has stalled");
    reader.run(Load::Rest)?;
    wait_until("the cap to be lifted", || Ok(reader.get("memory.high")? == "max"))?;
    assert!(agent.victims()?.is_empty());
    Ok(())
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
