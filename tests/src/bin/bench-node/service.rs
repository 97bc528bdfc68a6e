//! The online side: Redis with an open-loop client, and memory use that bursts and swells.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use levee_tests::{Load, Node, Samples, Workload, kernel, mib, wait_for};

pub const CYCLE: Duration = Duration::from_secs(200);
/// The service takes this much at once, this many seconds into the cycle, and keeps it for three.
const BURST: i64 = mib(300);
const BURST_AT: f64 = 5.0;
/// From this time it grows evenly to its peak, keeps that, and then shrinks evenly.
pub const SWELL_AT: f64 = 20.0;
const PEAK_AT: f64 = 105.0;
const SHRINK_AT: f64 = 110.0;
const SHRUNK_AT: f64 = 195.0;
pub const PEAK: i64 = mib(5000);
const STEP: i64 = mib(8);

const SOCKET: &str = "/run/redis.sock";
const REQUESTS_A_SECOND: f64 = 200.0;
const KEYS: u32 = 1000;

pub struct Service {
    redis: Workload,
    /// A second process in Redis's cgroup. If Redis itself grew, its pauses for that would be the p99.
    cache: Workload,
}

impl Service {
    pub fn start(node: &Node) -> Result<Self> {
        let _ = std::fs::remove_file(SOCKET);
        let command =
            format!("redis-server --port 0 --unixsocket {SOCKET} --logfile /dev/null --dir /tmp");
        let (redis, cache) = (node.after("service", Load::exec(&command))?, node.idle("service")?);
        // Every arm then loses jobs, and none the service.
        for process in [&redis, &cache] {
            kernel::write(format!("/proc/{}/oom_score_adj", process.pid()), -1000)?;
        }
        let mut socket = wait_for("Redis", || Ok(UnixStream::connect(SOCKET).ok()))?;
        let mut replies = BufReader::new(socket.try_clone()?).lines();
        for key in 0..KEYS {
            socket.write_all(format!("SET key{key} 0\r\n").as_bytes())?;
            replies.next().transpose()?;
        }
        Ok(Self { redis, cache })
    }

    /// Goes through one cycle from `began`, and returns the latencies of its requests in milliseconds.
    pub fn run_cycle(&mut self, began: Instant, seed: u64) -> Result<Samples> {
        let client = thread::spawn(move || send_requests(began, seed));
        let wait_until =
            |seconds: f64| sleep(Duration::from_secs_f64(seconds).saturating_sub(began.elapsed()));
        wait_until(BURST_AT);
        self.cache.run(Load::resident(BURST))?;
        wait_until(BURST_AT + 3.0);
        self.cache.run(Load::Free)?;
        let steps = PEAK / STEP;
        for (from, to, load) in
            [(SWELL_AT, PEAK_AT, Load::bulk(STEP)), (SHRINK_AT, SHRUNK_AT, Load::FreeLast)]
        {
            for step in 0..steps {
                wait_until(from + (to - from) * step as f64 / steps as f64);
                self.cache.run(load.clone())?;
            }
        }
        let latencies = client.join().map_err(|_| anyhow!("the client panicked"))?;
        ensure!(self.redis.is_running(), "Redis was ended");
        latencies
    }
}

/// Sends each request when it is due, at seeded Poisson times, whether or not earlier ones have been
/// answered. A latency counts from that time.
fn send_requests(began: Instant, seed: u64) -> Result<Samples> {
    let mut socket = UnixStream::connect(SOCKET)?;
    let (replies, (sent, due_times)) =
        (BufReader::new(socket.try_clone()?), mpsc::channel::<Instant>());
    let reader = thread::spawn(move || {
        let answered = due_times.into_iter().zip(replies.lines());
        Vec::from_iter(answered.map(|(due, _)| due.elapsed().as_secs_f64() * 1e3))
    });
    let (mut random, mut due) = (fastrand::Rng::with_seed(seed), began);
    while due < began + CYCLE {
        sleep(due.saturating_duration_since(Instant::now()));
        sent.send(due)?;
        socket.write_all(format!("INCR key{}\r\n", random.u32(..KEYS)).as_bytes())?;
        due += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / REQUESTS_A_SECOND);
    }
    drop(sent);
    Ok(reader.join().map_err(|_| anyhow!("the client's reader panicked"))?.into_iter().collect())
}
