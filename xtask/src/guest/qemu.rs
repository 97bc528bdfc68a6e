//! One QEMU process. It is killed when dropped.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};

use super::{Boot, Cpus};
use crate::debian::{self, Arch};
use crate::shell::tied;

/// QEMU emulates `rep movsb` a byte at a time, so the guest must not be told that it is fast.
/// Linux 6.1 hangs if it is told of FSRM without ERMS.
const EMULATED_CPU: &str = "max,erms=off,fsrm=off,fsrs=off,la57=off";

/// Makes a disk that can be contended.
const SLOW: &str = ",throttling.iops-total=500,throttling.bps-total=20000000";

/// Debian 13's QEMU, whatever the host has. When one emulated CPU patches code that another is
/// running, as attaching a probe does, QEMU 7.2 can keep the stale translation and crash the guest.
pub struct Emulator {
    usr: PathBuf,
    arch: Arch,
}

impl Emulator {
    pub fn unpack(dir: &Path, arch: Arch) -> Result<Self> {
        let (tree, package) = match arch {
            Arch::Amd64 => (dir.join("qemu"), "qemu-system-x86"),
            Arch::Arm64 => (dir.join("qemu-arm"), "qemu-system-arm"),
        };
        debian::unpack(&tree, (Arch::Amd64, package), "QEMU")?;
        Ok(Self { usr: tree.join("usr"), arch })
    }

    /// With its own loader, libraries and firmware.
    fn command(&self) -> Command {
        let mut qemu = tied(self.usr.join("lib64/ld-linux-x86-64.so.2"));
        qemu.arg("--library-path").arg(self.usr.join("lib/x86_64-linux-gnu"));
        match self.arch {
            Arch::Amd64 => qemu.arg(self.usr.join("bin/qemu-system-x86_64")),
            Arch::Arm64 => qemu.arg(self.usr.join("bin/qemu-system-aarch64")).args(["-M", "virt"]),
        };
        qemu.arg("-L")
            .arg(self.usr.join("share/seabios"))
            .arg("-L")
            .arg(self.usr.join("share/qemu"));
        qemu
    }
}

pub struct Machine<'a> {
    pub emulator: &'a Emulator,
    pub kernel: PathBuf,
    pub boot: Boot<'a>,
    pub disks: [PathBuf; 3],
    pub console_log: &'a Path,
    pub kvm: bool,
    pub memory_gib: u32,
    /// QEMU's `-netdev`, for a guest in a network namespace of its own. Others have no network.
    pub network: Option<&'a str>,
}

pub struct Qemu {
    process: Child,
    lines: Receiver<String>,
}

impl Machine<'_> {
    /// The first serial port is the kernel's console, and the second carries the jobs' output, so
    /// that a kernel message can never split a verdict.
    pub fn start(&self) -> Result<Qemu> {
        // QEMU reads a comma in a value as the end of it, unless doubled.
        let option = |path: &Path| path.display().to_string().replace(',', ",,");
        let (cpu, console) = match self.emulator.arch {
            Arch::Amd64 => (EMULATED_CPU, "ttyS0"),
            Arch::Arm64 => ("cortex-a72", "ttyAMA0"),
        };
        // QEMU emulates an AMD CPU by default, and cannot give that SMT siblings.
        let cpu = format!(
            "{cpu}{}",
            if self.boot.cpus == Cpus::Smt { ",vendor=GenuineIntel" } else { "" }
        );
        let accelerator = if self.kvm { ["kvm", "host"] } else { ["tcg,thread=multi", &cpu] };
        // Without the last two, an emulated guest spends much of its time on barriers and timers.
        let arguments = format!(
            "console={console} loglevel=5 panic=-1 oops=panic root=/dev/nvme0n1 rootwait rw \
             init=/opt/levee/guest-init levee.guest {} mitigations=off tsc=reliable",
            self.boot.arguments
        );
        let (cpus, nodes, layout) = match self.boot.cpus {
            Cpus::Two => (2, 1, String::new()),
            Cpus::Smt => (8, 2, ",sockets=2,cores=2,threads=2".into()),
            Cpus::Many => (255, 1, String::new()),
            Cpus::Spread { cpus, nodes } => (cpus, nodes, format!(",sockets={nodes}")),
        };
        let mut qemu = self.emulator.command();
        qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"])
            .args(["-accel", accelerator[0], "-cpu", accelerator[1]])
            .args(["-smp", &format!("{cpus}{layout}")])
            // Memory that the host has yet to provide is several times slower to touch.
            .args(["-m", &format!("{}G", self.memory_gib), "-mem-prealloc"])
            .args(["-chardev", &format!("file,id=console,path={}", option(self.console_log))])
            .args(["-serial", "chardev:console", "-serial", "stdio"])
            .args(["-append", &arguments, "-kernel"])
            .arg(&self.kernel);
        for node in (0..nodes).filter(|_| nodes > 1) {
            let (size, count) = (self.memory_gib * 1024 / nodes, cpus / nodes);
            let first = node * count;
            let cpus = format!("{first}-{}", first + count - 1);
            qemu.args(["-object", &format!("memory-backend-ram,id=ram{node},size={size}M")]);
            qemu.args(["-numa", &format!("node,memdev=ram{node},cpus={cpus}")]);
        }
        if let Some(network) = self.network {
            qemu.args([
                "-netdev",
                &format!("{network},id=net"),
                "-device",
                "virtio-net-pci,netdev=net",
            ]);
        }
        // The kernel has NVMe built in, but numbers such disks in no fixed order.
        let (root, slow) = match self.boot.has_multipath {
            true => {
                qemu.args([
                    "-device",
                    "nvme-subsys,id=paths",
                    "-device",
                    "nvme,serial=levee,subsys=paths",
                ]);
                // Namespaces have no fixed order either, so the scenario attaches the second.
                ("nvme-ns,nsid=1", "nvme-ns,nsid=2,detached=on")
            }
            false => ("nvme,serial=levee", "virtio-blk-pci,request-merging=off"),
        };
        let devices = [(root, ""), ("virtio-blk-pci", ""), (slow, SLOW)];
        for (index, (disk, (device, limit))) in self.disks.iter().zip(devices).enumerate() {
            qemu.args([
                "-drive",
                &format!(
                    "id=disk{index},if=none,format=raw,cache=unsafe,file={}{limit}",
                    option(disk)
                ),
            ]);
            qemu.args(["-device", &format!("{device},drive=disk{index}")]);
        }
        let mut process =
            qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("starting QEMU")?;

        let output = BufReader::new(process.stdout.take().context("QEMU has no output")?);
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = output.split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| {
                sender.send(String::from_utf8_lossy(&line).trim_end().to_owned())
            })
        });
        Ok(Qemu { process, lines })
    }
}

impl Qemu {
    /// `Disconnected` once the guest has stopped.
    pub fn next_line(&self, deadline: Instant) -> Result<String, RecvTimeoutError> {
        let left = deadline.checked_duration_since(Instant::now());
        self.lines.recv_timeout(left.ok_or(RecvTimeoutError::Timeout)?)
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
