//! The other cgroup driver, with a kubelet that evicts at 600 MiB, far above Levee's reserve.

use anyhow::Result;
use levee_tests::cluster::{Cluster, offline};
use levee_tests::{Load, mib};
use serde_json::json;

#[test]
fn k4_finds_pods_under_this_driver_and_acts_before_the_kubelets_threshold() -> Result<()> {
    let cluster = Cluster::new("threshold")?;
    let levee = cluster.install(json!({}))?;
    let guaranteed = json!({"resources": {"limits": {"cpu": "500m", "memory": "1Gi"}}});
    cluster.submit("web", json!({}))?;
    let (job, web) = (cluster.start("job", offline(guaranteed))?, cluster.pod("web")?);
    assert!(job.cgroup()?.starts_with("/sys/fs/cgroup/kubepods/pod"));
    web.run(Load::bulk(mib(400)))?;

    // Slowly enough for the kubelet, which looks every ten seconds.
    job.start(Load::Creep(mib(20)))?;

    let record = levee.wait_for_record("evict", &job)?;
    let pool = &record["figures"]["pool"];
    assert_eq!(
        (&pool["name"], &pool["reserve_bytes"]),
        (&json!("kubelet:node"), &json!(mib(600 + 128)))
    );
    job.wait_until_gone()?;
    assert!(web.is_untouched()?);
    cluster.ensure_nobody_else_acted()?;
    crate::eviction::ensure_no_shim_is_left(&cluster)
}
