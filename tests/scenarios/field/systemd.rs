//! Slices, restarts and hardened hosts, under real systemd.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use levee_tests::{
    Load, Node, PROGRAMS, Workload, kernel, levee, levee_json, mib, run, unless_unguarded,
    wait_for, wait_until,
};

use super::{CHEAP, squeeze};
use crate::faults::systemd::install;
use crate::systemd::{property, start, start_and_fill, was_killed};

/// Starts a unit in `offline.slice` that runs a shell script.
fn start_script(unit: &str, properties: &[&str], script: &str) -> Result<()> {
    let usual = ["DefaultDependencies=no", "Slice=offline.slice", "StartLimitIntervalSec=0"];
    let properties = usual.iter().chain(properties).map(|it| format!("--property={it}"));
    let mut command = Command::new("systemd-run");
    let started = command
        .args(["--quiet", "--unit", unit])
        .args(properties)
        .args(["bash", "-c", script])
        .status()?;
    ensure!(started.success(), "{unit} did not start");
    Ok(())
}

/// A script that does `load` and then waits.
fn running(load: &Load) -> Result<String> {
    fs::write("/run/orders", serde_json::to_string(load)? + "\n")?;
    Ok(format!("(cat /run/orders; exec sleep 1d) | {PROGRAMS}/load --here"))
}

fn are_active(units: &[&str]) -> Result<bool> {
    Ok(units
        .iter()
        .map(|it| property(it, "ActiveState"))
        .collect::<Result<Vec<_>>>()?
        .iter()
        .all(|it| it == "active"))
}

#[test]
fn each_unit_of_a_nested_slice_is_a_workload() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(300))?.guard_with("", "", "")?;
    node.at_end("systemctl stop one two");
    start_and_fill("one", "offline-ci.slice", 20)?;
    start_and_fill("two", "offline-ci-nightly.slice", 20)?;

    start("nested-runaway", "offline-ci.slice", "1200m")?;

    was_killed("nested-runaway")?;
    assert_eq!(node.agent()?.victims()?, ["offline.slice/offline-ci.slice/nested-runaway.service"]);
    assert!(are_active(&["one", "two"])?);
    Ok(())
}

#[test]
fn a_slice_is_found_by_the_name_that_systemd_gives_it() -> Result<()> {
    let node =
        Node::new()?.with_headroom(mib(200))?.guard_with("", "", "--offline ci-jobs.slice")?;
    assert!(
        levee("exec --name build -- cat /proc/self/cgroup")?
            .contains("/ci.slice/ci-jobs.slice/build.scope")
    );

    start("ci-runaway", "ci-jobs.slice", "1200m")?;

    was_killed("ci-runaway")?;
    assert_eq!(node.agent()?.victims()?, ["ci.slice/ci-jobs.slice/ci-runaway.service"]);
    Ok(())
}

#[test]
fn jobs_in_an_offline_slice_that_no_selector_names_are_pointed_out() -> Result<()> {
    let node = Node::new()?.guard_with("", "[[host.offline]]\nchildren_of = 'batch'", "")?;
    node.at_end("systemctl stop forgotten user@0");
    start_script("forgotten", &[], "sleep 1d")?;
    fs::create_dir_all("/run/user/0")?;
    let manager = "[Service]\nType=notify\nSlice=user-0.slice\nDelegate=yes\nEnvironment=XDG_RUNTIME_DIR=/run/user/0\n\
                   ExecStart=/usr/lib/systemd/systemd --user\n[Unit]\nDefaultDependencies=no\n";
    fs::write("/etc/systemd/system/user@.service", manager)?;
    run("systemctl daemon-reload")?;
    run("systemctl start user@0")?;
    run("env XDG_RUNTIME_DIR=/run/user/0 systemd-run --user --slice=offline.slice sleep 1d")?;

    for slice in ["offline.slice", "user.slice/user-0.slice/user@0.service/offline.slice"] {
        let line = format!("children_of = \"{slice}\"");
        wait_until("the status to say so", || Ok(levee("status")?.contains(&line)))?;
        wait_until("the log to say so", || Ok(node.agent()?.log()?.contains(&line)))?;
        assert!(levee("check /run/agent.toml")?.contains(&line));
        assert!(levee("doctor --config /run/agent.toml")?.contains(&line));
    }
    Ok(())
}

#[test]
fn a_leak_that_keeps_restarting_pays_and_waits_longer_each_time() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(520))?.guard_with(
        "",
        "",
        "--offline offline.slice --offline batch",
    )?;
    let (agent, steady) = (node.agent()?, node.bystanders(3, mib(130))?);
    node.at_end("systemctl stop leak");
    let properties =
        ["Restart=always", "ExecStartPost=/usr/bin/true", "ExecStop=/usr/bin/touch /run/stopped"];

    // There is less room for it than each steady job has.
    start_script("leak", &properties, &running(&Load::Pace(mib(100)))?)?;

    let mut evicted_at = Vec::new();
    for count in 1..=4 {
        wait_until("an eviction", || {
            Ok(agent.metric("levee_evictions_total", &[])? >= f64::from(count))
        })?;
        evicted_at.push(Instant::now());
    }
    assert_eq!(agent.victims()?, ["offline.slice/leak.service"; 4]);
    assert!(steady.iter().all(Workload::is_running));
    assert!(evicted_at[3] - evicted_at[2] > Duration::from_secs(8));
    wait_until("the status to show it", || {
        Ok(levee("status")?.contains("leak.service is kept frozen after 4"))
    })?;
    // It is thawed for a moment for each command that systemd starts in it.
    wait_until("it to be frozen", || Ok(kernel::is_frozen("offline.slice/leak.service")))?;
    assert_eq!(agent.victims()?.len(), 4);

    // Being frozen does not keep it from being stopped in good order.
    let _ = fs::remove_file("/run/stopped");
    let asked = Instant::now();
    run("systemctl stop leak")?;
    assert!(fs::exists("/run/stopped")? && asked.elapsed() < Duration::from_secs(10));
    Ok(())
}

#[test]
fn a_unit_that_leaves_a_file_in_shared_memory_on_each_run_gets_no_new_room() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(400))?.guard_with(
        "",
        "",
        "--offline offline.slice --offline batch",
    )?;
    let (agent, bystander) =
        (node.agent()?, node.after("batch/bystander", Load::resident(mib(130)))?);
    node.at_end("busybox rm -r /dev/shm/litter");
    node.at_end("systemctl stop litterer");
    fs::create_dir("/dev/shm/litter")?;

    start_script(
        "litterer",
        &["Restart=always"],
        "exec dd if=/dev/zero of=$$(mktemp -p /dev/shm/litter) bs=256K",
    )?;

    wait_until("it to wait for its files", || {
        Ok(levee("status")?.contains("shared memory that it left"))
    })?;
    agent.watch_for(10)?;
    assert_eq!(agent.victims()?, ["offline.slice/litterer.service"]);
    assert!(
        bystander.is_running() && node.headroom()? > -mib(20),
        "{} MiB",
        node.headroom()? >> 20
    );

    run("systemctl set-property --runtime litterer MemoryMax=50M")?;
    fs::read_dir("/dev/shm/litter")?.try_for_each(|file| fs::remove_file(file?.path()))?;
    wait_until("it to go on", || Ok(agent.metric("levee_backing_off_workloads", &[])? == 0.0))
}

#[test]
fn an_evicted_unit_cleans_up_and_its_private_tmp_counts_as_returning() -> Result<()> {
    let node = Node::new()?;
    node.mount("/tmp", "-t tmpfs tmpfs")?;
    fs::create_dir_all("/var/tmp")?;
    let node = node.with_headroom(mib(250))?.guard_with(
        "",
        "",
        "--offline offline.slice --offline batch",
    )?;
    let (other, service) =
        (node.after("batch/other", Load::resident(mib(30)))?, node.idle("service")?);
    let properties = ["PrivateTmp=yes", "ExecStopPost=/usr/bin/touch /run/cleaned"];
    start_script(
        "tidy",
        &properties,
        "fallocate -l 100M /tmp/file && touch /run/filled && exec sleep 1d",
    )?;
    wait_until("its file", || Ok(fs::exists("/run/filled")?))?;

    squeeze(&node, &service)?;

    was_killed("tidy")?;
    wait_until("the reserve to come back", || Ok(node.headroom()? > 0))?;
    assert!(fs::exists("/run/cleaned")? && other.is_running());
    Ok(())
}

#[test]
fn a_job_of_another_user_goes_on_under_hidepid_with_or_without_ptrace() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(200))?;
    node.change(
        "mount -o remount,hidepid=2,gid=4 /proc",
        "mount -o remount,hidepid=0,gid=0 /proc",
    )?;
    install(&node)?;
    node.at_end("systemctl stop levee");
    node.at_end("busybox rm -r /etc/systemd/system/levee.service.d");
    let config = format!(
        "memory.reserve = '{}B'\n{CHEAP}[[host.offline]]\nchildren_of = 'batch'",
        node.reserve
    );
    fs::write("/etc/levee/levee.toml", unless_unguarded(&config))?;
    fs::create_dir_all("/etc/systemd/system/levee.service.d")?;
    for (round, dropped) in ["", "CapabilityBoundingSet=~CAP_SYS_PTRACE"].into_iter().enumerate() {
        fs::write(
            "/etc/systemd/system/levee.service.d/round.conf",
            format!("[Service]\n{dropped}"),
        )?;
        run("systemctl daemon-reload")?;
        run("systemctl restart levee")?;
        let cheap = node.after(&format!("batch/cheap-{round}"), Load::resident(mib(70)))?;
        let job = node.after(
            "batch/job",
            Load::exec(&format!("setpriv --reuid=nobody {PROGRAMS}/load --here")),
        )?;
        let agent = levee_json("status")?["pid"].clone();
        run(&format!("busybox kill -STOP {agent}"))?;
        job.start(Load::resident(node.headroom()? + mib(20)))?;
        job.wait_until_held()?;

        run(&format!("busybox kill -CONT {agent}"))?;

        cheap.wait_until_evicted()?;
        wait_for("the job to go on", || Ok(job.is_running().then_some(())))?;
        assert!(job.outcome()?.is_some());
        job.start(Load::Exit)?;
        job.wait_until_exited()?;
    }
    Ok(())
}
