//! Spark.

use std::fs;

use anyhow::{Result, bail};
use levee_tests::hadoop::{MANAGERS, STEADY, YarnNode, order, wait_long};
use levee_tests::{Load, Node, RESERVE, SPARK_ANSWER, SPARK_MARK, mib};

#[test]
fn gives_the_right_answer_and_blames_no_task_when_its_executor_is_evicted() -> Result<()> {
    let mut node = YarnNode::new()?;
    node.guard(mib(4096), &format!("{MANAGERS}{STEADY}"))?;
    let log = || Ok(order("spark-log")?.as_str().map(String::from));
    order("spark")?;
    wait_long("a task to run", || match log()? {
        Some(log) => bail!("Spark has ended: {log}"),
        None => Ok(fs::exists(SPARK_MARK)?.then_some(())),
    })?;

    let host = Node::new()?.quiet();
    let service = host.after("service", Load::GrowUntilAvailable(RESERVE - mib(20)))?;
    let eviction = node.agent()?.wait_for_record("evict")?;
    service.run(Load::Free)?;

    let log = wait_long("the job to end", log)?;
    assert!(log.contains(SPARK_ANSWER) && log.contains("was preempted"), "{log}");
    assert!(!eviction["workload"].to_string().ends_with("000001\""), "the master was evicted");
    assert_eq!((node.agent()?.victims()?.len(), node.kernel_oom_kills()?), (1, 0));
    Ok(())
}
