//! Making a new workload below an offline root, for `levee exec`.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::cgroup::Cgroup;
use crate::cgroup::systemd::slice_path;
use crate::sys;

/// The names of root's jobs begin so, unless they are given one.
pub const JOB_PREFIX: &str = "levee-exec-";
const SCOPE_DEADLINE: Duration = Duration::from_secs(8);

/// An offline root, by its path from the top of the hierarchy.
#[derive(Clone, Debug)]
pub struct Entrance(pub String);

impl Entrance {
    /// The root's name, if it is a slice. systemd owns its slices, so it must make the job's cgroup.
    pub fn slice(&self) -> Option<&str> {
        let slice = self.0.rsplit('/').next().filter(|last| last.ends_with(".slice"));
        slice.filter(|_| Path::new("/run/systemd/system").exists())
    }

    /// Returns the path of the cgroup for the job of this name.
    pub fn cgroup_of(&self, name: &str) -> String {
        format!("{}/{name}{}", self.0, self.slice().map_or("", |_| ".scope"))
    }

    /// Returns a command that runs its further arguments in a new scope unit.
    pub fn in_scope(&self, name: &str, max_tasks: Option<u64>) -> Result<Command> {
        let (root, slice) = (&self.0, self.slice().unwrap_or_default());
        ensure!(
            slice_path(slice).join("/") == *root,
            "{root} is not a slice of the system's service manager"
        );
        let help =
            Command::new("systemd-run").arg("--help").output().context("running systemd-run")?;
        // Versions that have the option may otherwise replace a `$` in the arguments.
        let expands = String::from_utf8_lossy(&help.stdout).contains("--expand-environment");
        let mut command = Command::new("systemd-run");
        command
            .args(["--scope", "--quiet", "--collect"])
            .args(expands.then_some("--expand-environment=no"))
            .args(max_tasks.map(|most| format!("--property=TasksMax={most}")));
        command.args([format!("--slice={slice}"), format!("--unit={name}"), "--".into()]);
        Ok(command)
    }

    /// Makes the job's cgroup, in a root that is not a slice. Nothing stays behind to remove a job's
    /// cgroup, so this also removes the empty ones for which `has_ended` is true.
    pub fn make_cgroup(&self, name: &str, has_ended: impl Fn(&str) -> bool) -> Result<Cgroup> {
        let top = Cgroup::root()?;
        fs::create_dir_all(top.handle_path().join(&self.0))?;
        let root = top.open(&self.0)?;
        for (_, child) in root.children()? {
            // A job of the same name gets a new cgroup, so that no limit or deadline passes on to it.
            if child.to_str().is_some_and(|child| child == name || has_ended(child)) {
                let _ = fs::remove_dir(root.handle_path().join(child));
            }
        }
        // Not beside other jobs: the controller would miss what they have charged already.
        if root.children()?.is_empty() {
            root.enable("memory")?;
        }
        fs::create_dir(root.handle_path().join(name))
            .context("a workload of that name may be running")?;
        Ok(root.open(name)?)
    }

    /// Makes a scope unit, and has `fill` move a process into its cgroup. A scope ends with its last
    /// process, so a `cat` keeps it alive until then.
    pub fn fill_scope(
        &self,
        name: &str,
        max_tasks: Option<u64>,
        fill: impl FnOnce(&Cgroup) -> Result<()>,
    ) -> Result<()> {
        let mut command = self.in_scope(name, max_tasks)?;
        command.arg("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut keeper = sys::without_oom_exemption(&mut command).spawn()?;
        let filled = (|| {
            let (input, output) =
                keeper.stdin.as_mut().zip(keeper.stdout.as_ref()).context("it has no pipes")?;
            input.write_all(b"\n")?;
            let mut echo = [PollFd::new(std::os::fd::AsFd::as_fd(output), PollFlags::POLLIN)];
            poll(&mut echo, PollTimeout::try_from(SCOPE_DEADLINE)?)?;
            ensure!(
                echo[0].revents() == Some(PollFlags::POLLIN),
                "systemd did not start {name}.scope: a workload of that name may be running"
            );
            fill(&Cgroup::root()?.open(self.cgroup_of(name))?)
        })();
        let _ = keeper.kill().and_then(|()| keeper.wait());
        filled
    }
}
