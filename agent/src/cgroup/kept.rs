//! Files that stay open between readings. Opening and closing one costs more than reading it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use levee_policies::snapshot::Cpu;
use levee_policies::units::Bytes;
use nix::fcntl::OFlag;

use super::{Cgroup, open_file};

/// The open files of one cgroup that are read at each tick in which it has run. The kernel locks an
/// open file while it is read, so they are not part of [`Cgroup`], which the reflex thread shares.
#[derive(Default)]
pub struct KeptFiles {
    charged: Option<File>,
    cpu: Option<File>,
}

impl KeptFiles {
    /// Reads `memory.current` like [`Cgroup::charged`], but keeps the file open.
    pub fn charged(&mut self, cgroup: &Cgroup) -> Option<Bytes> {
        reread(&mut self.charged, cgroup, "memory.current").ok()?.trim_end().parse().ok().map(Bytes)
    }

    /// Reads the CPU totals like [`Cgroup::cpu`], but keeps `cpu.stat` open.
    pub fn cpu(&mut self, cgroup: &Cgroup, throttled_above: u64) -> Option<Cpu> {
        cgroup.cpu_from(&reread(&mut self.cpu, cgroup, "cpu.stat").ok()?, throttled_above)
    }
}

/// Reads a kept file from its start, opening it if needed. A file that fails is closed, so that it
/// can be opened again if its controller comes back.
fn reread(kept: &mut Option<File>, cgroup: &Cgroup, name: &str) -> io::Result<String> {
    if cgroup.is_legacy() {
        return cgroup.read(name);
    }
    let file = kept.take().map_or_else(|| open_file(&cgroup.dir, name, OFlag::O_RDONLY), Ok)?;
    let mut text = [0; 1024];
    let length = file.read_at(&mut text, 0)?;
    *kept = Some(file);
    str::from_utf8(&text[..length]).map(Into::into).map_err(io::Error::other)
}
