//! The unit that ships, under real systemd.

use std::fs;

use anyhow::Result;
use levee_tests::{Load, PROGRAMS, levee, mib, run, unless_unguarded, wait_until};
use serde_json::Value;

use crate::lifecycle::tight_node;
use crate::line::MARGIN;
use crate::systemd::property;

#[test]
fn the_kernel_holds_the_line_for_a_stopped_agent_until_the_watchdog_replaces_it() -> Result<()> {
    let node = tight_node()?;
    let unit = include_str!("../../../deploy/systemd/levee.service");
    fs::write("/etc/systemd/system/levee.service", unit)?;
    fs::create_dir_all("/etc/levee")?;
    let config =
        format!("memory.reserve = '{}B'\n[[host.offline]]\nchildren_of = 'batch'", node.reserve);
    fs::write("/etc/levee/levee.toml", unless_unguarded(&config))?;
    node.change(
        &format!("busybox ln -s {PROGRAMS}/levee /usr/bin"),
        "busybox rm -r /usr/bin/levee /etc/levee",
    )?;
    node.change("systemctl start levee", "systemctl stop levee")?;
    let status: Value = serde_json::from_str(&levee("status --json")?)?;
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
