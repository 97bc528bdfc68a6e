//! Ordinary users: what they can do without root, and what they cannot.

mod systemd;

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use levee_tests::{
    Load, Node, Outcome, PROGRAMS, Workload, expect, kernel, levee, mib, text, wait_for,
};
use nix::unistd::{Uid, seteuid};
use serde_json::{Value, json};

use crate::faults::still_holds_the_line;
use crate::lifecycle::tight_node;

const ALICE: u32 = 1000;
const BOB: u32 = 1001;

fn levee_as(uid: u32, words: &str) -> Command {
    let line = format!(
        "-n 0 -- setpriv --reuid={uid} --regid={uid} --clear-groups {PROGRAMS}/levee {words}"
    );
    let mut command = Command::new("choom");
    command.args(line.split_whitespace());
    command
}

fn run_as(uid: u32, words: &str) -> Result<Outcome> {
    Outcome::of(&mut levee_as(uid, words))
}

/// Starts `load` as a user's job in `batch`. Its command line has a word that only that user may see.
fn job_of(node: &Node, uid: u32, name: &str) -> Result<Workload> {
    let words = format!("exec --name {name} -- {PROGRAMS}/load --here secret-of-{uid}");
    let errors = std::fs::File::create(format!("/tmp/{name}.errors"))?;
    let job = Workload::spawn_by(
        &format!("batch/levee-user-{uid}-{name}"),
        levee_as(uid, &words).stderr(errors),
    );
    node.adopt_children("batch").and(job)
}

/// Connects as a user would who has written a client of their own.
fn connect_as(uid: u32, socket: &str) -> Result<UnixStream> {
    seteuid(Uid::from_raw(uid))?;
    let stream = UnixStream::connect(format!("/run/levee/{socket}"));
    seteuid(Uid::from_raw(0))?;
    Ok(stream?)
}

fn send_as(uid: u32, message: &Value) -> Result<Value> {
    let (mut stream, mut reply) = (connect_as(uid, "users.sock")?, String::new());
    writeln!(stream, "{message}")?;
    stream.read_to_string(&mut reply)?;
    Ok(serde_json::from_str(&reply)?)
}

#[test]
fn a_user_runs_a_job_is_told_of_its_eviction_and_sees_only_their_own() -> Result<()> {
    let node = tight_node()?.guard("")?;
    assert!(run_as(ALICE, "wait --memory 10MiB")?.success);
    assert_eq!(run_as(ALICE, "exec --memory 10MiB -- busybox id -u")?.output, "1000\n");
    let roots = node.after("batch/roots", Load::resident(mib(5)))?;
    let jobs = [(ALICE, job_of(&node, ALICE, "first")?), (BOB, job_of(&node, BOB, "second")?)];
    node.agent()?.watch_for(2)?;
    let status = run_as(ALICE, "status")?.output;
    assert!(
        status.contains("1000-first") && !status.contains("second") && !status.contains("roots"),
        "{status}"
    );

    for (_, job) in &jobs {
        job.start(Load::growing())?;
        job.wait_until_evicted()?;
    }

    assert_eq!(node.agent()?.victims()?, [jobs[0].1.name.clone(), jobs[1].1.name.clone()]);
    let ids = Vec::from_iter(node.agent()?.records(&["evict"])?.iter().map(|it| text(&it["id"])));
    let told = wait_for("the notice", || {
        Ok(Some(kernel::read("/tmp/first.errors")?).filter(|it| !it.is_empty()))
    })?;
    assert!(told.contains("Levee ended this job") && told.contains("reserve"), "{told}");
    assert!(told.ends_with(&format!("`levee explain {}`", ids[0])), "{told}");
    for words in ["audit", "audit --json", "status --json", &format!("explain {}", ids[0])] {
        let seen = run_as(ALICE, words)?.output;
        assert!(
            seen.contains("secret-of-1000") && !seen.contains("secret-of-1001"),
            "{words}: {seen}"
        );
    }
    assert!(!run_as(ALICE, &format!("explain {}", ids[1]))?.success);
    assert!(roots.is_running());

    node.agent()?.end(nix::sys::signal::Signal::SIGTERM)?;
    let errors = run_as(ALICE, "audit")?.errors;
    assert!(errors.contains("only root may read /var/lib/levee."), "{errors}");
    Ok(())
}

#[test]
fn a_user_gains_no_priority_sheds_no_limit_and_commands_nothing() -> Result<()> {
    let config = "
        [[host.offline]]
        children_of = 'precious'
        protected = true
        [[host.offline]]
        children_of = 'batch'
        [[host.offline]]
        cgroup = 'batch/*-nightly'
        priority = 10
    ";
    let node = Node::new()?.guard_with("", config, "")?;
    let home = run_as(ALICE, "exec --priority -1 --wait -- busybox cat /proc/self/cgroup")?.output;
    node.adopt_children("batch")?;
    assert!(home.starts_with("0::/batch/levee-user-1000-"), "{home}");

    for (words, cause) in [
        ("exec --wait --priority 1 -- busybox true", "priority above 0"),
        ("wait --priority 1", "priority above 0"),
        ("exec --name nightly -- busybox true", "priority or protection"),
        ("exec --offline precious -- busybox true", "for ordinary users"),
    ] {
        let Outcome { success, errors, .. } = run_as(ALICE, words)?;
        assert!(!success && errors.contains(cause), "{words}: {errors}");
    }
    let inside = |cgroup: &str| {
        let script = format!(
            "echo $$ > /sys/fs/cgroup/{cgroup}/cgroup.procs; exec setpriv --reuid={ALICE} --regid={ALICE} --clear-groups \
             {PROGRAMS}/levee exec -- busybox cat /proc/self/cgroup"
        );
        Outcome::of(Command::new("busybox").args(["sh", "-c", &script]))
    };
    kernel::write(node.cgroup("limited")?.join("memory.max"), mib(200))?;
    assert!(inside("limited")?.errors.contains("would escape memory.max on limited"));
    node.cgroup("batch/roots")?;
    assert_eq!(inside("batch/roots")?.output, "0::/batch/roots\n");

    assert!(connect_as(ALICE, "control.sock").is_err());
    for message in [
        json!({"command": "pause"}),
        json!({"command": "reset", "all": true}),
        json!({"command": "taint", "taint": "need-to-stop", "clear": false}),
        json!({"question": "was-evicted", "name": "levee-user-1001-job", "since": 0}),
        json!({"question": "enter", "name": "levee-user-1000-../../precious/job"}),
        // This process connected with alice's rights, but is root's.
        json!({"question": "enter", "name": "levee-user-1000-borrowed"}),
    ] {
        let reply = send_as(ALICE, &message)?;
        assert!(reply["refused"].is_string(), "{message}: {reply}");
    }
    let status = node.agent()?.status()?;
    assert_eq!((&status["paused"], &status["taints"]), (&json!(false), &json!([])));

    node.agent()?.reload(&format!("allow_users = false\n{config}"))?;
    let errors = run_as(ALICE, "status")?.errors;
    expect!(errors.contains("allow_users"), "a user is still served: {errors}");
    Ok(())
}

#[test]
fn a_user_who_floods_the_socket_delays_neither_protection_nor_root_nor_others() -> Result<()> {
    let node = tight_node()?.guard("")?;
    let mut connections = Vec::new();
    for number in 0..900 {
        let mut stream = connect_as(ALICE, "users.sock")?;
        let messages = ["", "{\"command\": \"status\"}\n", "{\"question\": \"own-records\"}\n"];
        // The agent may have hung up already.
        let _ = stream.write_all(messages[number % 3].as_bytes());
        connections.push(stream);
    }

    let began = Instant::now();
    levee("taint high-load")?;
    let status = run_as(BOB, "status --json")?;
    assert!(
        began.elapsed() < Duration::from_secs(10) && status.output.contains("high-load"),
        "{}",
        status.errors
    );
    let open =
        std::fs::read_dir(format!("/proc/{}/fd", node.agent()?.pid())).context("no agent")?.count();
    assert!(open < 700, "{open} files are open");
    still_holds_the_line(&node)
}
