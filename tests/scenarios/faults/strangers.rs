//! HTTP clients that misbehave, users who are not root, and a doctor who must only look.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use anyhow::Result;
use levee_tests::{Node, Outcome, PROGRAMS, levee, patience, run};

use super::still_holds_the_line;
use crate::lifecycle::tight_node;

fn connect(request: &[u8]) -> Result<TcpStream> {
    let mut stream = TcpStream::connect("127.0.0.1:9631")?;
    stream.set_read_timeout(Some(patience()))?;
    // The agent may hang up before the end.
    let _ = stream.write_all(request);
    Ok(stream)
}

/// What comes before the agent hangs up, which it must.
fn reply(mut stream: TcpStream) -> String {
    let mut text = Vec::new();
    let ended = stream.read_to_end(&mut text).map_err(|error| error.kind());
    assert_ne!(ended, Err(std::io::ErrorKind::WouldBlock));
    String::from_utf8_lossy(&text).into()
}

fn as_nobody(words: &str) -> Result<Outcome> {
    let line = format!("--reuid=65534 --regid=65534 --clear-groups {PROGRAMS}/levee {words}");
    Outcome::of(Command::new("setpriv").args(line.split(' ')))
}

#[test]
fn slow_and_oversized_requests_delay_neither_protection_nor_other_clients() -> Result<()> {
    let node = tight_node()?.guard("")?;
    let slow = (0..300).map(|_| connect(b"GET /metrics HTTP/1.1\r\nX-Slow: "));
    let slow = slow.collect::<Result<Vec<_>>>()?;
    let huge =
        connect(format!("GET /metrics HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(1 << 20)).as_bytes())?;

    assert_eq!(node.agent()?.get("/healthz")?.0, 200);
    let open = fs::read_dir(format!("/proc/{}/fd", node.agent()?.pid()))?.count();
    assert!(open < 200, "{open} files are open");
    still_holds_the_line(&node)?;

    assert!(slow.into_iter().chain([huge]).all(|client| !reply(client).contains("200 OK")));
    Ok(())
}

#[test]
fn a_user_who_is_not_root_changes_nothing_with_an_agent_or_without() -> Result<()> {
    let node = Node::guarded()?;
    levee("taint high-load")?;
    assert!(reply(connect(b"POST /metrics HTTP/1.0\r\n\r\n")?).contains(" 405 "));
    let commands = "pause,resume,reset --all,taint oom,taint high-load --clear,allow,uninstall,run";
    for _ in ["with", "without"] {
        for command in commands.split(',') {
            let Outcome { success, errors, .. } = as_nobody(command)?;
            assert!(!success && errors.contains("root"), "{command}: {errors}");
        }
        let _ = node.agent()?.end(nix::sys::signal::Signal::SIGTERM);
    }

    let node = node.guard("")?;
    let status = node.agent()?.status()?;
    assert_eq!(
        (status["taints"].as_array().map(Vec::len), &status["paused"]),
        (Some(1), &false.into())
    );
    assert!(node.agent()?.has_taint("high-load")?);
    Ok(())
}

#[test]
fn doctor_changes_nothing_and_fails_where_the_node_cannot_be_protected() -> Result<()> {
    let node = Node::new()?;
    let _job = node.idle("batch/job")?;
    fs::write(
        "/tmp/levee.toml",
        levee_tests::unless_unguarded("[[host.offline]]\nchildren_of = 'batch'"),
    )?;
    let settings = "-name cgroup.subtree_control -o -name *.max -o -name cpu.idle";
    let state = || -> Result<_> {
        let files = run("busybox find /run /var/lib /etc /sys/fs/cgroup /sys/fs/bpf")?;
        Ok((
            files,
            run(&format!("busybox find /sys/fs/cgroup ( {settings} ) -exec busybox cat {{}} +"))?,
        ))
    };
    let before = state()?;

    let examined = levee("doctor --config /tmp/levee.toml")?;

    assert!(
        examined.contains("memory probe: by fentry") && !examined.contains("lacking"),
        "{examined}"
    );
    assert_eq!(state()?, before);
    let Outcome { code, output, .. } = as_nobody("doctor")?;
    assert_eq!(code, Some(1));
    for expected in ["FAILED  privileges", "lacking memory probe", "Fix: run as root", "CANNOT"] {
        assert!(output.contains(expected), "{output}");
    }
    Ok(())
}
