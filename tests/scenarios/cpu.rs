//! Idle priority, squeezing, and what follows when the floor is not enough.

use anyhow::Result;
use levee_tests::{Load, Node, Workload, kernel, levee, mib, wait_until};
use nix::sys::signal::Signal;

const UNLIMITED: &str = "max 100000";

/// Idle priority ranks a job only among its siblings, so below `jobs` it is no help to a service.
pub const BEYOND_IDLE: &str = "[[host.offline]]\ncgroup = 'jobs/*'\n";
/// For the scenarios of quotas. A pool would move a job off the CPU that it is meant to contend for.
pub const BATCH_AND_JOBS: &str = "cpu.pool = false\ncpu.lasting = '1s'\nhost.offline = [{ children_of = 'batch' }, { cgroup = 'jobs/*' }]";
/// A floor so high that squeezing cannot be enough, and a short way from there to an eviction.
const HIGH_FLOOR: &str =
    "cpu = { pool = false, floor = '1.5 cores', lasting = '1s' }\neviction.breaches = 2\n";

fn guarded(config: &str) -> Result<Node> {
    Node::new()?.guard_with("", &format!("{config}\n{BEYOND_IDLE}"), "")
}

fn stubborn(node: &Node, path: &str) -> Result<Workload> {
    let job = node.after(path, Load::IgnoreSigterm)?;
    job.run(Load::spinners(2)).map(|_| job)
}

fn wait_until_squeezed(job: &Workload) -> Result<()> {
    wait_until("a quota", || Ok(!job.get("cpu.max")?.starts_with("max")))
}

#[test]
fn batch_work_may_fill_every_core_and_yields_them_all_at_once() -> Result<()> {
    let node = Node::new()?;
    kernel::write(kernel::cgroup("batch/cpu.weight"), 300)?;
    let node = node.guard("")?;
    let (agent, job) = (node.agent()?, node.after("batch/job", Load::spinners(8))?);
    agent.watch_for(5)?;
    agent.ensure_no_action()?;
    assert!(job.cores()? > 1.5);

    let service = node.after("service", Load::spinners(2))?;

    let (online, offline) = (service.cores()?, job.cores()?);
    assert!(online > 5.0 * offline, "online {online} cores, offline {offline}");
    agent.end(Signal::SIGTERM)?;
    assert_eq!(kernel::read(kernel::cgroup("batch/cpu.weight"))?, "300");
    Ok(())
}

#[test]
fn threads_that_their_own_quota_holds_back_are_no_load() -> Result<()> {
    let node = Node::new()?;
    let workloads = [node.idle("service")?, node.idle("batch/job")?];
    for workload in &workloads {
        workload.set("cpu.max", "10000 100000")?;
        workload.run(Load::spinners(8))?;
    }
    let node =
        node.guard("taints.high_load = { above = 2, average_over = '2s', clear_after = '1s' }")?;
    let agent = node.agent()?;

    agent.watch_for(6)?;

    agent.ensure_no_action()?;
    assert!(agent.records(&["taint"])?.is_empty() && agent.pool_records("throttle")?.is_empty());
    workloads[1].set("cpu.max", UNLIMITED)?;
    agent.wait_for_taint("high-load", true)?;
    workloads[1].run(Load::Rest)?;
    agent.wait_for_taint("high-load", false)
}

#[test]
fn threads_that_a_parents_new_quota_holds_back_are_no_load() -> Result<()> {
    let node = Node::new()?;
    let job = node.idle("batch/job")?;
    let node =
        node.guard("taints.high_load = { above = 2, average_over = '2s', clear_after = '1s' }")?;
    let (agent, quota) = (node.agent()?, kernel::cgroup("batch/cpu.max"));
    agent.settle()?;
    kernel::write(&quota, "10000 100000")?;
    job.run(Load::spinners(8))?;

    agent.watch_for(6)?;

    assert!(agent.records(&["taint"])?.is_empty());
    kernel::write(&quota, UNLIMITED)?;
    agent.wait_for_taint("high-load", true)
}

#[test]
fn squeezes_the_cause_of_a_wait_and_keeps_to_whatever_limit_others_set() -> Result<()> {
    let node = guarded("cpu = { pool = false, ease_every = '1s' }")?;
    let (job, sleeper) =
        (node.after("jobs/spinner", Load::spinners(4))?, node.idle("jobs/sleeper")?);
    let service = node.after("service", Load::spinners(2))?;

    wait_until_squeezed(&job)?;

    wait_until("the service to have its cores", || Ok(service.cores()? > 5.0 * job.cores()?))?;
    for rewritten in [UNLIMITED, "190000 100000"] {
        job.set("cpu.max", rewritten)?;
        wait_until("the quota to come back", || Ok(job.get("cpu.max")? != rewritten))?;
    }
    service.run(Load::Rest)?;
    node.agent()?.wait_for_record("unthrottle")?;
    wait_until("the operator's quota", || Ok(job.get("cpu.max")? == "190000 100000"))?;
    assert_eq!(node.agent()?.throttled()?, ["jobs/spinner"]);
    assert!(node.agent()?.victims()?.is_empty() && sleeper.is_running());
    node.agent()?.ensure_replays("throttle")
}

#[test]
fn throttles_that_a_crash_left_are_undone_by_reset_and_by_a_restart() -> Result<()> {
    let quick = format!("cpu.pool = false\ncpu.lasting = '1s'\n{BEYOND_IDLE}");
    let mut node = Node::new()?;
    let job = node.after("jobs/spinner", Load::spinners(4))?;
    let _service = node.after("service", Load::spinners(2))?;
    for by_reset in [true, false] {
        node = node.guard_with("", &quick, "")?;
        wait_until_squeezed(&job)?;
        node.agent()?.end(Signal::SIGKILL)?;
        assert_eq!(job.get("cpu.idle")?, "1");

        if by_reset {
            assert!(levee("reset")?.contains("lifted 2 throttle"));
        } else {
            node = node.guard("cpu.mode = 'off'")?;
        }

        assert_eq!([job.get("cpu.max")?, job.get("cpu.idle")?], [UNLIMITED, "0"]);
    }
    Ok(())
}

#[test]
fn evicts_gracefully_after_repeated_breaches_and_within_the_budget() -> Result<()> {
    let node = guarded(&format!("{HIGH_FLOOR}eviction.budget = 2\neviction.grace = '2s'"))?;
    let (agent, _service) = (node.agent()?, node.after("service", Load::spinners(2))?);

    node.after("jobs/polite", Load::spinners(2))?.wait_until_asked_to_leave()?;
    stubborn(&node, "jobs/stubborn")?.wait_until_evicted()?;
    let third = node.after("jobs/third", Load::spinners(2))?;

    assert_eq!(agent.wait_for_record("over-budget")?["workload"], "jobs/third");
    assert_eq!(agent.victims()?, ["jobs/polite", "jobs/stubborn"]);
    assert_eq!(agent.wait_for_record("kill")?["workload"], "jobs/stubborn");
    assert_eq!(agent.metric("levee_eviction_ratio", &[])?, 2.0 / 3.0);
    assert!(third.is_running());
    node.agent()?.ensure_replays("evict")
}

#[test]
fn a_victim_with_an_hours_grace_delays_nothing() -> Result<()> {
    let config = format!("{HIGH_FLOOR}eviction.grace = '1h'\n{BEYOND_IDLE}");
    let node = Node::new()?.with_headroom(mib(300))?.guard_with("", &config, "")?;
    let (agent, service) = (node.agent()?, node.after("service", Load::spinners(2))?);
    let (lingerer, offender) = (stubborn(&node, "jobs/lingerer")?, node.idle("jobs/offender")?);
    assert_eq!(agent.wait_for_record("evict")?["rule"], "cpu");
    service.run(Load::Rest)?;
    lingerer.run(Load::Rest)?;

    offender.start(Load::growing())?;

    offender.wait_until_evicted()?;
    assert!(lingerer.is_running());
    lingerer.start(Load::growing())?;
    lingerer.wait_until_evicted()?;
    assert_eq!(agent.victims()?, ["jobs/lingerer", "jobs/offender"]);
    assert_eq!(node.kernel_oom_kills()?, 0);
    Ok(())
}

#[test]
fn without_relief_it_taints_and_stops_evicting_or_stops_all_if_allowed() -> Result<()> {
    let config = format!("{HIGH_FLOOR}eviction.relief_within = '1s'\n");
    let protected = "[[host.offline]]\ncgroup = 'jobs/vip'\nprotected = true\n";
    let node = guarded(&format!("{config}{protected}"))?;
    let (agent, _service) = (node.agent()?, node.after("service", Load::spinners(2))?);
    let (vip, sleeper) = (node.after("jobs/vip", Load::spinners(2))?, node.idle("jobs/sleeper")?);
    node.after("jobs/first", Load::spinners(2))?.wait_until_asked_to_leave()?;

    agent.wait_for_taint("high-load", true)?;

    assert_eq!(agent.wait_for_record("no-relief")?["rule"], "cpu");
    let late = node.after("jobs/late", Load::spinners(2))?;
    agent.watch_for(6)?;
    assert_eq!(agent.victims()?, ["jobs/first"]);
    agent.reload(&format!("{config}eviction.stop_all = true\n{protected}{BEYOND_IDLE}"))?;
    [vip, sleeper, late].iter().try_for_each(Workload::wait_until_asked_to_leave)
}

#[test]
fn a_process_directly_in_an_offline_root_is_online_and_not_made_idle() -> Result<()> {
    let node = Node::new()?;
    node.cgroup("mixed")?;
    let stray = Workload::spawn("mixed")?;

    let node = node.guard_with("", "", "--offline mixed --offline batch")?;

    wait_until("idle priority", || Ok(kernel::read(kernel::cgroup("batch/cpu.idle"))? == "1"))?;
    node.agent()?.settle()?;
    assert_eq!(stray.get("cpu.idle")?, "0");
    Ok(())
}

#[test]
fn once_a_service_is_named_a_busy_shell_is_no_reason_for_a_quota() -> Result<()> {
    let node = guarded("cpu.lasting = '1s'\nhost.online = [{ cgroup = 'service' }]")?;
    let (service, job) = (node.idle("service")?, node.after("jobs/spinners", Load::spinners(4))?);
    let shell = node.after("shell", Load::spinners(2))?;
    let waited =
        || node.agent()?.metric("levee_workload_waited_behind_offline_seconds_total", &["shell"]);
    node.agent()?.watch_for(6)?;
    wait_until("the shell to have waited", || Ok(waited()? > 2.0))?;
    node.agent()?.ensure_no_action()?;

    shell.run(Load::Rest)?;
    service.run(Load::spinners(2))?;

    wait_until_squeezed(&job)?;
    assert_eq!(node.agent()?.wait_for_record("throttle")?["figures"]["harmed_workload"], "service");
    Ok(())
}
