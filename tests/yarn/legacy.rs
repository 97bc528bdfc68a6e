//! Hadoop 3.3.6 behind TLS and Kerberos, on a kernel with cgroup v1.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use levee_tests::hadoop::{
    Application, BRISK, CONFIGURED, LEAST, PREEMPTED, STEADY, YarnNode, order,
};
use levee_tests::{Load, PROGRAMS, kernel, levee, mib, run, wait_until};
use nix::sys::signal::Signal;

/// The one on standby comes first.
const MANAGERS: &str =
    "yarn.resource_managers = ['https://192.0.2.1:9090', 'https://192.0.2.1:8090']\n";
const TRUST: &str = "yarn.ca_file = '/etc/hadoop.pem'\n";
const KEYTAB: &str = "yarn.keytab = '/etc/levee.keytab'\n";

fn secure_node() -> Result<YarnNode> {
    let node = YarnNode::new()?;
    if !Path::new("/etc/levee.keytab").exists() {
        run(&format!("{PROGRAMS}/node.sh kdc"))?;
        fs::write("/etc/hadoop.pem", order("certificate")?.as_str().context("no certificate")?)?;
    }
    Ok(node)
}

#[test]
fn the_node_is_resized_only_with_a_ticket_and_a_trusted_certificate() -> Result<()> {
    let mut node = secure_node()?;
    node.guard(mib(4096), &format!("{MANAGERS}{TRUST}{BRISK}"))?;
    node.wait_for_warning("no Kerberos ticket for HTTP/192.0.2.1")?;
    run(
        "openssl req -x509 -newkey ed25519 -noenc -subj /CN=other -keyout /tmp/key -out /tmp/other.pem",
    )?;
    node.guard(mib(4096), &format!("{MANAGERS}{KEYTAB}{BRISK}yarn.ca_file = '/tmp/other.pem'"))?;
    node.wait_for_warning("invalid peer certificate")?;
    assert_eq!(node.size()?, Some(CONFIGURED));

    node.guard(mib(4096), &format!("{MANAGERS}{TRUST}{KEYTAB}{BRISK}"))?;
    node.wait_for_size(node.ceiling()?)?;
    levee("taint oom")?;
    node.wait_for_size(LEAST)?;
    wait_until("the attribute", || Ok(order("node")?["attributes"]["taint-oom"] == "true"))?;

    node.agent()?.end(Signal::SIGTERM)?;
    levee("reset --all")?;
    assert_eq!(node.size()?, Some(CONFIGURED));
    Ok(())
}

#[test]
fn a_runaway_is_held_and_preempted_beside_a_larger_container_of_a_protected_queue() -> Result<()> {
    let mut node = secure_node()?;
    let (gold, job) = (Application::submit("gold", 0)?, Application::submit("default", 0)?);
    let valued = gold.task()?;
    valued.run(Load::bulk(mib(400)))?;
    let protect = "protect.queue = [{ name = 'root.gold' }]";
    node.guard(mib(200), &format!("{MANAGERS}{TRUST}{KEYTAB}{STEADY}{protect}"))?;
    let runaway = job.task()?;
    assert_eq!(node.traits(&job.master)?["protected"], true);
    assert_eq!(
        (node.traits(&valued)?["queue"].clone(), node.traits(&runaway)?["protected"].clone()),
        ("gold".into(), false.into())
    );
    let idle = || kernel::read(kernel::cgroup("cpu,cpuacct/hadoop-yarn/cpu.idle"));
    wait_until("idle priority", || Ok(idle()? == "1"))?;

    runaway.start(Load::growing())?;

    assert_eq!(job.end_of(&runaway)?.0, PREEMPTED);
    let agent = node.agent()?;
    assert_eq!((agent.victims()?, node.kernel_oom_kills()?), (vec![runaway.name()], 0));
    assert!(agent.metric("levee_holds_total", &[])? > 0.0);
    assert!(valued.is_running() && job.master.is_running());
    agent.end(Signal::SIGTERM)?;
    assert_eq!(idle()?, "0");
    Ok(())
}

#[test]
fn the_application_that_fills_a_local_directory_is_killed() -> Result<()> {
    let mut node = secure_node()?;
    node.guard(mib(4096), &format!("{MANAGERS}{TRUST}{KEYTAB}{STEADY}scratch.scan_every = '1s'"))?;
    crate::eviction::fill_the_disk(&node)
}
