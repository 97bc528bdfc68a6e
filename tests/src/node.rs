//! The guest as a host with batch work, put back as it was when the scenario ends.

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::agent::LOG;
use crate::kernel::{self, cgroup};
use crate::{Agent, Load, Workload, ensure_guest, mib, run};

/// The reserve that the cases assume.
pub const RESERVE: i64 = mib(300);

pub struct Node {
    pub reserve: i64,
    /// Whether the agent's log is printed at the end.
    shows_log: bool,
    agent: Option<Agent>,
    oom_kills_before: i64,
    cgroups: RefCell<Vec<PathBuf>>,
    undo: RefCell<Vec<String>>,
}

impl Node {
    /// With no agent yet, an empty page cache and an empty `batch` cgroup.
    pub fn new() -> Result<Self> {
        ensure_guest()?;
        nix::unistd::sync();
        kernel::write("/proc/sys/vm/drop_caches", 3)?;
        let node = Self {
            reserve: RESERVE,
            shows_log: true,
            agent: None,
            oom_kills_before: kernel::oom_kills()?,
            cgroups: RefCell::default(),
            undo: RefCell::default(),
        };
        node.cgroup("batch")?;
        Ok(node)
    }

    /// With the default rules guarding `batch`.
    pub fn guarded() -> Result<Self> {
        Self::new()?.guard("")
    }

    /// Keeps the agent's log out of the output.
    pub fn quiet(mut self) -> Self {
        self.shows_log = false;
        self
    }

    /// Raises the reserve until only about this much headroom is left, which saves filling memory.
    pub fn with_headroom(mut self, headroom: i64) -> Result<Self> {
        self.reserve = kernel::available()? - headroom;
        Ok(self)
    }

    /// Starts the agent with `--offline batch` and this configuration.
    pub fn guard(self, config: &str) -> Result<Self> {
        self.guard_with("", config, "--offline batch")
    }

    pub fn guard_with(mut self, wrapper: &str, config: &str, flags: &str) -> Result<Self> {
        self.agent = None;
        self.agent = Some(Agent::start(&mut self.command(wrapper, config, flags)?)?);
        Ok(self)
    }

    /// As [`Agent::command`], with this node's reserve.
    pub fn command(&self, wrapper: &str, config: &str, flags: &str) -> Result<Command> {
        Agent::command(wrapper, config, &format!("--memory-reserve {}B {flags}", self.reserve))
    }

    pub fn agent(&self) -> Result<&Agent> {
        self.agent.as_ref().context("no agent has been started")
    }

    /// Makes a cgroup and its ancestors, with the memory, CPU and IO controllers.
    pub fn cgroup(&self, path: &str) -> Result<PathBuf> {
        for mut dir in kernel::homes("") {
            for part in Path::new(path) {
                if !kernel::is_legacy() {
                    kernel::write(dir.join("cgroup.subtree_control"), "+memory +cpu +io")?;
                }
                dir.push(part);
                self.bare_cgroup(&dir)?;
            }
        }
        Ok(cgroup(path))
    }

    /// Takes on the removal of the cgroups that a workload has made below this one.
    pub fn adopt_children(&self, path: &str) -> Result<()> {
        let children = fs::read_dir(cgroup(path))?.flatten().map(|entry| entry.path());
        self.cgroups.borrow_mut().extend(children.filter(|it| it.is_dir()));
        Ok(())
    }

    /// Makes one cgroup, and enables no controller for it.
    pub fn bare_cgroup(&self, dir: &Path) -> Result<()> {
        if !dir.exists() {
            fs::create_dir(dir)?;
            self.cgroups.borrow_mut().push(dir.into());
        }
        Ok(())
    }

    /// An idle workload at this path. It is online unless the path is declared offline.
    pub fn idle(&self, path: &str) -> Result<Workload> {
        self.cgroup(path)?;
        Workload::spawn(path)
    }

    /// A workload that has finished `load`.
    pub fn after(&self, path: &str, load: Load) -> Result<Workload> {
        let workload = self.idle(path)?;
        workload.run(load).map(|_| workload)
    }

    /// A workload that has begun `load`.
    pub fn start(&self, path: &str, load: Load) -> Result<Workload> {
        let workload = self.idle(path)?;
        workload.start(load).map(|()| workload)
    }

    /// All of these share the second CPU.
    pub fn pinned_spinner(&self, path: &str) -> Result<Workload> {
        let workload = self.after(path, Load::Spin(1, 0))?;
        workload.run(Load::spinners(1)).map(|_| workload)
    }

    /// Offline workloads that sit still.
    pub fn bystanders(&self, count: usize, size: i64) -> Result<Vec<Workload>> {
        (0..count)
            .map(|index| self.after(&format!("batch/bystander-{index}"), Load::resident(size)))
            .collect()
    }

    /// A file of zeroes on the scratch disk, all holes, so that it fills the cache at full speed.
    pub fn sparse_file(&self, size: i64) -> Result<PathBuf> {
        self.sparse_file_named("sparse", size)
    }

    pub fn sparse_file_named(&self, name: &str, size: i64) -> Result<PathBuf> {
        let path = Path::new("/scratch").join(name);
        fs::File::create(&path)?.set_len(size as u64)?;
        Ok(path)
    }

    /// Runs a command now, and another when the scenario ends.
    pub fn change(&self, command: &str, undo: &str) -> Result<()> {
        run(command).map(|_| self.at_end(undo))
    }

    /// Changes a kernel setting until the scenario ends.
    pub fn sysctl(&self, name: &str, value: impl std::fmt::Display) -> Result<()> {
        let old = kernel::read(format!("/proc/sys/{}", name.replace('.', "/")))?;
        self.change(
            &format!("busybox sysctl {name}={value}"),
            &format!("busybox sysctl {name}={old}"),
        )
    }

    pub fn at_end(&self, command: &str) {
        self.undo.borrow_mut().push(command.into());
    }

    pub fn headroom(&self) -> Result<i64> {
        Ok(kernel::available()? - self.reserve)
    }

    pub fn kernel_oom_kills(&self) -> Result<i64> {
        Ok(kernel::oom_kills()? - self.oom_kills_before)
    }

    fn clean_up(&mut self) -> Result<()> {
        // Workloads first: detaching a probe waits for any task that never leaves the kernel.
        let mut cgroups = self.cgroups.take();
        cgroups.retain(|dir| kill_all_in(dir).is_ok());
        self.agent = None;
        if self.shows_log {
            print!("{}", fs::read_to_string(LOG).unwrap_or_default());
        }
        // A scenario may have undone its change already.
        let mut undo = self.undo.take();
        undo.reverse();
        undo.retain(|command| run(command).is_err());
        for dir in cgroups.iter().rev() {
            crate::set_up_until("a cgroup to empty", || {
                Ok(!dir.exists() || fs::remove_dir(dir).is_ok())
            })?;
        }
        // A mount is busy until its users have gone.
        undo.iter().for_each(|command| drop(run(command)));
        for dir in ["/scratch", "/tmp"] {
            for file in fs::read_dir(dir)?.flatten().filter(|entry| entry.path().is_file()) {
                fs::remove_file(file.path())?;
            }
        }
        run(&format!("busybox rm -rf {LOG} /run/levee /var/lib/levee")).map(drop)
    }
}

fn kill_all_in(dir: &Path) -> Result<()> {
    // Old kernels lack this file, and a scenario may have hidden it.
    if kernel::write(dir.join("cgroup.kill"), 1).is_ok() {
        return Ok(());
    }
    for pid in kernel::read(dir.join("cgroup.procs"))?.lines() {
        let _ = kill(Pid::from_raw(pid.parse()?), Signal::SIGKILL);
    }
    Ok(())
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Err(error) = self.clean_up() {
            // The next scenario must not run in what is left.
            eprintln!("cannot clean up: {error:#}");
            std::process::exit(1);
        }
    }
}
