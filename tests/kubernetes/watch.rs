//! A connection to the API server that dies without a reset.

use std::time::{Duration, Instant};

use anyhow::Result;
use levee_tests::cluster::{Cluster, offline, until};
use levee_tests::expect;
use serde_json::json;

#[test]
fn dropped_packets_are_reported_within_a_minute_and_the_pod_is_found_afterwards() -> Result<()> {
    let cluster = Cluster::new("watch")?;
    let levee = cluster.install(json!({}))?;
    let is_reported =
        || Ok(levee.status()?["warnings"].to_string().contains("cannot follow the pods"));
    // A watch that merely has nothing to say is no fault.
    levee.watch_for(50)?;
    assert_eq!(levee.status()?["warnings"], json!([]));
    assert!(!levee.kubectl("logs daemonset/levee")?.contains("cannot follow"));
    let port = cluster.shell(&format!(
        "index=$(cat /proc/{}/root/sys/class/net/eth0/iflink); basename $(dirname $(grep -lx $index /sys/class/net/*/ifindex))",
        levee.pid()?
    ))?;

    cluster.shell(&format!("ip link set {port} nomaster"))?;
    let began = Instant::now();
    cluster.submit("job", offline(json!({})))?;

    let noticed = until("a warning", is_reported).map(|()| began.elapsed());
    cluster.shell(&format!("ip link set {port} master cni0"))?;
    let noticed = noticed?;
    expect!(noticed < Duration::from_secs(60), "it took {noticed:?}");
    assert!(levee.is_offline(&cluster.pod("job")?)?);
    until("the warning to go", || Ok(!is_reported()?))
}
