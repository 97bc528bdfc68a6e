//! Spark, with its driver outside the cluster.

use std::fs::{self, File};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use levee_tests::cluster::Cluster;
use levee_tests::{Load, SPARK_ANSWER, SPARK_MARK, mib};
use serde_json::json;

#[test]
fn gives_the_right_answer_when_its_executors_pod_is_evicted() -> Result<()> {
    let cluster = Cluster::new("spark")?;
    let levee = cluster.install(json!({"config": {"memory": {"reserve": "400MiB"}}}))?;
    let web = cluster.start("web", json!({}))?;
    let log = std::env::var("LEVEE_CLUSTER")? + "/spark.log";
    let (mut submit, file) = (Command::new("tests/spark/submit"), File::create(&log)?);
    let mut spark =
        submit.args(["kubernetes", "spark"]).stdout(file.try_clone()?).stderr(file).spawn()?;
    // The script has a deadline of its own.
    while cluster.shell(&format!("test -e {SPARK_MARK}")).is_err() {
        ensure!(spark.try_wait()?.is_none(), "Spark has ended: {}", fs::read_to_string(&log)?);
        let failure =
            cluster.kubectl("get pods --field-selector=status.phase=Failed --output=name")?;
        ensure!(failure.is_empty(), "{}", cluster.kubectl(&format!("logs {failure}"))?);
        sleep(Duration::from_secs(2));
    }
    let executor = cluster.pod("executor")?;

    web.run(Load::GrowUntilAvailable(mib(380)))?;
    levee.wait_for_record("evict", &executor)?;
    web.run(Load::Free)?;

    let (status, log) = (spark.wait()?, fs::read_to_string(&log)?);
    log.lines()
        .filter(|line| line.contains("Lost ") || line.contains("Not counting"))
        .for_each(|line| println!("{line}"));
    assert!(status.success() && log.contains(SPARK_ANSWER), "{log}");
    assert!(web.is_untouched()?);
    cluster.ensure_nobody_else_acted()
}
