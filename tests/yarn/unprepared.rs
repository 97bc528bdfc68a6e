//! A NodeManager with Hadoop's defaults.

use std::fs;

use anyhow::Result;
use levee_tests::hadoop::{Application, BRISK, CONFIGURED, MANAGERS, YarnNode};
use levee_tests::{kernel, mib, try_levee, wait_for};

#[test]
fn without_container_cgroups_doctor_and_readiness_fail_and_name_the_settings() -> Result<()> {
    let mut node = YarnNode::as_shipped()?;
    let parent = kernel::cgroup("hadoop-yarn");
    fs::create_dir_all(&parent)?;
    node.guard(mib(4096), &format!("{MANAGERS}{BRISK}"))?;
    let doctor = || try_levee("doctor --config /run/agent.toml");
    let fails_for = |problem: &str| -> Result<()> {
        let readiness = wait_for("readiness to fail", || {
            Ok(Some(node.agent()?.get("/readyz")?).filter(|it| it.1.contains(problem)))
        })?;
        let examined = doctor()?;
        assert_eq!((readiness.0, examined.code), (503, Some(1)), "{}", examined.output);
        for text in [readiness.1, examined.output] {
            let wanted = [
                problem,
                "LinuxContainerExecutor",
                "resource.memory.enabled",
                "cgroups.v2.enabled",
            ];
            assert!(wanted.iter().all(|it| text.contains(it)), "{text}");
        }
        Ok(())
    };
    // An idle node that has the parent cgroup cannot be told from a good one.
    let examined = doctor()?;
    // The guest's network card reports no speed.
    let others = examined.output.replace("lacking network link", "");
    assert!(examined.success && !others.contains("lacking"), "{}", examined.output);

    node.wait_for_size(node.ceiling()?)?;
    let _job = Application::submit("default", 0)?;
    fails_for("none is in hadoop-yarn")?;
    node.wait_for_size(CONFIGURED)?;

    fs::read_dir(&parent)?.flatten().for_each(|child| drop(fs::remove_dir(child.path())));
    fs::remove_dir(&parent)?;
    let outcome = fails_for("there is no cgroup hadoop-yarn");
    fs::create_dir(parent)?;
    outcome
}
