//! Thousands of jobs that cost the guest little.

use std::io::Write;
use std::process::{Child, Command, Stdio};

use anyhow::Result;
use nix::sys::resource::{Resource, setrlimit};

use crate::Node;
use crate::kernel::cgroup;

/// Jobs of one small process each, which sleeps until it is written to.
#[derive(Default)]
pub struct Crowd(Vec<Child>);

impl Crowd {
    /// Starts jobs below `parent` until `count` have been started.
    pub fn grow_to(&mut self, node: &Node, parent: &str, count: usize) -> Result<()> {
        setrlimit(Resource::RLIMIT_NOFILE, 32768, 32768)?;
        node.cgroup(&format!("{parent}/job-0"))?;
        for number in self.0.len()..count {
            let home = cgroup(&format!("{parent}/job-{number}"));
            node.bare_cgroup(&home)?;
            // The process moves before it starts its program, so that its memory is the job's.
            let script = format!("echo 0 >{}/cgroup.procs; exec busybox cat", home.display());
            let mut job = Command::new("busybox");
            job.args(["sh", "-c", &script]).stdin(Stdio::piped()).stdout(Stdio::null());
            self.0.push(job.spawn()?);
        }
        Ok(())
    }

    /// Makes each job run for a moment.
    pub fn wake(&self) -> Result<()> {
        let mut inputs = self.0.iter().filter_map(|job| job.stdin.as_ref());
        Ok(inputs.try_for_each(|mut input| input.write_all(b"."))?)
    }

    /// How many of the jobs have ended.
    pub fn lost(&mut self) -> usize {
        self.0.iter_mut().filter_map(|job| job.try_wait().ok()?).count()
    }
}
