//! A first look at a cluster.

use anyhow::Result;
use levee_tests::cluster::{Cluster, offline, tool, until};
use levee_tests::{Load, mib};
use serde_json::json;

#[test]
fn reports_a_victim_but_changes_nothing_and_leaves_nothing() -> Result<()> {
    let cluster = Cluster::new("dry")?;
    tool("helm", "uninstall levee --namespace=kube-system --ignore-not-found", "")?;
    let writes = cluster.agents_writes()?;
    let levee =
        cluster.install(json!({"dryRun": true, "config": {"memory": {"reserve": "1400Mi"}}}))?;
    let job = cluster.start("job", offline(json!({})))?;

    job.run(Load::bulk(mib(400)))?;

    until("a would-be victim", || {
        Ok(levee.command("audit")?.contains("would have evicted dry/job"))
    })?;
    assert!(job.is_untouched()? && job.read("cpu.idle")? == "0");
    assert_eq!(cluster.agents_writes()?, writes);
    levee.uninstall()?;
    assert_eq!(cluster.shell("ls -d /run/levee* /var/lib/levee* 2>/dev/null; true")?, "");
    Ok(())
}
