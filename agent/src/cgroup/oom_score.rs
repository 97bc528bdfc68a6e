//! Making a cgroup's processes the first choice of the kernel's OOM killer, and undoing that.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use levee_common::OFFLINE_OOM_SCORE;
use nix::libc;
use rustix::thread::CapabilitySet;

use super::Cgroup;
use crate::sys::privileges;

/// The attribute that stores the original score of the first process that was changed. Only root may write
/// a `trusted` attribute, so the owner of a delegated cgroup cannot make Levee lower a score.
const ORIGINAL_SCORE: &str = "trusted.levee.oom_score_adj";
/// The attribute that records that scores were raised. It can be written even where the agent may
/// not write `ORIGINAL_SCORE`.
const RAISED: &str = "user.levee.oom_score_raised";

impl Cgroup {
    /// Gives each process of `parts`, which lie in this cgroup, the highest score.
    pub fn raise_oom_scores(&self, parts: &[&Self]) -> io::Result<()> {
        let raise = |score: i16| {
            if score != OFFLINE_OOM_SCORE && self.attribute(RAISED).is_none() {
                let _ = self.set_attribute(ORIGINAL_SCORE, &score.to_string());
                self.set_attribute(RAISED, "1")?;
            }
            Ok(OFFLINE_OOM_SCORE)
        };
        parts.iter().try_for_each(|part| part.change_oom_scores(&raise))
    }

    /// Undoes [`Self::raise_oom_scores`].
    pub fn restore_oom_scores(&self) -> io::Result<()> {
        if self.attribute(RAISED).is_some() {
            let original =
                self.attribute(ORIGINAL_SCORE).and_then(|it| it.parse().ok()).unwrap_or(0);
            let restore = |score| Ok(if score == OFFLINE_OOM_SCORE { original } else { score });
            self.change_oom_scores(&restore)?;
            self.remove_note(ORIGINAL_SCORE);
            self.remove_note(RAISED);
        }
        Ok(())
    }

    fn change_oom_scores(&self, change: &impl Fn(i16) -> io::Result<i16>) -> io::Result<()> {
        let open =
            |pid| File::options().read(true).write(true).open(format!("/proc/{pid}/oom_score_adj"));
        let act = |mut file: File| {
            let mut text = [0; 8];
            let length = file.read_at(&mut text, 0)?;
            let score = String::from_utf8_lossy(&text[..length]).trim().parse();
            let score = score.map_err(io::Error::other)?;
            match change(score)? {
                new if new == score => Ok(()),
                new => file.write_all(new.to_string().as_bytes()),
            }
        };
        // A process that is listed again after this failure has not exited: /proc hides it.
        let hidden = |error: io::Error| match error.raw_os_error() {
            Some(libc::ENOENT) => io::Error::other("/proc hides its processes"),
            _ => error,
        };
        let change_all = || self.for_each_process(|_| true, |pid| open(pid).map_err(hidden), act);
        // A score that is written with `CAP_SYS_RESOURCE` becomes the least that the process may
        // set. A rootless container's runtime sets a score of its own, and gives up if it cannot.
        match self.owner()? {
            0 => change_all(),
            _ => privileges::without(CapabilitySet::SYS_RESOURCE, change_all)?,
        }
        .map(drop)
    }
}
