//! Ordinary users under systemd.

use anyhow::Result;
use levee_tests::{Load, Node, Outcome, PROGRAMS, Workload, kernel, mib};

use super::{ALICE, levee_as};

#[test]
fn a_users_job_gets_a_scope_keeps_its_task_limit_and_cannot_shed_a_filter() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(300))?.guard_with("", "", "")?;
    let from_unit = |property: &str| {
        let words = format!(
            "--quiet --wait --pipe --collect -pDefaultDependencies=no -p{property} --uid=nobody {PROGRAMS}/levee exec \
             --name limited -- busybox cat /sys/fs/cgroup/offline.slice/levee-user-65534-limited.scope/pids.max"
        );
        Outcome::of(std::process::Command::new("systemd-run").args(words.split_whitespace()))
    };
    let carried = from_unit("TasksMax=33")?;
    assert_eq!(carried.output, "33\n", "{}", carried.errors);
    for property in ["IPAddressDeny=any", "DevicePolicy=closed", "CPUQuota=50%"] {
        let Outcome { success, errors, .. } = from_unit(property)?;
        assert!(!success && errors.contains("would escape"), "{property}: {errors}");
    }

    let name = "offline.slice/levee-user-1000-job.scope";
    let words = format!("exec --name job -- {PROGRAMS}/load --here");
    let job = Workload::spawn_by(name, &mut levee_as(ALICE, &words))?;
    assert_eq!(kernel::read(kernel::file(name, "cgroup.procs"))?, job.pid().to_string());
    job.start(Load::growing())?;

    job.wait_until_exited()?;
    levee_tests::expect!(node.kernel_oom_kills()? == 0, "the kernel's OOM killer ran");
    assert_eq!(node.agent()?.victims()?, [name]);
    Ok(())
}
