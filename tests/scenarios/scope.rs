//! A cgroup as the node, as for a sidecar.

use anyhow::Result;
use levee_tests::{Agent, Load, Node, Outcome, kernel, levee, mib, try_levee, wait_until};
use nix::sys::signal::Signal;

/// The scope `pod` has 600 MiB and 1.5 cores, and the reserve takes 300 MiB of that.
fn scoped() -> Result<Node> {
    let node = Node::new()?;
    node.cgroup("pod/batch")?;
    kernel::write(kernel::cgroup("pod/memory.max"), mib(600))?;
    kernel::write(kernel::cgroup("pod/cpu.max"), "150000 100000")?;
    node.guard_with("", "capacity.period = '1s'", "--scope pod --offline batch")
}

fn wait_for_size(node: &Node, millicores: i64, memory: i64) -> Result<()> {
    wait_until("the node's size", || {
        let size = &node.agent()?.status()?["capacity"]["physical"];
        Ok(size["cpu_millicores"] == millicores && size["memory_bytes"] == memory)
    })
}

#[test]
fn its_limits_are_the_node_and_nothing_outside_it_is_touched() -> Result<()> {
    let node = scoped()?;
    wait_for_size(&node, 1500, mib(600))?;
    let service = node.after("pod/service", Load::resident(mib(50)))?;
    // The same name outside the scope, and far more than the scope's headroom.
    let outsider = node.after("batch/job", Load::bulk(mib(700)))?;
    let limited = node.idle("limited")?;
    limited.set("memory.max", mib(20))?;
    limited.start(Load::growing())?;
    limited.wait_until_exited()?;
    node.agent()?.ensure_no_action()?;
    assert_eq!(node.agent()?.records(&["kernel-oom"])?.len(), 0);

    let runaway = node.start("pod/batch/job", Load::growing())?;
    runaway.wait_until_evicted()?;

    assert!((mib(200)..mib(280)).contains(&runaway.peak()?), "{}", runaway.peak()?);
    assert!(service.is_running() && outsider.is_running());
    let idle = |path: &str| kernel::read(kernel::cgroup(path).join("cpu.idle"));
    wait_until("idle priority", || Ok(idle("pod/batch")? == "1"))?;
    assert_eq!([idle("batch")?, idle("pod")?], ["0", "0"]);

    let flags = "--scope pod --state-dir /tmp/second --listen 127.0.0.1:0";
    let second = Outcome::of(&mut Agent::command("", "", flags)?)?;
    assert!(second.errors.contains("already guarding this scope"), "{}", second.errors);
    node.agent()?.end(Signal::SIGKILL)?;
    levee("reset")?;
    assert_eq!(idle("pod/batch")?, "0");
    Ok(())
}

#[test]
fn the_hosts_allowance_shrinks_the_node_and_lasts_through_a_restart() -> Result<()> {
    let node = scoped()?;
    let large = node.after("pod/batch/large", Load::resident(mib(180)))?;
    let small = node.after("pod/batch/small", Load::resident(mib(40)))?;

    levee("allow --cpu 500m --memory 400MiB")?;

    large.wait_until_evicted()?;
    assert!(small.is_running());
    let node = node.guard_with("", "capacity.period = '1s'", "--scope pod --offline batch")?;
    wait_for_size(&node, 500, mib(400))?;
    levee("allow")?;
    wait_for_size(&node, 1500, mib(600))?;

    let _node = node.guard("")?;
    assert!(try_levee("allow --cpu 1")?.errors.contains("guards the whole host"));
    Ok(())
}
