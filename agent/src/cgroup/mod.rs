//! Handles on cgroups of the v2 hierarchy.
//!
//! Everything goes through an open directory, so a cgroup that is removed and made again under the
//! same name is never mistaken for the old one.

mod cpu;
mod memory;
mod processes;
mod stats;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use levee_policies::units::{CgroupId, Name};
use nix::dir::{Dir, Type};
use nix::fcntl::{OFlag, open, openat};
use nix::libc;
use nix::sys::stat::{Mode, fstat};
use procfs::process::Process;

pub use stats::keyed;

const DIRECTORY: OFlag = OFlag::O_DIRECTORY.union(OFlag::O_CLOEXEC);

#[derive(Debug)]
pub struct Cgroup {
    dir: OwnedFd,
    id: CgroupId,
    /// Below the root of the hierarchy, whose own path is empty.
    path: PathBuf,
}

impl Cgroup {
    /// The root of this machine's hierarchy.
    pub fn root() -> Result<Self> {
        let mounts = Process::myself()?.mountinfo().context("listing mounts")?;
        let mount = mounts.iter().find(|mount| mount.fs_type == "cgroup2").context(
            "cgroup v2 is not mounted: boot with systemd.unified_cgroup_hierarchy=1, \
             or run `mount -t cgroup2 none /sys/fs/cgroup`",
        )?;
        Self::root_at(&mount.mount_point)
    }

    pub fn root_at(mount: &Path) -> Result<Self> {
        let dir = open(mount, DIRECTORY, Mode::empty());
        let root = dir.map_err(io::Error::from).and_then(|dir| Self::new(dir, PathBuf::new()));
        root.with_context(|| format!("opening {}", mount.display()))
    }

    fn new(dir: OwnedFd, path: PathBuf) -> io::Result<Self> {
        Ok(Self { id: CgroupId(fstat(&dir)?.st_ino), dir, path })
    }

    /// A descendant.
    pub fn open(&self, path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        Self::new(openat(&self.dir, path, DIRECTORY, Mode::empty())?, self.path.join(path))
    }

    pub fn id(&self) -> CgroupId {
        self.id
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn name(&self) -> Name {
        Name::new(&self.path.to_string_lossy())
    }

    /// A path that leads to this very directory for as long as the handle is open.
    pub fn handle_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.dir.as_raw_fd()).into()
    }

    pub fn children(&self) -> io::Result<Vec<(CgroupId, OsString)>> {
        let mut children = Vec::new();
        for entry in Dir::openat(&self.dir, ".", DIRECTORY, Mode::empty())? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if entry.file_type() == Some(Type::Directory) && name != "." && name != ".." {
                children.push((CgroupId(entry.ino()), name.to_owned()));
            }
        }
        Ok(children)
    }

    pub fn read(&self, file: &str) -> io::Result<String> {
        // Large enough for `memory.stat` in one read. `take` spares the size query.
        let mut text = String::with_capacity(4096);
        self.file(file, OFlag::O_RDONLY)?.take(u64::MAX).read_to_string(&mut text)?;
        Ok(text)
    }

    /// Gives its children a controller, if it has that controller itself and they lack it.
    pub fn enable(&self, controller: &str) -> io::Result<()> {
        let lists =
            |file| self.read(file).is_ok_and(|it| it.split_whitespace().any(|it| it == controller));
        // Below the root, a cgroup with processes of its own would refuse, or turn threaded.
        if lists("cgroup.subtree_control")
            || !lists("cgroup.controllers")
            || (self.path.parent().is_some() && self.has_own_processes())
        {
            return Ok(());
        }
        self.write("cgroup.subtree_control", &format!("+{controller}"))
    }

    pub fn write(&self, file: &str, value: &str) -> io::Result<()> {
        self.file(file, OFlag::O_WRONLY)?.write_all(value.as_bytes())
    }

    fn file(&self, file: &str, access: OFlag) -> io::Result<File> {
        Ok(openat(&self.dir, file, access | OFlag::O_CLOEXEC, Mode::empty())?.into())
    }
}

/// Whether an error means only that the cgroup has been removed.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV))
}
