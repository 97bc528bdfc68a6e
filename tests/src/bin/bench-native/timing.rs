//! Timing a context switch and a request to Redis on a shared host.
//!
//! Such a host's speed drifts by far more than the probes cost. So each short batch is timed against
//! a control on the same CPU, which makes the same system calls but no switch, and meets no probe.

use std::io::{Read, Write, pipe};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use levee_tests::Samples;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

const BATCHES: usize = 100;
const CONNECTIONS: usize = 50;
const REQUEST: &[u8] = b"*2\r\n$3\r\nGET\r\n$3\r\nkey\r\n";
const REPLY: &[u8] = b"$-1\r\n";

/// Medians over the batches.
pub struct Timing {
    /// Of one step.
    pub seconds: f64,
    pub against_control: f64,
}

/// To the one CPU on which all is measured. Zero is the calling thread.
pub fn pin(thread: u32) -> Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(0)?;
    Ok(sched_setaffinity(Pid::from_raw(thread as i32), &cpus)?)
}

/// Round trips through two pipes, each of which is two switches.
pub fn switch() -> Result<Timing> {
    const TRIPS: usize = 200;
    pinned(|| {
        let ((mut question, mut ask), (mut answer, mut reply)) = (pipe()?, pipe()?);
        thread::spawn(move || {
            while question.read_exact(&mut [0]).and_then(|()| reply.write_all(&[0])).is_ok() {}
        });
        let (mut echo, mut call) = pipe()?;
        let batch = || bounce(TRIPS, &mut ask, &mut answer);
        time(2 * TRIPS, batch, || bounce(4 * TRIPS, &mut call, &mut echo))
    })
}

/// With one request in flight on each connection.
pub fn request(redis: SocketAddr) -> Result<Timing> {
    const ROUNDS: usize = 2;
    pinned(|| {
        let connect = |_| TcpStream::connect(redis);
        let mut clients: Vec<_> = (0..CONNECTIONS).map(connect).collect::<Result<_, _>>()?;
        let mut round = || {
            clients.iter_mut().try_for_each(|client| client.write_all(REQUEST))?;
            clients.iter_mut().try_for_each(|client| {
                let mut reply = [0; REPLY.len()];
                client.read_exact(&mut reply)?;
                ensure!(reply == REPLY, "Redis answered {reply:?}");
                Ok(())
            })
        };
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let (mut call, mut echo) =
            (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
        call.set_nodelay(true)?;
        let (steps, batch) = (ROUNDS * CONNECTIONS, || (0..ROUNDS).try_for_each(|_| round()));
        time(steps, batch, || bounce(2 * steps, &mut call, &mut echo))
    })
}

/// In a thread of its own, so that the agents that this one starts may use any CPU.
fn pinned(measure: impl FnOnce() -> Result<Timing> + Send) -> Result<Timing> {
    let done = thread::scope(|scope| scope.spawn(|| pin(0).and_then(|()| measure())).join());
    done.map_err(|_| anyhow!("a thread panicked"))?
}

fn bounce(times: usize, to: &mut impl Write, from: &mut impl Read) -> Result<()> {
    Ok((0..times).try_for_each(|_| to.write_all(&[0]).and_then(|()| from.read_exact(&mut [0])))?)
}

/// A batch has this many `steps`.
fn time(
    steps: usize,
    mut batch: impl FnMut() -> Result<()>,
    mut control: impl FnMut() -> Result<()>,
) -> Result<Timing> {
    let (mut seconds, mut ratios) = (Samples::default(), Samples::default());
    for _ in 0..BATCHES {
        let began = Instant::now();
        batch()?;
        let took = began.elapsed();
        control()?;
        seconds.add(took.as_secs_f64() / steps as f64);
        ratios.add(took.div_duration_f64(began.elapsed() - took));
    }
    Ok(Timing { seconds: seconds.median(), against_control: ratios.median() })
}
