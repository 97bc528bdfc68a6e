//! A workload as a container's first process.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::{env, process, thread};

use anyhow::Result;
use levee_tests::cluster::POD_PORT;
use levee_tests::hadoop::CONTAINER_SOCKETS;
use nix::sys::signal::{SigSet, Signal};

use crate::background::Background;

/// Runs until SIGTERM, which a first process gets only if it asks for it.
pub fn run(kind: &str) -> Result<()> {
    let term = SigSet::from(Signal::SIGTERM);
    term.thread_block()?;
    if kind == "pod" || kind == "job" {
        let listener = TcpListener::bind(("0.0.0.0", POD_PORT))?;
        thread::spawn(move || serve(listener.incoming()).map_err(fail));
    } else if kind == "container" {
        let listener =
            UnixListener::bind(Path::new(CONTAINER_SOCKETS).join(env::var("CONTAINER_ID")?))?;
        thread::spawn(move || serve(listener.incoming()).map_err(fail));
    }
    term.wait()?;
    // As a JVM does.
    process::exit(if kind == "container" || kind == "job" {
        128 + Signal::SIGTERM as i32
    } else {
        0
    })
}

fn fail(error: anyhow::Error) {
    eprintln!("{error:#}");
    process::exit(1);
}

/// The first loads are its arguments. Each connection brings one more.
fn serve(streams: impl Iterator<Item = io::Result<impl Read + Write>>) -> Result<()> {
    let (mut memory, mut background) = (Vec::new(), Background::default());
    for load in env::args().skip(2) {
        crate::perform(serde_json::from_str(&load)?, &mut memory, &mut background)?;
    }
    for stream in streams {
        let (mut stream, mut line) = (stream?, String::new());
        if BufReader::new(&mut stream).read_line(&mut line).unwrap_or(0) > 0 {
            let answer =
                crate::perform(serde_json::from_str(&line)?, &mut memory, &mut background)?;
            // Nobody waits for the answer to a load that was only started.
            let _ = writeln!(stream, "{answer}");
        }
    }
    Ok(())
}
