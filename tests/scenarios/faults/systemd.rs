//! The unit that ships, under real systemd.

use std::fs;

use anyhow::Result;
use levee_tests::{
    Load, Node, PROGRAMS, levee, levee_json, mib, run, unless_unguarded, wait_until,
};
use nix::sys::signal::Signal;

use crate::cpu::BEYOND_IDLE;
use crate::lifecycle::tight_node;
use crate::line::MARGIN;
use crate::systemd::property;

/// Without starting it.
pub fn install(node: &Node) -> Result<()> {
    let unit = include_str!("../../../deploy/systemd/levee.service");
    fs::write("/etc/systemd/system/levee.service", unit)?;
    fs::create_dir_all("/etc/levee")?;
    node.change(
        &format!("busybox ln -s {PROGRAMS}/levee /usr/bin"),
        "busybox rm -r /usr/bin/levee /etc/levee",
    )
}

#[test]
fn a_unit_that_cannot_start_leaves_the_running_agents_throttles_alone() -> Result<()> {
    let node = Node::new()?;
    install(&node)?;
    run("systemctl daemon-reload")?;
    let node = node.guard_with(
        "",
        &format!("cpu = {{ pool = false, ease_every = '10m' }}\n{BEYOND_IDLE}"),
        "",
    )?;
    let (service, job) = (node.idle("service")?, node.idle("jobs/job")?);
    job.start(Load::Spin(0, 600_000))?;
    service.start(Load::Spin(0, 600_000))?;
    wait_until("a quota", || job.has_quota())?;
    service.signal(Signal::SIGSTOP)?;

    node.change("systemctl start --no-block levee", "systemctl stop levee")?;

    wait_until("two failed starts", || Ok(property("levee", "NRestarts")?.parse::<u32>()? >= 2))?;
    assert!(job.has_quota()?);
    Ok(())
}

#[test]
fn the_kernel_holds_the_line_for_a_stopped_agent_until_the_watchdog_replaces_it() -> Result<()> {
    let node = tight_node()?;
    install(&node)?;
    let config =
        format!("memory.reserve = '{}B'\n[[host.offline]]\nchildren_of = 'batch'", node.reserve);
    fs::write("/etc/levee/levee.toml", unless_unguarded(&config))?;
    node.change("systemctl start levee", "systemctl stop levee")?;
    let status = levee_json("status")?;
    assert_eq!(status["warnings"], serde_json::json!([]), "the unit's capabilities should do");
    let (service, offender) = (node.idle("service")?, node.idle("batch/offender")?);
    let headroom = node.headroom()?;

    run(&format!("busybox kill -STOP {}", status["pid"]))?;
    offender.start(Load::resident(mib(500)))?;

    offender.wait_until_held()?;
    assert!((offender.usage()? - headroom).abs() < MARGIN);
    offender.wait_until_evicted()?;
    wait_until("the new agent", || Ok(property("levee", "ActiveState")? == "active"))?;
    assert_eq!(property("levee", "NRestarts")?, "1");
    assert!(levee("audit")?.contains("resumed 1 process"));
    assert!(service.is_running() && node.kernel_oom_kills()? == 0);
    Ok(())
}
