//! Cgroup v1, where nothing makes the hierarchies agree.

use anyhow::Result;
use levee_tests::{Load, Node, kernel, levee};

use super::effects::{HASTY, is_reported_and_spared};
use crate::cpu::BEYOND_IDLE;

#[test]
fn an_online_process_in_a_jobs_cpu_cgroup_is_not_throttled_with_it() -> Result<()> {
    let node = Node::new()?;
    let (_service, job) =
        (node.after("service", Load::spinners(2))?, node.after("jobs/spinner", Load::spinners(4))?);
    let stranger = node.idle("stranger")?;
    kernel::write(kernel::cgroup("cpu,cpuacct/jobs/spinner/cgroup.procs"), stranger.pid())?;

    let node = node.guard_with("", &format!("{HASTY}{BEYOND_IDLE}"), "")?;

    is_reported_and_spared(&node, &job, "high-load")?;
    assert!(!job.has_quota()? && levee("doctor")?.contains("lacking cgroup.freeze"));
    Ok(())
}
