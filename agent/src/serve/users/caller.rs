//! The process at the other end of a user's connection, and moving it into a workload of its own.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use levee_policies::admission::MAX_JOBS_OF_A_USER;
use nix::poll::PollTimeout;
use procfs::process::Process;
use tokio::net::UnixStream;

use crate::act::entrance::Entrance;
use crate::cgroup::Cgroup;
use crate::model::owner;
use crate::model::roster::Roster;
use crate::sys::PidFd;

pub struct Caller {
    pub uid: u32,
    pub pid: i32,
    handle: PidFd,
}

impl Caller {
    pub fn of(stream: &UnixStream) -> Result<Self> {
        let peer = stream.peer_cred()?;
        // A user has thousands of these, and each would get a share of the agent.
        let subordinate_ids = fs::read_to_string("/etc/subuid").unwrap_or_default();
        ensure!(!is_in_a_range(peer.uid(), &subordinate_ids), "the caller has a subordinate id");
        let pid = peer.pid().context("the caller is in no visible PID namespace")?;
        Ok(Self { uid: peer.uid(), pid, handle: PidFd::open(pid)? })
    }

    /// Returns the path of the caller's cgroup below `root`. The process that connected may have
    /// passed the connection on and exited, so this fails unless its id is still the user's own.
    pub fn home(&self, root: &Cgroup) -> Result<PathBuf> {
        let process = Process::new(self.pid)?;
        let (status, home) = (process.status()?, root.home_of(&process));
        let is_own = [status.ruid, status.euid, status.suid] == [self.uid; 3];
        ensure!(is_own && !self.has_exited(), "the process that connected is not yours");
        home.context("your process is outside the agent's scope")
    }

    pub fn is_offline(&self, roster: &Roster) -> bool {
        let home = roster.root.as_ref().and_then(|root| self.home(root).ok()).unwrap_or_default();
        roster.offline_tops().any(|top| home.starts_with(top.path()))
    }

    fn has_exited(&self) -> bool {
        self.handle.has_exited(PollTimeout::ZERO)
    }

    /// Moves the caller into a new workload, unless that would free it of a limit. It may block.
    pub fn enter(&self, root: &Entrance, name: &str) -> Result<()> {
        let top = Cgroup::root()?;
        let confinement = top.confinement(&self.home(&top)?, Path::new(&root.0))?;
        if let Some(binding) = confinement.binding {
            bail!("only root may start a job from here, since the job would escape {binding}");
        }
        let prefix = owner::job_prefix(self.uid);
        let is_own = |child: &str| child.starts_with(&prefix);
        let jobs = top.open(&root.0).and_then(|root| Ok((root.children()?, root)));
        let running = jobs.map_or(0, |(children, root)| {
            let own = children.iter().filter(|(_, child)| child.to_str().is_some_and(is_own));
            own.filter(|(_, child)| root.open(child).is_ok_and(|job| job.is_populated())).count()
        });
        ensure!(
            running < MAX_JOBS_OF_A_USER,
            "you have {running} jobs running, which is the limit"
        );

        if root.slice().is_some() {
            return root.fill_scope(name, confinement.max_tasks, |scope| self.move_to(scope, &top));
        }
        // A user's requests are served one at a time, so an empty cgroup of theirs has ended.
        let cgroup = root.make_cgroup(name, is_own)?;
        if let Some(most) = confinement.max_tasks {
            top.open(&root.0)?.enable("pids")?;
            cgroup.write("pids.max", &most.to_string()).context("the job would escape pids.max")?;
        }
        self.move_to(&cgroup, &top)
    }

    fn move_to(&self, cgroup: &Cgroup, top: &Cgroup) -> Result<()> {
        let pid = self.pid.to_string();
        self.home(top)?;
        cgroup.write("cgroup.procs", &pid)?;
        // The kernel moves processes only by number. If the caller has exited since it was checked,
        // the number may be an online process's by now, which must not stay in an offline cgroup.
        if self.has_exited() && cgroup.pids()?.contains(&self.pid) {
            top.write("cgroup.procs", &pid)?;
        }
        Ok(())
    }
}

/// Whether any line of the form `USER:FIRST:COUNT` covers `uid`.
fn is_in_a_range(uid: u32, ranges: &str) -> bool {
    let range = |line: &str| {
        let mut numbers = line.split(':').skip(1).map(|it| it.trim().parse::<u32>().ok());
        let (first, count) = (numbers.next()??, numbers.next()??);
        Some(first..first.saturating_add(count))
    };
    ranges.lines().filter_map(range).any(|range| range.contains(&uid))
}
