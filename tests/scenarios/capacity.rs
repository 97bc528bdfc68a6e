//! What the node offers, and the LowResource taint.

use anyhow::Result;
use levee_tests::{Load, Node, levee, mib, wait_until};
use nix::sys::signal::Signal;

const QUICK: &str =
    "[capacity]\nperiod = '1s'\ninterval = '0s'\nwindow = '3s'\nchange_ratio = '40%'\n";

fn wait_for_cores(node: &Node, is_right: impl Fn(f64) -> bool) -> Result<()> {
    let cores = || node.agent()?.try_metric("levee_capacity_cores", &[]);
    wait_until("the capacity", || Ok(cores()?.is_some_and(&is_right)))
}

#[test]
fn the_ratio_model_rises_to_its_ceiling_lasts_through_a_restart_and_drops_to_its_floor()
-> Result<()> {
    let ratio = format!("{QUICK}model = 'ratio'");
    let node = Node::new()?.guard(&ratio)?;
    let job = node.after("batch/job", Load::bulk(mib(100)))?;
    wait_for_cores(&node, |cores| cores == 4.0)?;
    let total = node.agent()?.metric("levee_memory_total_bytes", &[])?;
    assert_eq!(node.agent()?.metric("levee_capacity_bytes", &[])?, total * 1.5);
    // A third of what is offered is overcommit, and so a third of the use is gain.
    wait_until("the gain", || {
        let gain = node.agent()?.metric("levee_gain_bytes", &[])?;
        Ok((gain * 3.0 / mib(100) as f64 - 1.0).abs() < 0.1)
    })?;

    node.agent()?.end(Signal::SIGTERM)?;
    let node = node.guard(&ratio.replace("'0s'", "'1h'"))?;
    wait_for_cores(&node, |cores| cores == 4.0)?;
    job.run(Load::spinners(4))?;

    wait_for_cores(&node, |cores| cores == 2.0)?;
    assert_eq!(node.agent()?.metric("levee_capacity_verdict", &["cpu", "drop-off"])?, 1.0);
    assert_eq!(node.agent()?.metric("levee_capacity_bytes", &[])?, total * 1.5);
    node.agent()?.ensure_no_action()
}

#[test]
fn the_reclaimed_model_follows_online_use_and_a_plan_can_leave_too_little() -> Result<()> {
    let config = format!("taints.low_resource = {{ lasting = '1s', clear_after = '1s' }}\n{QUICK}");
    let node = Node::new()?.guard(&config)?;
    let agent = node.agent()?;
    wait_for_cores(&node, |cores| cores > 1.2)?;
    let memory = agent.metric("levee_capacity_bytes", &[])?;

    let service = node.after("service", Load::bulk(mib(400)))?;
    service.run(Load::spinners(1))?;

    wait_for_cores(&node, |cores| cores < 1.0)?;
    wait_until("less memory", || {
        Ok(agent.metric("levee_capacity_bytes", &[])? < memory - mib(350) as f64)
    })?;
    service.run(Load::Rest)?;
    let plan = "[[capacity.plan]]\nname = 'launch'\ntime_zone = 'Asia/Shanghai'\ncpu = '100m'";
    agent.reload(&format!("{config}{plan}"))?;
    agent.wait_for_taint("low-resource", true)?;
    assert!(levee("status")?.contains("may be given 0.1 cores"));
    agent.reload(&config)?;
    agent.wait_for_taint("low-resource", false)
}
