//! Capacity plans, and CPU capacity under a scheduler that ignores vcores.

use anyhow::Result;
use levee_tests::hadoop::{Application, CONFIGURED, MANAGERS, YarnNode};
use levee_tests::{expect, mib, wait_until};

/// The scheduler's maximum allocation in `yarn-site.xml`.
const LARGEST_MB: i64 = 768;
/// Keeps the node at its configured size, apart from plans.
const LEVEL: &str =
    "capacity.period = '1s'\ncapacity.interval = '1h'\ncapacity.change_ratio = '3%'\n";

fn guard(node: &mut YarnNode, capacity: &str) -> Result<()> {
    node.guard(mib(4096), &format!("{MANAGERS}{LEVEL}{capacity}"))
}

#[test]
fn a_request_larger_than_a_plans_cap_waits_and_is_granted_afterwards() -> Result<()> {
    let mut node = YarnNode::new()?;
    let job = Application::submit("default", 0)?;
    let plan = "capacity.plan = [{ time_zone = 'UTC', cpu = '0 cores', memory = '0 GiB' }]\n\
                taints.low_resource.mode = 'enforce'";
    guard(&mut node, plan)?;
    node.agent()?.wait_for_taint("low-resource", true)?;
    node.wait_for_size((LARGEST_MB, 1))?;

    job.ask_for(LARGEST_MB)?;

    for _ in 0..5 {
        node.agent()?.settle()?;
        // A heartbeat that YARN rejects is an error here.
        expect!(job.started()?.is_empty(), "the container did not wait");
    }
    levee_tests::levee("reset --all")?;
    guard(&mut node, "")?;
    wait_until("the container that had to wait", || Ok(job.started()?.len() == 1))
}

#[test]
fn fewer_containers_arrive_when_only_cpu_capacity_falls() -> Result<()> {
    let mut node = YarnNode::new()?;
    let job = Application::submit("default", 0)?;
    // The guest has two cores, so this is one.
    guard(&mut node, "capacity.cpu.ceiling = 0.5")?;
    node.wait_for_size((CONFIGURED.0 / 2, 1))?;

    (0..3).try_for_each(|_| job.ask())?;

    wait_until("the one container that fits", || Ok(job.started()?.len() == 1))?;
    for _ in 0..5 {
        node.agent()?.settle()?;
        assert_eq!(job.started()?.len(), 1);
    }
    Ok(())
}
