//! Where the agent keeps its files, and the locks that keep two agents apart.

mod files;
mod lines;

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use files::{
    Versioned, aside, create_private_dir, load, load_or_set_aside, private_file, remove, set_aside,
    store, store_until_reboot,
};
pub use lines::json_lines;

/// The lock that every enforcing agent takes, whatever its state directory. Two agents would each
/// evict for the same shortage.
pub const HOST_LOCK: &str = "/run/levee.lock";

#[derive(Clone, Debug)]
pub struct StateDir {
    /// The directory for the lock, the socket and the journals. By default it is on tmpfs.
    pub runtime: PathBuf,
    /// The directory for what must survive a reboot: the checkpoint, the audit log and recordings.
    pub durable: PathBuf,
}

impl StateDir {
    pub fn new(chosen: Option<&Path>) -> Self {
        let or = |default: &str| chosen.unwrap_or(Path::new(default)).to_owned();
        Self { runtime: or("/run/levee"), durable: or("/var/lib/levee") }
    }

    /// Whether the operator named the directory, instead of using the default.
    pub fn is_chosen(&self) -> bool {
        self.runtime == self.durable
    }

    pub fn lock(&self) -> PathBuf {
        self.runtime.join("lock")
    }

    pub fn journal(&self) -> PathBuf {
        self.runtime.join("journal.json")
    }

    /// Returns the path at which a dead agent's journal is kept while the next agent starts.
    pub fn inherited_journal(&self) -> PathBuf {
        self.runtime.join("inherited.json")
    }

    pub fn throttle_journal(&self) -> PathBuf {
        self.runtime.join("throttles.json")
    }

    pub fn checkpoint(&self) -> PathBuf {
        self.durable.join("checkpoint.json")
    }

    /// Returns the path of the state that a platform keeps through restarts.
    pub fn platform_checkpoint(&self, platform: &str) -> PathBuf {
        self.durable.join(format!("{platform}.json"))
    }

    pub fn audit_log(&self) -> PathBuf {
        self.durable.join("audit.jsonl")
    }

    /// Returns the path of the finished periods that `levee report` sums up.
    pub fn usage_log(&self) -> PathBuf {
        self.durable.join("usage.jsonl")
    }

    /// Returns the path of the period that has yet to be added to [`Self::usage_log`].
    pub fn current_usage(&self) -> PathBuf {
        self.runtime.join("usage.json")
    }

    pub fn recordings(&self) -> PathBuf {
        self.durable.join("recordings")
    }

    /// Locks the directory until the result is dropped, or says who holds it.
    pub fn try_lock(&self) -> Result<Lock> {
        self.create_runtime().and_then(|()| try_lock(&self.lock())).with_context(|| {
            let dir = self.runtime.display();
            format!("cannot use {dir}: run as root, or name a writable directory with --state-dir")
        })
    }

    /// Users must be able to reach their socket, though not to list the directory or read a file in
    /// it. A directory that the operator made keeps its mode.
    fn create_runtime(&self) -> io::Result<()> {
        let is_ours = !self.is_chosen() || !self.runtime.exists();
        create_private_dir(&self.runtime)?;
        if is_ours {
            fs::set_permissions(&self.runtime, Permissions::from_mode(0o711))
        } else {
            Ok(())
        }
    }
}

pub enum Lock {
    Ours(File),
    /// Another process holds the lock. The string is the PID that it wrote to the file.
    Theirs(String),
}

pub fn try_lock_host() -> Result<Lock> {
    let path = Path::new(HOST_LOCK);
    let locked = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| try_lock(path));
    locked.with_context(|| format!("locking {HOST_LOCK}"))
}

fn try_lock(path: &Path) -> io::Result<Lock> {
    let mut file = private_file().write(true).truncate(false).open(path)?;
    match file.try_lock() {
        Ok(()) => {
            // Only a courtesy to whoever finds the lock taken, so a full disk does not matter.
            let _ = file.set_len(0).and_then(|()| write!(file, "{}", std::process::id()));
            Ok(Lock::Ours(file))
        }
        Err(TryLockError::WouldBlock) => Ok(Lock::Theirs(fs::read_to_string(path)?)),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
