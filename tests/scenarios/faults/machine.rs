//! A clock that jumps, a CPU that goes, and a node that is in trouble before the agent starts.

use anyhow::Result;
use levee_tests::{Load, Node, Task, kernel, levee, mib, run, wait_until};

use super::still_holds_the_line;
use crate::lifecycle::tight_node;

#[test]
fn a_jump_of_the_clock_neither_ends_a_taint_nor_delays_anything() -> Result<()> {
    let node = tight_node()?.guard("taints.oom.clear_after = '1h'")?;
    let (agent, now) = (node.agent()?, run("busybox date +%s")?.trim().parse::<i64>()?);
    // Nothing offline is left to end, so this taints the node.
    let service = node.after("service", Load::bulk(mib(300)))?;
    agent.wait_for_taint("oom", true)?;
    service.run(Load::Free)?;

    for days in [400, -400] {
        let set = |seconds| format!("busybox date -s @{seconds}");
        node.change(&set(now + days * 86_400), &set(now))?;
        agent.watch_for(2)?;
        assert!(agent.is_tainted()?);
        still_holds_the_line(&node)?;
    }

    assert_eq!(agent.victims()?.len(), 2);
    assert!(levee("status")?.contains("oom"));
    Ok(())
}

#[test]
fn a_cpu_goes_offline_and_comes_back() -> Result<()> {
    let node = tight_node()?.guard("")?;
    for online in [0, 1] {
        kernel::write("/sys/devices/system/cpu/cpu1/online", online)?;

        still_holds_the_line(&node)?;

        let cores = || {
            Ok::<_, anyhow::Error>(
                node.agent()?.status()?["capacity"]["physical"]["cpu_millicores"].as_i64(),
            )
        };
        wait_until("the node's new size", || Ok(cores()? == Some(1000 + 1000 * online)))?;
    }
    Ok(())
}

#[test]
fn it_starts_on_a_thrashing_node_and_relieves_it() -> Result<()> {
    let node = Node::new()?;
    let (service, bystanders) = (node.idle("service")?, node.bystanders(1, mib(10))?);
    let hog = node.after("batch/hog", Load::GrowUntilAvailable(mib(80)))?;
    service.run(Load::Repeat(Task::Scan(node.sparse_file(mib(300))?), 2, 0))?;
    let refaults = || service.figure("memory.stat", "workingset_refault_file ");
    wait_until("thrashing", || Ok(refaults()? > 20_000))?;

    let node = node.guard("")?;

    hog.wait_until_evicted()?;
    assert_eq!(node.agent()?.victims()?, ["batch/hog"]);
    wait_until(
        "relief",
        || Ok(service.rate("memory.stat", "workingset_refault_file ", 1)? == 0.0),
    )?;
    assert!(bystanders[0].is_running() && node.kernel_oom_kills()? == 0);
    Ok(())
}
