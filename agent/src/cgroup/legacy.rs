//! Cgroup v1, shown as v2.
//!
//! The memory hierarchy stands for the whole. A cgroup's CPU files are those of its twin, which has
//! the same path in the `cpu,cpuacct` hierarchy. Whatever v1 lacks reads as a missing file.

use std::io;
use std::os::fd::OwnedFd;

use nix::errno::Errno;
use nix::fcntl::openat;
use nix::sys::stat::Mode;

use super::{Cgroup, DIRECTORY, read, write};

/// No limit is shown as the most pages that a counter can hold.
const UNLIMITED: u64 = 1 << 62;

impl Cgroup {
    pub(super) fn read_legacy(&self, file: &str) -> io::Result<String> {
        let own = |file| read(&self.dir, file);
        let twin = |file| read(self.twin()?, file);
        Ok(match file {
            "cgroup.events" => {
                let is_populated = !own("cgroup.procs")?.is_empty() || !self.pids()?.is_empty();
                format!("populated {}", u8::from(is_populated))
            }
            "memory.current" => own("memory.usage_in_bytes")?,
            "memory.max" => match number(&own("memory.limit_in_bytes")?)? {
                UNLIMITED.. => "max".into(),
                limit => limit.to_string(),
            },
            "memory.events" => {
                format!("high 0\nmax {}{}", own("memory.failcnt")?, own("memory.oom_control")?)
            }
            "memory.stat" => {
                let stat = own(file)?.replace("mapped_file", "file_mapped");
                let totals = stat.split_inclusive('\n').filter_map(|it| it.strip_prefix("total_"));
                // It does not say how much kernel memory can be reclaimed. Most of it usually can.
                let kernel = own("memory.kmem.usage_in_bytes").unwrap_or("0".into());
                totals.chain(["slab_reclaimable ", &kernel]).collect()
            }
            "cpu.stat" => {
                format!("usage_usec {}\n{}", number(&twin("cpuacct.usage")?)? / 1000, twin(file)?)
            }
            "cpu.max" => {
                let quota = twin("cpu.cfs_quota_us")?.trim().replace("-1", "max");
                format!("{quota} {}", twin("cpu.cfs_period_us")?)
            }
            // Shares are not scaled, so that they can be put back exactly. The least is 2.
            "cpu.weight" => match number(&twin("cpu.shares")?)? {
                ..=2 => "1".into(),
                shares => shares.to_string(),
            },
            "cpu.idle" => twin(file)?,
            _ => own(file)?,
        })
    }

    pub(super) fn write_legacy(&self, file: &str, value: &str) -> io::Result<()> {
        let limit = value.split(' ').next().unwrap_or(value).replace("max", "-1");
        match file {
            "memory.max" => write(&self.dir, "memory.limit_in_bytes", &limit),
            "cpu.max" => write(self.twin()?, "cpu.cfs_quota_us", &limit),
            "cpu.weight" => write(self.twin()?, "cpu.shares", value),
            "cpu.idle" => write(self.twin()?, file, value),
            _ => write(&self.dir, file, value),
        }
    }

    /// It may be made after this cgroup, so it is opened at its first use.
    fn twin(&self) -> io::Result<&OwnedFd> {
        if let Some(twin) = self.twin.get() {
            return Ok(twin);
        }
        let top = self.tree.legacy.as_ref().and_then(|it| it.cpu.as_ref()).ok_or(Errno::ENOENT)?;
        let twin = openat(top, &self.full_path().join("."), DIRECTORY, Mode::empty())?;
        // While this cgroup exists, its path cannot have passed to another.
        read(&self.dir, "memory.failcnt")?;
        Ok(self.twin.get_or_init(|| twin))
    }
}

fn number(text: &str) -> io::Result<u64> {
    text.trim().parse().map_err(io::Error::other)
}
