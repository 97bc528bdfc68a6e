//! Running jobs in throwaway guests, and judging how each ended.

mod boot;
mod image;
mod kernel;
mod qemu;
mod verdict;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::json;

use self::image::Image;
use self::qemu::{Emulator, Machine};
use self::verdict::Verdict;
use crate::build::Programs;
use crate::debian::Arch;
use crate::shell::{make_empty, step, target_dir};

pub use boot::{Boot, Cpus};
pub use image::System;
pub use kernel::Kernel;
pub use qemu::Qemu;
pub use verdict::{failed_its_own_check, reason};

const BOOT_DEADLINE: Duration = Duration::from_secs(120);
const TRIAL_DEADLINE: Duration = Duration::from_secs(10);
/// What a scenario says if it has left something behind.
pub const UNCLEAN: &str = "cannot clean up";

/// By this process, whose logs replace those of the last.
static BOOTS: AtomicUsize = AtomicUsize::new(0);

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

    pub fn slower(self, times: u32) -> Self {
        Self { deadline: self.deadline * times, ..self }
    }

    pub fn program(command: &str) -> Self {
        Self {
            name: command.into(),
            command: command.split(' ').map(Into::into).collect(),
            deadline: Duration::from_secs(3600),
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
        let (image, emulator) =
            (Image::unpack(&dir, system)?, Emulator::unpack(&dir, system.arch)?);
        Ok(Self { image, emulator, dir, kvm: false, memory_gib: 2, network: None, _lock: lock })
    }

    /// Gives the guest our programs, and finds out how fast it can run.
    pub fn with(mut self, programs: &Programs) -> Result<Self> {
        self.image.add(programs)?;
        if BOOTS.load(Relaxed) == 0 {
            make_empty(&Self::logs())?;
        }
        // On some virtual machines /dev/kvm opens, and then guests hang.
        let failed_before = self.dir.join("no-kvm");
        self.kvm = self.image.system.arch == Arch::Amd64
            && !failed_before.exists()
            && File::options().write(true).open("/dev/kvm").is_ok();
        if self.kvm {
            step("Trying KVM");
            let (qemu, _) = self.boot(Boot::BARE, &[])?;
            self.kvm = qemu.next_line(Instant::now() + TRIAL_DEADLINE).is_ok();
            if !self.kvm {
                File::create(failed_before)?;
            }
        }
        Ok(self)
    }

    /// Downloads it if need be.
    pub fn kernel(&self, boot: Boot<'_>) -> Result<PathBuf> {
        boot.kernel.install(&self.dir, self.image.system.arch, self.tree())
    }

    /// The files that its next boot will have.
    pub fn tree(&self) -> &Path {
        &self.image.tree
    }

    pub fn logs() -> PathBuf {
        target_dir().join("guest/logs")
    }

    /// Where the output of a scenario's latest run is.
    pub fn log(scenario: &str) -> PathBuf {
        Self::logs().join(format!("{}.log", scenario.replace("::", ".")))
    }

    /// Runs one job, and passes on each line of its output.
    pub fn show(&self, boot: Boot<'_>, job: &Job, output: impl FnMut(&str)) -> Result<()> {
        self.announce(boot);
        let (qemu, console) = self.boot(boot, std::slice::from_ref(job))?;
        let verdict = verdict::await_for(job.deadline, |by| qemu.next_line(by), output);
        match verdict.with_console(&fs::read(&console)?) {
            Verdict::Passed => Ok(()),
            verdict => bail!("{} {verdict}; the console log is {}", job.name, console.display()),
        }
    }

    /// Runs every job, and returns a line on each that did not end as it should. A failure
    /// may leave a guest in any state, so unless it was expected the next job gets a new one.
    pub fn run_all(&self, boot: Boot<'_>, mut jobs: &[Job]) -> Result<Vec<String>> {
        let (mut wrong, mut has_repeated) = (Vec::new(), false);
        while !jobs.is_empty() {
            self.announce(boot);
            let (qemu, console) = self.boot(boot, jobs)?;
            if qemu.next_line(Instant::now() + BOOT_DEADLINE).is_err() {
                let why = format!("had no guest to run in: see {}", console.display());
                wrong.extend(jobs.iter().map(|job| format!("{} {why}", job.name)));
                break;
            }
            while let Some((job, later_jobs)) = jobs.split_first() {
                let (began, mut output) = (Instant::now(), String::new());
                let verdict = verdict::await_for(
                    job.deadline,
                    |by| qemu.next_line(by),
                    |line| output.extend([line, "\n"]),
                );
                let console_text = fs::read(&console)?;
                if !self.kvm
                    && verdict::is_emulator_fault(&console_text)
                    && !std::mem::replace(&mut has_repeated, true)
                {
                    println!(
                        "{} ... is run again, as QEMU crashed the guest: see {}",
                        job.name,
                        console.display()
                    );
                    break;
                }
                jobs = later_jobs;
                let verdict = verdict.with_console(&console_text);
                fs::write(Self::log(&job.name), &output)?;
                println!("{} ... {verdict} in {} s", job.name, began.elapsed().as_secs());
                let is_right = match job.unguarded {
                    true => verdict == Verdict::Failed && failed_its_own_check(&output),
                    false => verdict == Verdict::Passed,
                };
                if !is_right {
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
    pub fn sum_up(tier: &str, count: usize, wrong: &[String]) -> Result<()> {
        wrong.iter().for_each(|line| println!("FAILED {line}"));
        println!("{tier}: {} passed, {} failed", count.saturating_sub(wrong.len()), wrong.len());
        ensure!(wrong.is_empty(), "the logs are in {}", Self::logs().display());
        Ok(())
    }

    /// Starts a job that goes on, with these files beside the programs, and waits until it says
    /// `ready`.
    pub fn serve(&self, boot: Boot<'_>, job: &Job, files: &Programs) -> Result<Qemu> {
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

    fn announce(&self, boot: Boot<'_>) {
        step(&format!(
            "Booting a guest ({}, {})",
            boot.name,
            if self.kvm { "KVM" } else { "emulated" }
        ));
    }

    fn boot(&self, boot: Boot<'_>, jobs: &[Job]) -> Result<(Qemu, PathBuf)> {
        let jobs: Vec<_> = jobs
            .iter()
            .map(|job| json!({ "command": job.command, "unguarded": job.unguarded }))
            .collect();
        let number = BOOTS.fetch_add(1, Relaxed) + 1;
        let console_log = Self::logs().join(format!("console-{number}.log"));
        File::create(&console_log)?;
        let machine = Machine {
            emulator: &self.emulator,
            kernel: self.kernel(boot)?,
            boot,
            disks: self.image.disks(&serde_json::to_string(&jobs)?)?,
            console_log: &console_log,
            kvm: self.kvm,
            memory_gib: self.memory_gib,
            network: self.network.as_deref(),
        };
        Ok((machine.start()?, console_log))
    }
}
