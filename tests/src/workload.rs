//! One `load` process in a cgroup of its own.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Process;

use crate::kernel::either;
use crate::{Load, PROGRAMS, kernel, patience, wait_for, wait_until};

pub struct Workload {
    /// Its cgroup's path, which is Levee's name for it.
    pub name: String,
    process: RefCell<Child>,
    orders: ChildStdin,
    answers: RefCell<BufReader<ChildStdout>>,
}

impl Workload {
    /// Starts an idle process in a cgroup that exists.
    pub fn spawn(name: &str) -> Result<Self> {
        Self::spawn_by(name, Command::new(Path::new(PROGRAMS).join("load")).args(["--in", name]))
    }

    /// The same through a `command` that runs `load`, and whose process then stands for it.
    pub fn spawn_by(name: &str, command: &mut Command) -> Result<Self> {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (orders, answers) =
            process.stdin.take().zip(process.stdout.take()).context("no pipes")?;
        let answers = BufReader::new(answers).into();
        let workload = Self { name: name.into(), process: process.into(), orders, answers };
        workload.run(Load::Free)?;
        Ok(workload)
    }

    pub fn start(&self, load: Load) -> Result<()> {
        self.send(&serde_json::to_string(&load)?)
    }

    /// Sends one line to the program that it has become, and returns the line that comes back.
    pub fn ask(&self, line: &str) -> Result<String> {
        self.send(line)?;
        self.receive()
    }

    fn send(&self, line: &str) -> Result<()> {
        Ok((&self.orders).write_all(format!("{line}\n").as_bytes())?)
    }

    /// Waits for the load that was started, and returns its answer. `None` if the process died.
    pub fn outcome(&self) -> Result<Option<i64>> {
        Ok(self.receive()?.parse().ok())
    }

    /// The next line of its output, which is empty at the end.
    pub fn receive(&self) -> Result<String> {
        let mut answers = self.answers.borrow_mut();
        let mut ready = [PollFd::new(answers.get_ref().as_fd(), PollFlags::POLLIN)];
        let answered = poll(&mut ready, PollTimeout::try_from(2 * patience())?)? > 0;
        crate::expect!(answered, "{} did not finish its load", self.name);
        let mut answer = String::new();
        answers.read_line(&mut answer)?;
        Ok(answer.trim().into())
    }

    pub fn run(&self, load: Load) -> Result<i64> {
        self.start(load.clone())?;
        self.outcome()?.with_context(|| format!("{} died during {load:?}", self.name))
    }

    pub fn pid(&self) -> i32 {
        self.process.borrow().id() as i32
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.pid()), signal)?)
    }

    /// Alive, not dying, and neither stopped nor frozen.
    pub fn is_running(&self) -> bool {
        self.state().is_some_and(|state| state != 'T') && !self.is_frozen()
    }

    pub fn is_frozen(&self) -> bool {
        kernel::is_frozen(&self.name)
    }

    pub fn is_stopped(&self) -> bool {
        self.state() == Some('T')
    }

    /// Killed, whether or not it has finished exiting.
    pub fn is_dead(&self) -> bool {
        self.state().is_none()
    }

    fn state(&self) -> Option<char> {
        const KILL_PENDING: u64 = 1 << (Signal::SIGKILL as u64 - 1);
        self.process.borrow_mut().try_wait().ok()?.is_none().then_some(())?;
        let status = Process::new(self.pid()).ok()?.status().ok()?;
        status
            .state
            .chars()
            .next()
            .filter(|state| *state != 'Z' && status.shdpnd & KILL_PENDING == 0)
    }

    pub fn wait_until_held(&self) -> Result<()> {
        wait_until(&format!("{} to be held", self.name), || {
            crate::expect!(!self.is_dead(), "it died instead");
            Ok(self.is_stopped() || self.is_frozen())
        })
    }

    /// Waits until SIGKILL, and not the kernel's OOM killer, has emptied its cgroup.
    pub fn wait_until_evicted(&self) -> Result<()> {
        let what = format!("{} to be evicted", self.name);
        self.wait_for_end(&what, Signal::SIGKILL)?;
        let by_kernel = self.oom_kills().unwrap_or(0);
        crate::expect!(by_kernel == 0, "the kernel's OOM killer ended {}", self.name);
        wait_until(&what, || match kernel::is_legacy() {
            true => Ok(self.get("cgroup.procs")?.is_empty()),
            false => Ok(self.figure("cgroup.events", "populated ")? == 0),
        })
    }

    /// Waits until SIGTERM has ended it.
    pub fn wait_until_asked_to_leave(&self) -> Result<()> {
        self.wait_for_end(&format!("{} to be asked to leave", self.name), Signal::SIGTERM)
    }

    fn wait_for_end(&self, what: &str, signal: Signal) -> Result<()> {
        let status = wait_for(what, || Ok(self.process.borrow_mut().try_wait()?))?;
        crate::expect!(status.signal() == Some(signal as i32), "{} ended with {status}", self.name);
        Ok(())
    }

    pub fn wait_until_exited(&self) -> Result<()> {
        self.exit_status().map(drop)
    }

    /// Waits for its end.
    pub fn exit_status(&self) -> Result<ExitStatus> {
        wait_for(&format!("{} to exit", self.name), || Ok(self.process.borrow_mut().try_wait()?))
    }

    /// The number after `key` in one of its cgroup's files.
    pub fn figure(&self, file: &str, key: &str) -> Result<i64> {
        kernel::figure(kernel::file(&self.name, file), key)
    }

    pub fn get(&self, file: &str) -> Result<String> {
        kernel::read(kernel::file(&self.name, file))
    }

    /// How much a figure rises in each second, measured over this many.
    pub fn rate(&self, file: &str, key: &str, seconds: u64) -> Result<f64> {
        let (before, began) = (self.figure(file, key)?, Instant::now());
        sleep(Duration::from_secs(seconds));
        Ok((self.figure(file, key)? - before) as f64 / began.elapsed().as_secs_f64())
    }

    /// The cores that it uses over the next two seconds.
    pub fn cores(&self) -> Result<f64> {
        match kernel::is_legacy() {
            true => Ok(self.rate("cpuacct.usage", "", 2)? / 1e9),
            false => Ok(self.rate("cpu.stat", "usage_usec ", 2)? / 1e6),
        }
    }

    pub fn usage(&self) -> Result<i64> {
        self.figure(either("memory.current", "memory.usage_in_bytes"), "")
    }

    pub fn oom_kills(&self) -> Result<i64> {
        self.figure(either("memory.events", "memory.oom_control"), "oom_kill ")
    }

    pub fn has_quota(&self) -> Result<bool> {
        let quota = self.get(either("cpu.max", "cpu.cfs_quota_us"))?;
        Ok(quota.starts_with(|first: char| first.is_ascii_digit()))
    }

    /// With no swap beyond it.
    pub fn limit_memory(&self, bytes: i64) -> Result<()> {
        self.forbid_swap();
        self.set(either("memory.max", "memory.limit_in_bytes"), bytes)
    }

    pub fn forbid_swap(&self) {
        // The file is missing where swap is not accounted.
        let _ = self.set("memory.swap.max", 0);
    }

    pub fn set(&self, file: &str, value: impl ToString) -> Result<()> {
        kernel::write(kernel::file(&self.name, file), value)
    }

    /// The most memory that it has had.
    pub fn peak(&self) -> Result<i64> {
        self.figure(either("memory.peak", "memory.max_usage_in_bytes"), "")
    }
}
