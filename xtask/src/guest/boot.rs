//! The ways of starting a guest.

use super::Kernel;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Boot<'a> {
    pub name: &'a str,
    pub kernel: Kernel<'a>,
    /// For the kernel. Those that begin with `levee.` are for the guest's init.
    pub arguments: &'a str,
    pub cpus: Cpus,
    /// The slow disk is an NVMe namespace with native multipath, and not a virtio disk.
    pub has_multipath: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cpus {
    Two,
    /// Two NUMA nodes of two cores, each with two threads.
    Smt,
    /// The most that QEMU's machine has.
    Many,
    /// This many CPUs, shared evenly among this many NUMA nodes.
    Spread {
        cpus: u32,
        nodes: u32,
    },
}

impl<'a> Boot<'a> {
    pub const BARE: Self = Self {
        name: "bare",
        kernel: Kernel::Own,
        arguments: "",
        cpus: Cpus::Two,
        has_multipath: false,
    };
    /// Only two are started, but the kernel sizes per-CPU memory for all.
    pub const MANY_CPUS: Self = Self { cpus: Cpus::Many, ..Self::with("255 CPUs", "maxcpus=2") };
    pub const PSI_OFF: Self = Self::with("psi=0", "psi=0");
    pub const SYSTEMD: Self =
        Self::with("systemd", "init=/usr/lib/systemd/systemd systemd.unit=jobs.service apparmor=0");
    pub const NUMA: Self =
        Self { cpus: Cpus::Spread { cpus: 2, nodes: 2 }, ..Self::with("2 NUMA nodes", "") };
    pub const SMT: Self = Self { cpus: Cpus::Smt, ..Self::with("2 NUMA nodes with SMT", "") };
    /// An idle CPU spins, so that the host's load is the same whatever the guest does.
    pub const POLLING: Self = Self::with("idle=poll", "idle=poll");
    pub const MULTIPATH: Self = Self { has_multipath: true, ..Self::with("NVMe multipath", "") };
    pub const LEGACY: Self = Self::with("cgroup v1 on 6.1", "levee.cgroups=v1").on(Kernel::V6_1);

    pub const fn with(name: &'a str, arguments: &'a str) -> Self {
        Self { name, arguments, ..Self::BARE }
    }

    pub const fn on(self, kernel: Kernel<'a>) -> Self {
        Self { kernel, ..self }
    }

    /// A scenario's module chooses.
    pub fn of(scenario: &str) -> Self {
        match scenario.rsplit("::").nth(1) {
            _ if scenario.starts_with("operate::") || scenario.starts_with("containers::") => {
                Self::SYSTEMD
            }
            Some("psi_off") => Self::PSI_OFF,
            Some("systemd") => Self::SYSTEMD,
            Some("numa") => Self::NUMA,
            Some("smt") => Self::SMT,
            Some("multipath") => Self::MULTIPATH,
            Some("legacy") => Self::LEGACY,
            _ => Self::BARE,
        }
    }
}
