//! Files that stay open between readings. Opening and closing one costs more than reading it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use levee_policies::snapshot::Cpu;
use levee_policies::units::Bytes;
use nix::fcntl::OFlag;

use super::{Cgroup, open_file};

/// Those of one cgroup that are read at each tick in which it has run. The kernel locks an open
/// file while it is read, so they are not part of the handle, which the reflex shares.
#[derive(Default)]
pub struct KeptFiles {
    charged: Option<File>,
    cpu: Option<File>,
}

impl KeptFiles {
    /// As [`Cgroup::charged`].
    pub fn charged(&mut self, cgroup: &Cgroup) -> Option<Bytes> {
        reread(&mut self.charged, cgroup, "memory.current").ok()?.trim_end().parse().ok().map(Bytes)
    }

    /// As [`Cgroup::cpu`].
    pub fn cpu(&mut self, cgroup: &Cgroup, throttled_above: u64) -> Option<Cpu> {
        cgroup.cpu_from(&reread(&mut self.cpu, cgroup, "cpu.stat").ok()?, throttled_above)
    }
}

/// A file that fails is closed, since its controller may come back.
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
