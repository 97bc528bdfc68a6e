//! The agent as an operator meets it: its modes, its warnings and its output.

use anyhow::Result;
use levee_tests::{Load, Node, Workload, kernel, levee, mib, wait_until};

fn tight_node() -> Result<Node> {
    Node::new()?.with_headroom(mib(300))
}

#[test]
fn a_dry_run_reports_each_victim_once_and_signals_nothing() -> Result<()> {
    let node = tight_node()?.guard_with("", "", "--offline batch --dry-run")?;
    let bystanders = node.bystanders(3, mib(10))?;

    let offender = node.after("batch/offender", Load::bulk(mib(700)))?;

    let agent = node.agent()?;
    agent.wait_for_record("evict")?;
    agent.ensure_no_action()?;
    let records = agent.records(&["evict", "extreme-kill", "no-relief"])?;
    assert_eq!(records.len(), 1, "{records:?}");
    assert_eq!(
        (&records[0]["workload"], &records[0]["dry_run"]),
        (&"batch/offender".into(), &true.into())
    );
    assert_eq!(agent.metric("levee_observed_evictions_total", &[])?, 1.0);
    assert!(offender.is_running() && bystanders.iter().all(Workload::is_running));
    Ok(())
}

#[test]
fn warns_of_a_selector_that_matches_nothing_and_guards_it_once_it_does() -> Result<()> {
    let node = tight_node()?.guard_with("", "[[host.offline]]\ncgroup = 'jobs/nightly-*'", "")?;
    let agent = node.agent()?;
    wait_until("the warning", || Ok(agent.log()?.contains("jobs/nightly-* matches nothing")))?;
    assert!(levee("status")?.contains("jobs/nightly-* matches nothing"));

    let neighbour = node.after("jobs/daily", Load::resident(mib(200)))?;
    node.start("jobs/nightly-1", Load::growing())?.wait_until_evicted()?;

    assert!(neighbour.is_running());
    agent.settle()?;
    assert!(!levee("status")?.contains("matches nothing"));
    Ok(())
}

#[test]
fn never_touches_online_work_however_far_it_grows() -> Result<()> {
    let node = tight_node()?.guard("")?;
    node.bare_cgroup(&kernel::cgroup("batch-like"))?;

    let service = node.after("batch-like", Load::bulk(mib(800)))?;

    node.agent()?.wait_for_record("no-relief")?;
    node.agent()?.ensure_no_action()?;
    assert!(service.is_running());
    Ok(())
}

#[test]
fn a_workloads_name_stays_text_everywhere() -> Result<()> {
    let node = tight_node()?.guard("")?;
    let agent = node.agent()?;
    let offender = node.idle("batch/a\"} 1\\\u{1b}[2J$(x)")?;
    agent.settle()?;
    let (status, (_, metrics)) = (levee("status")?, agent.get("/metrics")?);

    offender.start(Load::growing())?;

    assert_eq!(agent.wait_for_record("evict")?["workload"], r#"batch/a"} 1\\u{1b}[2J$(x)"#);
    assert!(metrics.contains(r#"workload="batch/a\"} 1\\\\u{1b}[2J$(x)""#), "{metrics}");
    for text in [status, levee("audit")?, agent.log()?] {
        assert!(text.contains("[2J$(x)") && !text.contains('\u{1b}'), "{text}");
    }
    Ok(())
}

/// With no probe it polls, and evicts on the slope.
fn still_guards_by_polling(node: &Node, warning: &str) -> Result<()> {
    let agent = node.agent()?;
    wait_until("the warning", || Ok(agent.log()?.contains(warning)))?;
    assert_eq!(agent.metric("levee_probe_up", &["files"])?, 0.0);
    assert_eq!(agent.try_metric("levee_workload_charged_bytes_total", &[])?, None);
    let bystanders = node.bystanders(3, mib(10))?;

    node.start("batch/offender", Load::growing())?.wait_until_evicted()?;

    assert_eq!(agent.victims()?, ["batch/offender"]);
    assert_eq!(agent.wait_for_record("evict")?["rule"], "slope");
    assert!(bystanders.iter().all(Workload::is_running));
    Ok(())
}

#[test]
fn without_btf_it_says_so_and_polls() -> Result<()> {
    let node = tight_node()?;
    node.change("busybox mount -t tmpfs none /sys/kernel/btf", "busybox umount /sys/kernel/btf")?;
    still_guards_by_polling(&node.guard("")?, "CONFIG_DEBUG_INFO_BTF=y")
}

#[test]
fn without_the_right_to_load_probes_it_says_so_and_polls() -> Result<()> {
    let wrapper = "setpriv --bounding-set=-bpf,-perfmon,-sys_admin";
    let node = tight_node()?.guard_with(wrapper, "", "--offline batch")?;
    still_guards_by_polling(&node, "CAP_BPF and CAP_PERFMON")
}

#[test]
fn without_symbol_addresses_it_says_so_and_still_holds() -> Result<()> {
    let node = tight_node()?;
    node.change("busybox sysctl kernel.kptr_restrict=2", "busybox sysctl kernel.kptr_restrict=0")?;
    let node = node.guard("")?;

    crate::line::ends_at_the_reserve(&node, &node.idle("batch/offender")?, Load::growing())?;

    assert!(node.agent()?.log()?.contains("kernel.kptr_restrict below 2"));
    node.agent()?.settle()?;
    assert!(node.agent()?.metric("levee_holds_total", &[])? >= 1.0);
    Ok(())
}

#[test]
fn doctor_warns_of_a_sched_ext_scheduler() -> Result<()> {
    // Debian's kernel has no sched_ext, so these files stand in for those of one that does.
    let node = Node::new()?;
    node.change("busybox mount -t tmpfs tmpfs /sys/kernel", "busybox umount /sys/kernel")?;
    std::fs::create_dir_all("/sys/kernel/sched_ext/root")?;
    std::fs::write("/sys/kernel/sched_ext/root/ops", "layered\n")?;

    for (state, warns) in [("disabled\n", false), ("enabled\n", true)] {
        std::fs::write("/sys/kernel/sched_ext/state", state)?;
        assert_eq!(levee("doctor")?.contains("the sched_ext scheduler layered is running"), warns);
    }
    Ok(())
}
