//! The Fair Scheduler.

use anyhow::Result;
use levee_tests::hadoop::{Application, CONFIGURED, LEAST, MANAGERS, PREEMPTED, STEADY, YarnNode};
use levee_tests::{Load, levee, mib, wait_until};

#[test]
fn a_runaway_is_preempted_and_a_taint_keeps_the_next_container_waiting() -> Result<()> {
    let mut node = YarnNode::new()?;
    let job = Application::submit("default", 0)?;
    let task = job.task()?;
    node.guard(mib(200), &format!("{MANAGERS}{STEADY}yarn.scheduler_counts_vcores = true"))?;
    assert_eq!(node.traits(&task)?["queue"], "root.default");
    assert_eq!(node.traits(&job.master)?["protected"], true);

    levee("taint high-disk")?;
    node.wait_for_size(LEAST)?;
    task.start(Load::growing())?;

    assert_eq!(job.end_of(&task)?.0, PREEMPTED);
    job.ask()?;
    for _ in 0..5 {
        node.agent()?.settle()?;
        assert_eq!(job.started()?.len(), 1);
    }
    levee("taint high-disk --clear")?;
    node.wait_for_size(CONFIGURED)?;
    wait_until("the container that had to wait", || Ok(job.started()?.len() == 2))?;
    assert!(job.master.is_running() && node.kernel_oom_kills()? == 0);
    Ok(())
}
