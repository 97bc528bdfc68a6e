//! `levee exec` starts a job only when there is room for it, and runs an evicted one again.

use std::fs;
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use levee_tests::{
    Load, Node, PROGRAMS, expect, kernel, levee, mib, text, try_levee, wait_for, wait_until,
};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const STARTS: &str = "/tmp/starts";

/// A guarded node with this much headroom, on which no job has started yet.
pub fn node_with_headroom(mebibytes: i64) -> Result<Node> {
    fs::write(STARTS, "")?;
    Node::new()?.with_headroom(mib(mebibytes))?.guard("")
}

/// Runs a script through `levee exec` with these flags, and notes its name each time it starts.
pub fn exec(node: &Node, name: &str, flags: &str, script: &str) -> Result<Child> {
    node.at_end(&format!("busybox rmdir /sys/fs/cgroup/batch/{name}"));
    let mut command = Command::new(format!("{PROGRAMS}/levee"));
    command.args(["exec", "--name", name]).args(flags.split_whitespace());
    Ok(command
        .args(["--", "busybox", "sh", "-c", &format!("echo {name} >> {STARTS}; {script}")])
        .spawn()?)
}

/// A script that takes this much memory, and keeps it for this long.
pub fn holding(mebibytes: u32, seconds: u32) -> String {
    format!(
        "dd if=/dev/zero bs={mebibytes}M count=1 iflag=fullblock status=none | (head -c1 >/dev/null; sleep {seconds})"
    )
}

fn starts() -> Result<Vec<String>> {
    Ok(kernel::read(STARTS)?.lines().map(Into::into).collect())
}

/// The most jobs that ran at once, if each has noted its "end".
fn most_at_once() -> Result<i32> {
    let running = starts()?.into_iter().scan(0, |count, line| {
        *count += if line == "end" { -1 } else { 1 };
        Some(*count)
    });
    Ok(running.max().unwrap_or_default())
}

pub fn exit_code(job: &mut Child) -> Result<Option<i32>> {
    Ok(wait_for("the job to end", || Ok(job.try_wait()?))?.code())
}

fn wait_for_queue(node: &Node, names: &[&str]) -> Result<()> {
    wait_until(&format!("a queue of {names:?}"), || {
        let status = node.agent()?.status()?;
        let waiting = status["admission"]["waiting"].as_array().into_iter().flatten();
        Ok(waiting
            .map(|job| text(&job["workload"]))
            .eq(names.iter().map(|name| format!("batch/{name}"))))
    })
}

#[test]
fn jobs_that_need_twice_the_room_all_finish_and_none_is_evicted() -> Result<()> {
    let node = node_with_headroom(450)?;
    let script = format!("{}; echo end >> {STARTS}", holding(150, 3));
    let start = |number| exec(&node, &format!("job{number}"), "--memory 160M --wait", &script);
    let mut jobs = (0..6).map(start).collect::<Result<Vec<_>>>()?;

    for job in &mut jobs {
        assert_eq!(exit_code(job)?, Some(0));
    }
    assert!(starts()?.len() == 12 && most_at_once()? <= 3, "{:?}", starts()?);
    node.agent()?.ensure_no_action()
}

#[test]
fn a_newcomer_waits_for_a_large_job_and_waiters_keep_their_order_through_a_restart() -> Result<()> {
    let node = node_with_headroom(690)?;
    let old = node.after("batch/old", Load::resident(mib(630)))?;
    let mut unknown = exec(&node, "unknown", "--wait", &holding(100, 1))?;
    wait_for_queue(&node, &["unknown"])?;
    let mut small = exec(&node, "small", "--wait --memory 1M", "true")?;
    wait_for_queue(&node, &["unknown", "small"])?;
    let mut urgent = exec(&node, "urgent", "--wait --memory 600M --priority 5", "sleep 2")?;
    wait_for_queue(&node, &["urgent", "unknown", "small"])?;
    assert!(levee("status")?.contains("Queued:  batch/urgent needs"));

    assert_eq!(try_levee("exec --memory 300M -- busybox true")?.code, Some(75));
    assert_eq!(try_levee("wait --memory 300M --timeout 1s")?.code, Some(75));
    let too_large = try_levee("exec --memory 64G --wait -- busybox true")?;
    assert!(too_large.code == Some(1) && too_large.errors.contains("can never start"));

    let node = node.guard("")?;
    wait_for_queue(&node, &["urgent", "unknown", "small"])?;
    assert!(old.is_running() && starts()?.is_empty());

    old.signal(Signal::SIGKILL)?;

    for job in [&mut urgent, &mut unknown, &mut small] {
        assert_eq!(exit_code(job)?, Some(0));
    }
    assert_eq!(starts()?[0], "urgent");
    assert!(node.agent()?.victims()?.is_empty());
    Ok(())
}

#[test]
fn a_jobs_size_is_remembered_through_a_restart_and_a_pause_lets_it_start() -> Result<()> {
    let node = node_with_headroom(800)?;
    assert_eq!(exit_code(&mut exec(&node, "report", "--wait", &holding(500, 4))?)?, Some(0));
    node.agent()?.watch_for(2)?;
    let node = node.guard("")?;
    let _other = node.after("batch/other", Load::resident(mib(400)))?;

    let mut again = exec(&node, "report", "--wait", "true")?;

    wait_for_queue(&node, &["report"])?;
    let need = &node.agent()?.status()?["admission"]["waiting"][0]["need_bytes"];
    assert!(need.as_i64().is_some_and(|need| need > mib(500)), "{need}");
    levee("pause")?;
    assert_eq!(exit_code(&mut again)?, Some(0));
    levee("resume").map(drop)
}

#[test]
fn an_evicted_job_is_run_again_and_one_that_fails_or_is_killed_by_others_is_not() -> Result<()> {
    let node = node_with_headroom(300)?;
    let leaks_once = format!("[ $(wc -l < {STARTS}) = 2 ] || {{ {}; }}", holding(600, 60));
    assert_eq!(exit_code(&mut exec(&node, "leak", "--retry 3", &leaks_once)?)?, Some(0));
    assert_eq!(exit_code(&mut exec(&node, "failing", "--retry 3", "exit 7")?)?, Some(7));
    assert_eq!(exit_code(&mut exec(&node, "killed", "--retry 3", "kill -9 $$")?)?, Some(137));
    assert_eq!(starts()?, ["leak", "leak", "failing", "killed"]);
    assert_eq!(node.agent()?.victims()?, ["batch/leak"]);

    let mut stopped = exec(&node, "stopped", "--retry 3", "exec sleep 600")?;
    wait_until("the job to start", || Ok(starts()?.len() == 5))?;
    kill(Pid::from_raw(stopped.id().cast_signed()), Signal::SIGTERM)?;
    stopped.wait()?;
    let processes = kernel::cgroup("batch/stopped/cgroup.procs");
    wait_until("the job to end with its parent", || Ok(kernel::read(&processes)?.is_empty()))
}

#[test]
fn a_retry_waits_until_all_of_the_evicted_run_has_ended() -> Result<()> {
    let node = node_with_headroom(300)?
        .guard("eviction.grace = '30s'\ntaints.need_to_stop.drain = '0s'")?;
    // The child outlives its wrapper by more than the time that the agent takes to answer.
    let child = format!(
        "trap 'touch /tmp/signalled; sleep 3; echo end >> {STARTS}; exit' TERM; touch /tmp/trapped; sleep 600 & wait"
    );
    let script = format!("[ $(wc -l < {STARTS}) != 1 ] || {{ ({child}) & wait; }}");
    let mut job = exec(&node, "wrapped", "--retry 1", &script)?;
    wait_until("the job to start", || Ok(fs::remove_file("/tmp/trapped").is_ok()))?;

    levee("taint need-to-stop")?;
    wait_until("the job to get SIGTERM", || Ok(fs::remove_file("/tmp/signalled").is_ok()))?;
    levee("taint need-to-stop --clear")?;

    assert_eq!(exit_code(&mut job)?, Some(0));
    expect!(starts()? == ["wrapped", "end", "wrapped"], "{:?}", starts()?);
    Ok(())
}

#[test]
fn jobs_wait_for_room_under_a_limit_on_their_root() -> Result<()> {
    let node = node_with_headroom(900)?;
    kernel::write(kernel::cgroup("batch/memory.max"), mib(250))?;
    let start = |name| exec(&node, name, "--memory 160M --wait", &holding(150, 3));

    for mut job in [start("first")?, start("second")?] {
        expect!(exit_code(&mut job)? == Some(0), "a job failed");
    }
    assert!(try_levee("exec --memory 300M --wait -- busybox true")?.errors.contains("can never"));
    Ok(())
}

#[test]
fn waiting_jobs_that_compute_start_only_as_fast_as_the_cpus_can_run_them() -> Result<()> {
    let node = node_with_headroom(900)?;
    let script = format!("while :; do :; done & sleep 5; kill $!; echo end >> {STARTS}");
    let start = |number| exec(&node, &format!("job{number}"), "--memory 5M --wait", &script);

    for mut job in (0..14).map(start).collect::<Result<Vec<_>>>()? {
        assert_eq!(exit_code(&mut job)?, Some(0));
    }
    let most = most_at_once()?;
    expect!((2..=8).contains(&most), "{most} jobs ran at once");
    Ok(())
}

#[test]
fn an_endless_queue_drains_for_a_service_that_swells_and_loses_no_job() -> Result<()> {
    // Five jobs leave next to no headroom, so the service is in the reserve almost at once.
    let node = node_with_headroom(1040)?;
    let service = node.idle("service")?;
    let submit =
        |number| exec(&node, &format!("job{number}"), "--memory 202M --wait", &holding(200, 5));
    let (mut jobs, mut submitted) = ((0..7).map(submit).collect::<Result<Vec<_>>>()?, 7);
    let (began, mut grown, mut finished) = (Instant::now(), 0, 0);
    while grown < 600 {
        for job in &mut jobs {
            if let Some(status) = job.try_wait()? {
                expect!(status.success(), "a job ended with {status}");
                (*job, submitted, finished) = (submit(submitted)?, submitted + 1, finished + 1);
            }
        }
        if (began.elapsed().as_secs_f64() - 15.0) * 30.0 > f64::from(grown) {
            service.run(Load::resident(mib(3)))?;
            grown += 3;
        } else {
            sleep(Duration::from_millis(20));
        }
    }
    println!("{finished} jobs finished");
    service.run(Load::Free)?;
    for job in &mut jobs {
        expect!(exit_code(job)? == Some(0), "a job failed");
    }
    let lines = starts()?;
    expect!(node.agent()?.metric("levee_drop_offs_total", &[])? > 0.0, "memory was never short");
    assert!(finished >= 10 && lines.len() == submitted && node.agent()?.victims()?.is_empty());
    Ok(())
}

#[test]
fn work_is_let_in_once_a_service_that_started_with_the_agent_has_loaded_its_data() -> Result<()> {
    let node = Node::new()?;
    let service = node.after("service", Load::spinners(4))?;
    let node = node.guard("")?;
    service.run(Load::bulk(mib(200)))?;
    node.agent()?.watch_for(8)?;
    service.run(Load::Rest)?;

    // The taint would be set after 30 seconds with too little capacity.
    node.agent()?.wait_for_taint("low-resource", false)?;
    wait_until("the offer to rise", || {
        Ok(node.agent()?.metric("levee_capacity_cores", &[])? > 1.0)
    })?;
    assert!(node.agent()?.records(&["taint"])?.is_empty());
    Ok(())
}
