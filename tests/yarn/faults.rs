//! A server in place of a daemon, for replies that it cannot be made to give, or in front of one.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use anyhow::Result;
use levee_tests::hadoop::{Application, BRISK, CONFIGURED, MANAGERS, PREEMPTED, STEADY, YarnNode};
use levee_tests::{Load, mib, wait_until};

static SERVED: AtomicUsize = AtomicUsize::new(0);
const KINDS: usize = 6;

/// Gives each kind of bad reply in turn. The redirect leads to the real daemon.
fn misbehave(real: &'static str) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (address, mut hanging) = (listener.local_addr()?.to_string(), Vec::new());
    SERVED.store(0, Relaxed);
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut request = [0; 4096];
            let length = stream.read(&mut request).unwrap_or(0);
            let request = String::from_utf8_lossy(&request[..length]);
            let path = request.split(' ').nth(1).unwrap_or_default();
            let reply = match SERVED.fetch_add(1, Relaxed) {
                0 => "500 Server Error\r\n\r\n<html>\x1b[2J</html>".into(),
                1 => format!("307 Moved\r\nLocation: http://{real}{path}\r\n\r\n"),
                2 => "200 OK\r\n\r\nThis is standby RM.".into(),
                3 => "200 OK\r\n\r\n{\"node\":null,\"nodeInfo\":\"\",\"app\":[]}".into(),
                4 => format!("200 OK\r\n\r\n{{\"node\":\"{}\"}}", "x".repeat(5 << 20)),
                _ => {
                    hanging.push(stream);
                    continue;
                }
            };
            let _ = stream.write_all(format!("HTTP/1.1 {reply}").as_bytes());
        }
    });
    Ok(address)
}

fn withstand(config: &str) -> Result<()> {
    let mut node = YarnNode::new()?;
    let job = Application::submit("default", 0)?;
    let task = job.task()?;
    node.guard(mib(300), &format!("{config}\n{BRISK}"))?;
    wait_until("every kind of reply", || Ok(SERVED.load(Relaxed) >= KINDS))?;

    task.start(Load::growing())?;

    assert_eq!(job.end_of(&task)?.0, PREEMPTED);
    assert!(job.master.is_running());
    assert_eq!((node.size()?, node.kernel_oom_kills()?), (Some(CONFIGURED), 0));
    assert!(!node.agent()?.log()?.contains('\x1b'));
    Ok(())
}

#[test]
fn bad_replies_from_the_resource_manager_neither_resize_nor_hinder_protection() -> Result<()> {
    withstand(&format!("yarn.resource_managers = ['{}']", misbehave("192.0.2.1:8088")?))
}

#[test]
fn bad_replies_from_the_node_manager_neither_resize_nor_hinder_protection() -> Result<()> {
    withstand(&format!("{MANAGERS}yarn.node_manager = '{}'", misbehave("127.0.0.1:8042")?))
}

#[test]
fn a_steady_node_calls_the_resource_manager_once_for_each_application() -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let config = format!("{STEADY}yarn.resource_managers = ['{}']", listener.local_addr()?);
    thread::spawn(move || -> io::Result<()> {
        for client in listener.incoming() {
            SERVED.fetch_add(1, Relaxed);
            let (client, server) = (client?, TcpStream::connect("192.0.2.1:8088")?);
            for (mut from, mut to) in [(client.try_clone()?, server.try_clone()?), (server, client)]
            {
                thread::spawn(move || io::copy(&mut from, &mut to));
            }
        }
        Ok(())
    });
    let mut node = YarnNode::new()?;
    node.guard(mib(4096), &config)?;

    let job = Application::submit("default", 0)?;
    for _ in 0..3 {
        node.traits(&job.task()?)?;
    }
    node.agent()?.watch_for(5)?;

    assert_eq!(SERVED.load(Relaxed), 1);
    Ok(())
}
