//! Finding the hierarchy, and the cgroup within it that stands for the node.

use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nix::fcntl::open;
use nix::sys::stat::Mode;
use procfs::process::{MountInfo, Process};

use super::{Cgroup, DIRECTORY};

/// What the cgroups below one root have in common.
#[derive(Debug, Default)]
pub struct Tree {
    /// The root's own path in the hierarchy. It is empty unless the root is a scope.
    pub base: PathBuf,
    pub legacy: Option<Arc<Legacy>>,
    pub options: MountOptions,
}

/// The mount options of cgroup v2 that change what its memory files mean.
#[derive(Clone, Copy, Debug, Default)]
pub struct MountOptions {
    /// `memory_recursiveprot`: a cgroup's `memory.min` covers children that have none.
    pub recursive_protection: bool,
    /// `memory_hugetlb_accounting`: `memory.current` includes pages of the hugepage pool.
    pub charges_hugetlb: bool,
}

/// The cgroup v1 hierarchies that Levee uses besides the memory hierarchy.
#[derive(Clone, Copy)]
pub enum LegacyHierarchy {
    Cpu,
    Io,
}

/// The top directory of each of the other cgroup v1 hierarchies, indexed by [`LegacyHierarchy`].
type Legacy = [Option<OwnedFd>; 2];

impl Cgroup {
    /// The top of the hierarchy that has this machine's memory controller.
    pub fn root() -> Result<Self> {
        let mounts = Process::myself()?.mountinfo().context("listing mounts")?;
        let legacy = |controller| {
            let has = |it: &&MountInfo| {
                it.fs_type == "cgroup" && it.super_options.contains_key(controller)
            };
            mounts.iter().find(has).map(|mount| &*mount.mount_point)
        };
        if let Some(memory) = legacy("memory") {
            return Self::legacy_root_at(memory, legacy("cpu"), legacy("blkio"));
        }
        let mount = mounts.iter().find(|mount| mount.fs_type == "cgroup2").context(
            "cgroup v2 is not mounted, nor v1 with the memory controller: boot with \
             systemd.unified_cgroup_hierarchy=1, or run `mount -t cgroup2 none /sys/fs/cgroup`",
        )?;
        let options = MountOptions {
            recursive_protection: mount.super_options.contains_key("memory_recursiveprot"),
            charges_hugetlb: mount.super_options.contains_key("memory_hugetlb_accounting"),
        };
        let tree = Arc::new(Tree { options, ..Tree::default() });
        Ok(Self::new(open_dir(&mount.mount_point)?, PathBuf::new(), tree)?)
    }

    pub fn root_at(mount: &Path) -> Result<Self> {
        Ok(Self::new(open_dir(mount)?, PathBuf::new(), Arc::default())?)
    }

    pub fn legacy_root_at(memory: &Path, cpu: Option<&Path>, io: Option<&Path>) -> Result<Self> {
        let legacy =
            Some(Arc::new([cpu.map(open_dir).transpose()?, io.map(open_dir).transpose()?]));
        let tree = Arc::new(Tree { legacy, ..Tree::default() });
        Ok(Self::new(open_dir(memory)?, PathBuf::new(), tree)?)
    }

    /// Opens the cgroup that Levee treats as the node: `scope` if it is given, or else the machine's root.
    pub fn node(scope: Option<&Path>) -> Result<Self> {
        let root = Self::root()?;
        let Some(scope) = scope else { return Ok(root) };
        let own = Process::myself().ok().and_then(|me| root.home_of(&me));
        root.scope(scope, &own.unwrap_or_default())
    }

    /// Opens a descendant as a root of its own. A path that begins with `.` or `..` is relative to `own`.
    pub fn scope(&self, scope: &Path, own: &Path) -> Result<Self> {
        let is_relative = scope.starts_with(".") || scope.starts_with("..");
        let mut base = if is_relative { own.to_owned() } else { PathBuf::new() };
        for part in scope.strip_prefix("/sys/fs/cgroup").unwrap_or(scope).components() {
            match part {
                Component::Normal(name) => base.push(name),
                Component::ParentDir => drop(base.pop()),
                _ => {}
            }
        }
        ensure!(base.parent().is_some(), "the scope {scope:?} is the whole host: leave it out");
        let dir = self.open(&base).with_context(|| format!("cannot open the scope {base:?}"))?.dir;
        let tree = Arc::new(Tree { base, legacy: self.tree.legacy.clone(), ..*self.tree });
        Ok(Self::new(dir, PathBuf::new(), tree)?)
    }

    pub fn is_legacy(&self) -> bool {
        self.tree.legacy.is_some()
    }

    /// Whether this cgroup is a scope (a cgroup that is treated as the node), or lies within one.
    pub fn is_scoped(&self) -> bool {
        self.tree.base.parent().is_some()
    }

    /// Returns the cgroup's path from the top of the hierarchy, even if the root is a scope.
    pub fn full_path(&self) -> PathBuf {
        self.tree.base.iter().chain(&self.path).collect()
    }

    /// The path of a process's cgroup. `None` if it is outside the scope.
    pub fn home_of(&self, process: &Process) -> Option<PathBuf> {
        let cgroup = process.cgroups().ok()?.into_iter().find(|it| match self.is_legacy() {
            true => it.controllers.iter().any(|name| name == "memory"),
            false => it.hierarchy == 0,
        })?;
        let path = Path::new(cgroup.pathname.trim_start_matches('/'));
        path.strip_prefix(&self.tree.base).ok().map(Into::into)
    }
}

fn open_dir(path: &Path) -> Result<OwnedFd> {
    open(path, DIRECTORY, Mode::empty()).with_context(|| format!("opening {}", path.display()))
}
