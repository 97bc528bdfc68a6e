//! Notices to a command and a webhook.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use anyhow::{Context, Result};
use levee_tests::{Load, kernel, levee, wait_for, wait_until};
use serde_json::Value;

use crate::faults::still_holds_the_line;
use crate::lifecycle::tight_node;

/// Answers one request with this status, and returns its body.
fn receive(server: &TcpListener, status: &str) -> Result<Value> {
    server.set_nonblocking(true)?;
    let (stream, _) = wait_for("a notice", || Ok(server.accept().ok()))?;
    let mut request = BufReader::new(&stream);
    let head = Vec::from_iter(
        (&mut request).lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
    );
    assert_eq!(head[0], "POST /hook/s3cret HTTP/1.1");
    let length =
        head.iter().find_map(|line| line.strip_prefix("content-length: ")).context("no length")?;
    let body = serde_json::from_reader(request.take(length.parse()?))?;
    write!(&stream, "HTTP/1.1 {status}\r\nContent-Length: 0\r\n\r\n")?;
    Ok(body)
}

#[test]
fn an_eviction_reaches_both_as_json_after_a_failure_and_its_name_stays_text() -> Result<()> {
    let server = TcpListener::bind("127.0.0.1:0")?;
    let config = format!(
        "[notify]\ncommand = ['busybox', 'sh', '-c', 'busybox cat >> /tmp/notices']\nwebhook = 'http://{}/hook/s3cret'",
        server.local_addr()?
    );
    let node = tight_node()?.guard(&config)?;
    let name = "batch/$(busybox touch pwned);\"'`x`";

    node.start(name, Load::growing())?.wait_until_evicted()?;

    let refused = receive(&server, "503 Busy")?;
    node.agent()?.wait_for_warning("notify.webhook fails")?;
    assert!(!levee("status")?.contains("s3cret") && !node.agent()?.log()?.contains("s3cret"));
    let taken = receive(&server, "204 Taken")?;
    let record = node.agent()?.wait_for_record("evict")?;
    assert!(
        taken == refused
            && taken["id"] == record["id"]
            && taken["workload"] == name
            && taken["host"].is_string()
    );
    let lines = wait_for("the command", || {
        Ok(kernel::read("/tmp/notices").ok().filter(|it| it.ends_with('}')))
    })?;
    assert_eq!(serde_json::from_str::<Value>(&lines)?, taken);
    assert!(!fs::exists("pwned")?);
    wait_until("the warning to go", || Ok(!levee("status")?.contains("notify")))
}

#[test]
fn destinations_that_hang_delay_nothing_and_their_queues_are_bounded() -> Result<()> {
    let silent = TcpListener::bind("127.0.0.1:0")?;
    let config = format!(
        "[notify]\ncommand = 'busybox sleep 1d'\nwebhook = 'http://{}'\nactions = ['taint', 'untaint', 'evict']",
        silent.local_addr()?
    );
    let node = tight_node()?.guard(&config)?;

    for _ in 0..135 {
        levee("taint high-load")?;
        levee("taint high-load --clear")?;
    }

    still_holds_the_line(&node)?;
    node.agent()?.wait_for_warning("busybox was killed after 10s")?;
    node.agent()?.wait_for_warning("gave no answer in 10s")?;
    assert!(node.agent()?.metric("levee_lost_total", &["notice"])? >= 20.0);
    node.at_end("busybox pkill -f sleep.1d");
    Ok(())
}
