//! Handles on cgroups. Their files have the names and formats of v2, whichever version is mounted.
//!
//! Everything goes through an open directory, so a cgroup that is removed and made again under the
//! same name is never mistaken for the old one.

mod confinement;
mod cpu;
pub(crate) mod cpuset;
mod freezer;
mod kept;
mod legacy;
mod memory;
pub(crate) mod numa;
mod oom_score;
mod processes;
mod protection;
mod stats;
pub(crate) mod systemd;
mod tree;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use levee_policies::units::{CgroupId, Name};
use nix::dir::{Dir, Type};
use nix::fcntl::{OFlag, openat};
use nix::libc;
use nix::sys::stat::{Mode, fstat};
use rustix::fs::{XattrFlags, fgetxattr, fremovexattr, fsetxattr};

use self::tree::Tree;

pub use kept::KeptFiles;
pub use protection::ProtectedCache;
pub use stats::{keyed, lines, number, number_list};

/// Nesting beyond this is not visited, which keeps a workload from exhausting the stack.
const MAX_NESTING: usize = 64;
const DIRECTORY: OFlag = OFlag::O_DIRECTORY.union(OFlag::O_CLOEXEC);

#[derive(Debug)]
pub struct Cgroup {
    dir: OwnedFd,
    id: CgroupId,
    /// The path relative to the root cgroup, whose own path is empty.
    path: PathBuf,
    tree: Arc<Tree>,
    /// On cgroup v1, the directories with the same path in the other hierarchies, indexed by
    /// [`tree::LegacyHierarchy`].
    twins: [OnceLock<OwnedFd>; 2],
}

impl Cgroup {
    fn new(dir: OwnedFd, path: PathBuf, tree: Arc<Tree>) -> io::Result<Self> {
        Ok(Self { id: CgroupId(fstat(&dir)?.st_ino), dir, path, tree, twins: Default::default() })
    }

    /// Opens the descendant at `path`, which is relative to this cgroup.
    pub fn open(&self, path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        let dir = openat(&self.dir, path, DIRECTORY, Mode::empty())?;
        Self::new(dir, self.path.join(path), self.tree.clone())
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

    /// The user who may make cgroups below this one.
    pub(crate) fn owner(&self) -> io::Result<u32> {
        Ok(fstat(&self.dir)?.st_uid)
    }

    /// A path that leads to this very directory for as long as the handle is open.
    pub fn handle_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.dir.as_raw_fd()).into()
    }

    pub fn children(&self) -> io::Result<Vec<(CgroupId, OsString)>> {
        let mut children = Vec::new();
        // A directory has two links, plus one for each subdirectory. Most cgroups have no children.
        if fstat(&self.dir)?.st_nlink == 2 {
            return Ok(children);
        }
        for entry in Dir::openat(&self.dir, ".", DIRECTORY, Mode::empty())? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if entry.file_type() == Some(Type::Directory) && name != "." && name != ".." {
                children.push((CgroupId(entry.ino()), name.to_owned()));
            }
        }
        Ok(children)
    }

    /// Opens the cgroup's children, skipping any that vanish before they are opened.
    pub fn open_children(&self) -> impl Iterator<Item = Self> {
        self.children().unwrap_or_default().into_iter().flat_map(|(_, name)| self.open(name))
    }

    /// Calls `visit` for this cgroup and for each one below it, parents first.
    pub fn walk(&self, visit: &mut impl FnMut(&Self)) {
        self.walk_down(MAX_NESTING, visit);
    }

    fn walk_down(&self, levels: usize, visit: &mut impl FnMut(&Self)) {
        visit(self);
        if levels > 0 {
            self.open_children().for_each(|child| child.walk_down(levels - 1, visit));
        }
    }

    /// Reads an extended attribute of the cgroup's directory. Levee records there what it must
    /// undo, since an attribute needs no disk, outlives the agent, and is removed with the cgroup.
    fn attribute(&self, name: &str) -> Option<String> {
        let mut value = [0; 16];
        let length = fgetxattr(&self.dir, name, &mut value[..]).ok()?;
        String::from_utf8(value[..length].into()).ok()
    }

    fn set_attribute(&self, name: &str, value: &str) -> io::Result<()> {
        Ok(fsetxattr(&self.dir, name, value.as_bytes(), XattrFlags::empty())?)
    }

    fn remove_note(&self, name: &str) {
        // This fails only if the attribute or the cgroup no longer exists.
        let _ = fremovexattr(&self.dir, name);
    }

    pub fn read(&self, file: &str) -> io::Result<String> {
        if self.is_legacy() { self.read_legacy(file) } else { read(&self.dir, file) }
    }

    /// Enables a controller for the cgroup's children, if the cgroup has it and they do not.
    pub fn enable(&self, controller: &str) -> io::Result<()> {
        let lists =
            |file| self.read(file).is_ok_and(|it| it.split_whitespace().any(|it| it == controller));
        // Below the root, a cgroup with processes of its own would refuse, or turn threaded.
        if lists("cgroup.subtree_control")
            || !lists("cgroup.controllers")
            || (self.full_path().parent().is_some() && self.has_own_processes())
        {
            return Ok(());
        }
        self.write("cgroup.subtree_control", &format!("+{controller}"))
    }

    pub fn write(&self, file: &str, value: &str) -> io::Result<()> {
        if self.is_legacy() {
            self.write_legacy(file, value)
        } else {
            write(&self.dir, file, value)
        }
    }

    /// Writes a file of cgroup v2, and does not try again if a signal interrupts that.
    pub(crate) fn write_once(&self, file: &str, value: &str) -> io::Result<()> {
        open_file(&self.dir, file, OFlag::O_WRONLY)?.write(value.as_bytes()).map(drop)
    }
}

fn read(dir: &OwnedFd, file: impl AsRef<Path>) -> io::Result<String> {
    // The buffer holds `memory.stat` in one read. `take` avoids a query for the file's size.
    let mut text = String::with_capacity(4096);
    open_file(dir, file, OFlag::O_RDONLY)?.take(u64::MAX).read_to_string(&mut text)?;
    Ok(text)
}

fn write(dir: &OwnedFd, file: &str, value: &str) -> io::Result<()> {
    open_file(dir, file, OFlag::O_WRONLY)?.write_all(value.as_bytes())
}

fn open_file(dir: &OwnedFd, file: impl AsRef<Path>, access: OFlag) -> io::Result<File> {
    Ok(openat(dir, file.as_ref(), access | OFlag::O_CLOEXEC, Mode::empty())?.into())
}

/// Whether an error means only that the cgroup has been removed.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV))
}
