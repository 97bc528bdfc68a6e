//! Runs the guest's jobs and reports a verdict for each: as PID 1, or as a service of systemd.

mod alter;

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{self, Command};

use anyhow::Result;
use levee_tests::{PROGRAMS, UNGUARDED, ensure_guest, kernel, run};
use nix::mount::{MsFlags, mount};
use nix::sys::reboot::{RebootMode, reboot};
use nix::sys::wait::wait;
use serde::Deserialize;

#[derive(Deserialize)]
struct Job {
    command: Vec<String>,
    unguarded: bool,
}

fn main() -> Result<()> {
    if process::id() == 1 {
        return be_init();
    }
    ensure_guest()?;
    kernel::write("/proc/self/oom_score_adj", -1000)?;
    for module in ["", "_ring", "_pci_legacy_dev", "_pci_modern_dev", "_pci"] {
        kernel::load_module(&format!("drivers/virtio/virtio{module}"))?;
    }
    kernel::load_module("drivers/block/virtio_blk")?;
    mount_new("/dev/vda", "/scratch", "ext4")?;
    run("busybox ip link set lo up")?;

    let wrapper = alter::as_the_command_line_asks()?;

    let port = if cfg!(target_arch = "aarch64") { "/dev/ttyAMA1" } else { "/dev/ttyS1" };
    let mut port = File::options().write(true).open(port)?;
    writeln!(port, "Linux {}", fs::read_to_string("/proc/sys/kernel/osrelease")?.trim())?;
    let programs = Path::new(PROGRAMS);
    for Job { command, unguarded } in
        serde_json::from_slice::<Vec<Job>>(&fs::read(programs.join("jobs"))?)?
    {
        let program = format!("{PROGRAMS}/{}", command[0]);
        let words: Vec<_> = wrapper.iter().chain([&program]).chain(&command[1..]).collect();
        let mut job = Command::new(words[0]);
        job.args(&words[1..]).envs(unguarded.then_some((UNGUARDED, "1")));
        let passed = job.stdout(port.try_clone()?).stderr(port.try_clone()?).status()?.success();
        writeln!(port, "LEVEE-VERDICT {}", if passed { "pass" } else { "fail" })?;
    }
    // Closing the port waits until all has been sent.
    drop(port);
    match reboot(RebootMode::RB_POWER_OFF)? {}
}

/// Mounts what a bare host has, starts the runner, and reaps orphans. If the runner fails, so does
/// this, and the kernel panics.
fn be_init() -> Result<()> {
    mount_new("proc", "/proc", "proc")?;
    ensure_guest()?;
    for (kind, place) in
        [("sysfs", "/sys"), ("devtmpfs", "/dev"), ("tmpfs", "/run"), ("tmpfs", "/tmp")]
    {
        mount_new(kind, place, kind)?;
    }
    mount_cgroups()?;
    let mut runner = Command::new(std::env::current_exe()?);
    let runner = runner.env("PATH", format!("/usr/sbin:/usr/bin:{PROGRAMS}")).spawn()?.id();
    while wait()?.pid().map(|pid| pid.as_raw() as u32) != Some(runner) {}
    anyhow::bail!("the runner has ended")
}

fn mount_cgroups() -> Result<()> {
    let Some(layout) = kernel::argument("levee.cgroups") else {
        return mount_new("cgroup2", "/sys/fs/cgroup", "cgroup2");
    };
    mount_new("tmpfs", "/sys/fs/cgroup", "tmpfs")?;
    if layout == "hybrid" {
        fs::create_dir(kernel::cgroup("unified"))?;
        mount_new("cgroup2", "/sys/fs/cgroup/unified", "cgroup2")?;
    }
    for controllers in kernel::LEGACY_HIERARCHIES {
        let place = kernel::cgroup(controllers);
        fs::create_dir(&place)?;
        mount(Some("cgroup"), &place, Some("cgroup"), MsFlags::empty(), Some(controllers))?;
    }
    // As systemd does. Since Linux 5.11 there is no other way.
    kernel::write(kernel::cgroup("memory/memory.use_hierarchy"), 1)
}

fn mount_new(source: &str, place: &str, kind: &str) -> Result<()> {
    Ok(mount(Some(source), place, Some(kind), MsFlags::empty(), None::<&str>)?)
}
