//! The offline side: an endless, seeded queue of mixed jobs.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Result, ensure};
use levee_tests::{PROGRAMS, kernel, wait_until};

/// Each job works on its data, and keeps it while it waits for `WAIT` seconds, as for a remote store.
const SCRIPTS: [&str; 5] = [
    "python3 -S -c 'import time; table = b\"row\" * (60 << 20); table.rfind(b\"x\"); time.sleep(WAIT)'",
    "python3 -S -c 'import time; index = {n: bytes(4000) + b\"%d\" % n for n in range(12000)}; time.sleep(WAIT)'",
    "(yes $(printf %04000d 7) || true) | head -c 30M | sort | (sleep WAIT; wc -c)",
    "(head -c 100k /usr/bin/xz; sleep WAIT) | xz -8 -T1",
    "dd if=/dev/zero bs=150M count=1 iflag=fullblock status=none | (sleep WAIT; dd bs=1M of=/dev/null status=none)",
];
const WAIT_SECONDS: Range<u32> = 45..125;
/// How many jobs ask Levee for admission at a time.
const ASKING: usize = 4;

/// Who decides when the next job starts.
#[derive(Clone, Copy)]
pub enum Admission {
    /// A job starts if the sizes of all running jobs then add up to no more than this.
    Budget(i64),
    Levee,
}

/// The peak memory of each kind of job.
pub type Sizes = [i64; SCRIPTS.len()];

pub struct Ended {
    pub has_finished: bool,
    pub cpu_seconds: f64,
}

struct Job {
    name: String,
    size: i64,
    process: Child,
}

pub struct Queue {
    sizes: Sizes,
    admission: Admission,
    random: fastrand::Rng,
    next_kind: usize,
    submitted: u32,
    jobs: Vec<Job>,
}

impl Queue {
    pub fn new(sizes: Sizes, admission: Admission, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { sizes, admission, random, next_kind: 0, submitted: 0, jobs: Vec::new() }
    }

    /// Runs each kind of job alone, and returns its peak. The first run only brings its files into the cache.
    pub fn measure_sizes() -> Result<Sizes> {
        let mut queue = Self::new(Default::default(), Admission::Budget(0), 0);
        for kind in (0..SCRIPTS.len()).flat_map(|kind| [kind; 2]) {
            let mut job = queue.submit(kind, 1)?;
            ensure!(job.process.wait()?.success(), "this failed: {}", SCRIPTS[kind]);
            queue.sizes[kind] = kernel::figure(job.cgroup().join("memory.peak"), "")?;
            job.remove()?;
        }
        Ok(queue.sizes)
    }

    fn submit(&mut self, kind: usize, wait: u32) -> Result<Job> {
        self.submitted += 1;
        let (name, size) = (format!("job-{}", self.submitted), self.sizes[kind]);
        let mut script = SCRIPTS[kind].replace("WAIT", &wait.to_string());
        let mut command = match self.admission {
            Admission::Budget(_) => {
                fs::create_dir(kernel::cgroup("batch").join(&name))?;
                // The job would otherwise inherit the harness's exemption from the OOM killer.
                let enter = format!("echo $$ > /sys/fs/cgroup/batch/{name}/cgroup.procs");
                script = format!("{enter}; echo 0 > /proc/self/oom_score_adj; {script}");
                Command::new("busybox")
            }
            Admission::Levee => {
                let mut levee = Command::new(format!("{PROGRAMS}/levee"));
                levee.args([
                    "exec",
                    "--wait",
                    "--memory",
                    &format!("{size}B"),
                    "--name",
                    &name,
                    "--",
                    "busybox",
                ]);
                levee
            }
        };
        command
            .args(["sh", "-o", "pipefail", "-c", &script])
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Ok(Job { name, size, process: command.spawn()? })
    }

    /// Starts the jobs that are due, and returns those that have ended.
    pub fn step(&mut self) -> Result<Vec<Ended>> {
        let mut ended = Vec::new();
        for mut job in std::mem::take(&mut self.jobs) {
            match job.process.try_wait()? {
                Some(status) => {
                    ended.push(Ended { has_finished: status.success(), cpu_seconds: job.remove()? })
                }
                None => self.jobs.push(job),
            }
        }
        while self.is_next_due() {
            let wait = self.random.u32(WAIT_SECONDS);
            let job = self.submit(self.next_kind, wait)?;
            self.jobs.push(job);
            self.next_kind = self.random.usize(..SCRIPTS.len());
        }
        Ok(ended)
    }

    fn is_next_due(&self) -> bool {
        match self.admission {
            Admission::Budget(budget) => {
                self.jobs.iter().map(|job| job.size).sum::<i64>() + self.sizes[self.next_kind]
                    <= budget
            }
            Admission::Levee => {
                self.jobs.iter().filter(|job| !job.cgroup().exists()).count() < ASKING
            }
        }
    }

    pub fn stop(mut self) -> Result<()> {
        for job in &mut self.jobs {
            job.process.kill()?;
            job.process.wait()?;
        }
        let started = self.jobs.iter().filter(|job| job.cgroup().exists());
        started.map(Job::remove).try_for_each(|outcome| outcome.map(drop))
    }
}

impl Job {
    fn cgroup(&self) -> PathBuf {
        kernel::cgroup("batch").join(&self.name)
    }

    /// Ends what is left of the job, and returns the CPU time that it has used.
    fn remove(&self) -> Result<f64> {
        let used = kernel::figure(self.cgroup().join("cpu.stat"), "usage_usec ")?;
        kernel::write(self.cgroup().join("cgroup.kill"), 1)?;
        wait_until("a job's cgroup to empty", || Ok(fs::remove_dir(self.cgroup()).is_ok()))?;
        Ok(used as f64 / 1e6)
    }
}
