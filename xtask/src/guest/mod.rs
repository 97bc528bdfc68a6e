//! Running jobs in throwaway guests, and judging how each ended.

mod image;
mod qemu;
mod verdict;

use std::cell::Cell;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::json;

use self::image::Image;
use self::qemu::{Emulator, Machine};
use self::verdict::Verdict;
use crate::build::Programs;
use crate::shell::{step, target_dir};

pub use image::System;
pub use qemu::Qemu;
pub use verdict::reason;

const TRIAL_DEADLINE: Duration = Duration::from_secs(10);
/// What a scenario says if it has left something behind.
pub const UNCLEAN: &str = "cannot clean up";

/// How a guest is started. A scenario's module chooses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Boot {
    Bare,
    PsiOff,
    Systemd,
    /// Linux 6.1 with cgroup v1.
    Legacy,
}

impl Boot {
    pub const ALL: [Self; 3] = [Self::Bare, Self::PsiOff, Self::Systemd];

    pub fn of(scenario: &str) -> Self {
        match scenario.split("::").next() {
            Some("psi_off") => Self::PsiOff,
            Some("systemd") => Self::Systemd,
            Some("legacy") => Self::Legacy,
            _ => Self::Bare,
        }
    }

    fn arguments(self) -> &'static str {
        match self {
            Self::Bare => "init=/opt/levee/guest-init",
            Self::Legacy => "init=/opt/levee/guest-init levee.cgroups=v1",
            Self::PsiOff => "init=/opt/levee/guest-init psi=0",
            Self::Systemd => "init=/usr/lib/systemd/systemd systemd.unit=jobs.service",
        }
    }
}

pub struct Job {
    name: String,
    command: Vec<String>,
    deadline: Duration,
    /// It runs without the guard, and so should fail.
    unguarded: bool,
}

impl Job {
    pub fn scenario(program: &str, name: &str, unguarded: bool) -> Self {
        let command = [program, "--exact", name, "--include-ignored", "--nocapture"];
        Self {
            name: name.into(),
            command: command.map(Into::into).into(),
            deadline: Duration::from_secs(360),
            unguarded,
        }
    }

    pub fn slow(self) -> Self {
        Self { deadline: self.deadline * 3, ..self }
    }

    pub fn program(command: &str) -> Self {
        Self {
            name: command.into(),
            command: command.split(' ').map(Into::into).collect(),
            deadline: Duration::from_secs(1800),
            unguarded: false,
        }
    }
}

pub struct Guest {
    dir: PathBuf,
    image: Image,
    emulator: Emulator,
    kvm: bool,
    pub memory_gib: u32,
    pub network: Option<String>,
    boots: Cell<usize>,
    /// Guests share their disks' files, and would slow each other.
    _lock: File,
}

impl Guest {
    pub fn prepare(system: System) -> Result<Self> {
        let dir = target_dir().join("guest");
        fs::create_dir_all(&dir)?;
        let lock = File::create(dir.join("lock"))?;
        if lock.try_lock().is_err() {
            step("Waiting for another guest to finish");
            lock.lock()?;
        }
        let (image, emulator) = (Image::unpack(&dir, system)?, Emulator::unpack(&dir)?);
        Ok(Self {
            image,
            emulator,
            dir,
            kvm: false,
            memory_gib: 2,
            network: None,
            boots: Cell::new(0),
            _lock: lock,
        })
    }

    /// Gives the guest our programs, and finds out how fast it can run.
    pub fn with(mut self, programs: &Programs) -> Result<Self> {
        self.image.add(programs)?;
        if self.logs().exists() {
            fs::remove_dir_all(self.logs())?;
        }
        fs::create_dir(self.logs())?;
        // On some virtual machines /dev/kvm opens, and then guests hang.
        let failed_before = self.dir.join("no-kvm");
        self.kvm = !failed_before.exists() && File::options().write(true).open("/dev/kvm").is_ok();
        if self.kvm {
            step("Trying KVM");
            let (qemu, _) = self.boot(Boot::Bare, &[])?;
            self.kvm = qemu.next_line(Instant::now() + TRIAL_DEADLINE).is_ok();
            if !self.kvm {
                File::create(failed_before)?;
            }
        }
        Ok(self)
    }

    pub fn fetch_kernel(&self, boot: Boot) -> Result<()> {
        if boot == Boot::Legacy { self.image.add_older_kernel() } else { Ok(()) }
    }

    /// The files that its next boot will have.
    pub fn tree(&self) -> &Path {
        &self.image.tree
    }

    pub fn logs(&self) -> PathBuf {
        self.dir.join("logs")
    }

    /// Runs one job with its output on the terminal.
    pub fn show(&self, job: &Job) -> Result<()> {
        self.announce(Boot::Bare);
        let (qemu, console) = self.boot(Boot::Bare, std::slice::from_ref(job))?;
        let verdict =
            verdict::await_for(job.deadline, |by| qemu.next_line(by), |line| println!("{line}"));
        match verdict.with_console(&fs::read(&console)?) {
            Verdict::Passed => Ok(()),
            verdict => bail!("{} {verdict}; the console log is {}", job.name, console.display()),
        }
    }

    /// Runs every job, and returns a line on each that did not end as it should. A failure
    /// may leave a guest in any state, so unless it was expected the next job gets a new one.
    pub fn run_all(&self, boot: Boot, mut jobs: &[Job]) -> Result<Vec<String>> {
        let mut wrong = Vec::new();
        while !jobs.is_empty() {
            self.announce(boot);
            let (qemu, console) = self.boot(boot, jobs)?;
            while let Some(job) = jobs.split_off_first() {
                let (began, mut output) = (Instant::now(), String::new());
                let verdict = verdict::await_for(
                    job.deadline,
                    |by| qemu.next_line(by),
                    |line| output.extend([line, "\n"]),
                );
                let verdict = verdict.with_console(&fs::read(&console)?);
                fs::write(
                    self.logs().join(format!("{}.log", job.name.replace("::", "."))),
                    &output,
                )?;
                println!("{} ... {verdict} in {} s", job.name, began.elapsed().as_secs());
                if verdict != if job.unguarded { Verdict::Failed } else { Verdict::Passed } {
                    print!("{output}");
                    println!("The console log is {}", console.display());
                    wrong.push(format!("{} {verdict}{}", job.name, reason(&output)));
                }
                std::io::stdout().flush()?;
                let has_cleaned_up =
                    job.unguarded && verdict == Verdict::Failed && !output.contains(UNCLEAN);
                if verdict != Verdict::Passed && !has_cleaned_up {
                    break;
                }
            }
        }
        Ok(wrong)
    }

    /// Fails if any of `count` jobs went wrong.
    pub fn sum_up(&self, tier: &str, count: usize, wrong: &[String]) -> Result<()> {
        wrong.iter().for_each(|line| println!("FAILED {line}"));
        println!("{tier}: {} passed, {} failed", count.saturating_sub(wrong.len()), wrong.len());
        ensure!(wrong.is_empty(), "the logs are in {}", self.logs().display());
        Ok(())
    }

    /// Starts a job that goes on, with these files beside the programs, and waits until it says
    /// `ready`.
    pub fn serve(&self, boot: Boot, job: &Job, files: &Programs) -> Result<Qemu> {
        self.image.add(files)?;
        self.announce(boot);
        let (qemu, console) = self.boot(boot, std::slice::from_ref(job))?;
        let (deadline, mut output) = (Instant::now() + job.deadline / 4, String::new());
        while let Ok(line) = qemu.next_line(deadline) {
            if line == "ready" {
                return Ok(qemu);
            }
            output.extend([&line, "\n"]);
        }
        bail!("{} did not get ready; the console log is {}\n{output}", job.name, console.display())
    }

    fn announce(&self, boot: Boot) {
        step(&format!("Booting a guest ({boot:?}, {})", if self.kvm { "KVM" } else { "emulated" }));
    }

    fn boot(&self, boot: Boot, jobs: &[Job]) -> Result<(Qemu, PathBuf)> {
        let jobs: Vec<_> = jobs
            .iter()
            .map(|job| json!({ "command": job.command, "unguarded": job.unguarded }))
            .collect();
        self.boots.set(self.boots.get() + 1);
        let console_log = self.logs().join(format!("console-{}.log", self.boots.get()));
        File::create(&console_log)?;
        let machine = Machine {
            emulator: &self.emulator,
            kernel: self.image.kernel(if boot == Boot::Legacy { "6.1" } else { "6.12" })?,
            arguments: boot.arguments(),
            disks: self.image.disks(&serde_json::to_string(&jobs)?)?,
            console_log: &console_log,
            kvm: self.kvm,
            memory_gib: self.memory_gib,
            network: self.network.as_deref(),
        };
        Ok((machine.start()?, console_log))
    }
}
