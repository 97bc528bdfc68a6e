//! A workload as a container's first process.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::{env, process, thread};

use anyhow::Result;
use levee_tests::cluster::POD_PORT;
use nix::sys::signal::{SigSet, Signal};

use crate::background::Background;

/// Runs until SIGTERM, which a first process gets only if it asks for it.
pub fn run(takes_loads: bool) -> Result<()> {
    let term = SigSet::from(Signal::SIGTERM);
    term.thread_block()?;
    if takes_loads {
        let listener = TcpListener::bind(("0.0.0.0", POD_PORT))?;
        thread::spawn(move || {
            if let Err(error) = serve(&listener) {
                eprintln!("{error:#}");
                process::exit(1);
            }
        });
    }
    Ok(term.wait().map(drop)?)
}

/// The first loads are its arguments. Each connection brings one more.
fn serve(listener: &TcpListener) -> Result<()> {
    let (mut memory, mut background) = (Vec::new(), Background::default());
    for load in env::args().skip(2) {
        crate::perform(serde_json::from_str(&load)?, &mut memory, &mut background)?;
    }
    for stream in listener.incoming() {
        let (mut stream, mut line) = (stream?, String::new());
        if BufReader::new(&stream).read_line(&mut line).unwrap_or(0) > 0 {
            let answer =
                crate::perform(serde_json::from_str(&line)?, &mut memory, &mut background)?;
            // Nobody waits for the answer to a load that was only started.
            let _ = writeln!(stream, "{answer}");
        }
    }
    Ok(())
}
