//! Cgroup v1, shown as v2.
//!
//! The memory hierarchy is treated as the only one. A cgroup's CPU and IO files are read from its
//! twins: the cgroups with the same path in the `cpu,cpuacct` and `blkio` hierarchies. Whatever v1
//! lacks reads as a missing file.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use levee_policies::units::CgroupId;
use nix::errno::Errno;
use nix::fcntl::openat;
use nix::sys::stat::{Mode, fstat};

use super::tree::LegacyHierarchy;
use super::{Cgroup, DIRECTORY, keyed, read, write};

/// A memory limit of this size or more means "no limit", which v1 shows as the most pages that a
/// counter can hold.
const UNLIMITED: u64 = 1 << 62;
const IO_LIMITS: [(&str, &str); 2] =
    [("rbps", "blkio.throttle.read_bps_device"), ("wbps", "blkio.throttle.write_bps_device")];
const IO_COUNTERS: [(&str, &str, &str); 4] = [
    ("rbytes", "blkio.throttle.io_service_bytes_recursive", "Read "),
    ("wbytes", "blkio.throttle.io_service_bytes_recursive", "Write "),
    ("rios", "blkio.throttle.io_serviced_recursive", "Read "),
    ("wios", "blkio.throttle.io_serviced_recursive", "Write "),
];

impl Cgroup {
    pub(super) fn read_legacy(&self, file: &str) -> io::Result<String> {
        let own = |file| read(&self.dir, file);
        let twin = |file| read(self.twin(LegacyHierarchy::Cpu)?, file);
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
                // Cgroup v1 does not say how much kernel memory can be reclaimed. Most of it usually can.
                let kernel = own("memory.kmem.usage_in_bytes").unwrap_or("0".into());
                totals.chain(["slab_reclaimable ", &kernel]).collect()
            }
            "cpu.stat" => {
                let used = number(&twin("cpuacct.usage")?)? / 1000;
                let ticks = twin("cpuacct.stat").ok().and_then(|it| keyed(&it, "system"));
                let in_kernel = ticks.unwrap_or(0) * (1_000_000 / procfs::ticks_per_second());
                format!("usage_usec {used}\nsystem_usec {in_kernel}\n{}", twin(file)?)
            }
            "cpu.max" => {
                let quota = twin("cpu.cfs_quota_us")?.trim().replace("-1", "max");
                format!("{quota} {}", twin("cpu.cfs_period_us")?)
            }
            // Shares are not scaled to weights, so that they can be restored exactly. The minimum is 2.
            "cpu.weight" => match number(&twin("cpu.shares")?)? {
                ..=2 => "1".into(),
                shares => shares.to_string(),
            },
            "cpu.idle" => twin(file)?,
            "io.max" => self.by_disk(&IO_LIMITS.map(|(key, file)| (key, file, "")))?,
            "io.stat" => self.by_disk(&IO_COUNTERS)?,
            _ => own(file)?,
        })
    }

    pub(super) fn write_legacy(&self, file: &str, value: &str) -> io::Result<()> {
        let limit = value.split(' ').next().unwrap_or(value).replace("max", "-1");
        match file {
            "memory.max" => write(&self.dir, "memory.limit_in_bytes", &limit),
            "cpu.max" => write(self.twin(LegacyHierarchy::Cpu)?, "cpu.cfs_quota_us", &limit),
            "cpu.weight" => write(self.twin(LegacyHierarchy::Cpu)?, "cpu.shares", value),
            "cpu.idle" => write(self.twin(LegacyHierarchy::Cpu)?, file, value),
            "io.max" => {
                let setting = |(key, file)| Some((file, value.split_once(&format!(" {key}="))?));
                let (file, (disk, rate)) =
                    IO_LIMITS.into_iter().find_map(setting).ok_or(Errno::EINVAL)?;
                write(
                    self.twin(LegacyHierarchy::Io)?,
                    file,
                    &format!("{disk} {}", rate.replace("max", "0")),
                )
            }
            _ => write(&self.dir, file, value),
        }
    }

    /// Fails if the twin that has `file` holds a process from outside this cgroup. Nothing makes
    /// the hierarchies agree, and such a process may be online.
    pub fn ensure_twin_matches(&self, file: &str) -> io::Result<()> {
        let kind = match file.split('.').next() {
            Some("cpu") if self.is_legacy() => LegacyHierarchy::Cpu,
            Some("io") if self.is_legacy() => LegacyHierarchy::Io,
            _ => return Ok(()),
        };
        // The twin is opened as a v2 cgroup, so that its files are read as they are.
        let twin = Self::new(self.twin(kind)?.try_clone()?, self.path.clone(), Arc::default())?;
        let strangers = || io::Result::Ok(&twin.pids()? - &self.pids()?);
        // Check twice, so that a process that was being forked, moved or reaped is not taken for an
        // outsider.
        let first = strangers()?;
        match first.is_empty() || first.is_disjoint(&strangers()?) {
            true => Ok(()),
            false => Err(io::Error::other("other work shares its path in that hierarchy")),
        }
    }

    /// Returns the id of the `blkio` cgroup under which the kernel counts this cgroup's IO. Returns
    /// `None` on v2, where IO is counted under the cgroup's own id.
    pub fn io_twin(&self) -> Option<CgroupId> {
        Some(CgroupId(fstat(self.twin(LegacyHierarchy::Io).ok()?).ok()?.st_ino))
    }

    /// Builds a v2-style line of `key=number` pairs for each disk, from v1 files that have lines of
    /// `disk [word] number`.
    fn by_disk(&self, sources: &[(&str, &str, &str)]) -> io::Result<String> {
        let mut disks = BTreeMap::<String, String>::new();
        for (key, file, word) in sources {
            for line in read(self.twin(LegacyHierarchy::Io)?, file)?.lines() {
                if let Some((disk, rest)) = line.split_once(' ')
                    && let Some(number) = rest.strip_prefix(word)
                {
                    disks.entry(disk.into()).or_default().extend([" ", key, "=", number]);
                }
            }
        }
        Ok(disks.into_iter().map(|(disk, pairs)| format!("{disk}{pairs}\n")).collect())
    }

    /// Returns the directory with the same path in another v1 hierarchy. It may be created after
    /// this cgroup, so it is opened on first use.
    fn twin(&self, kind: LegacyHierarchy) -> io::Result<&OwnedFd> {
        let opened = &self.twins[kind as usize];
        if let Some(twin) = opened.get() {
            return Ok(twin);
        }
        let top = self
            .tree
            .legacy
            .as_ref()
            .and_then(|it| it[kind as usize].as_ref())
            .ok_or(Errno::ENOENT)?;
        let twin = openat(top, &self.full_path().join("."), DIRECTORY, Mode::empty())?;
        // Check that this cgroup still exists, which proves that its path has not been reused.
        read(&self.dir, "memory.failcnt")?;
        Ok(opened.get_or_init(|| twin))
    }
}

fn number(text: &str) -> io::Result<u64> {
    text.trim().parse().map_err(io::Error::other)
}
