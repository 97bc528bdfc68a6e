//! Where the agent keeps its files, and the locks that keep two agents apart.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Taken by every agent that enforces, whatever its state directory: two would each evict for the
/// same shortage.
pub const HOST_LOCK: &str = "/run/levee.lock";

#[derive(Clone, Debug)]
pub struct StateDir {
    /// On tmpfs by default: the lock, the socket and the journals.
    pub runtime: PathBuf,
    /// Lasts through reboots: the checkpoint, the audit log and recordings.
    pub durable: PathBuf,
}

impl StateDir {
    pub fn new(chosen: Option<&Path>) -> Self {
        let or = |default: &str| chosen.unwrap_or(Path::new(default)).to_owned();
        Self { runtime: or("/run/levee"), durable: or("/var/lib/levee") }
    }

    /// Whether it was named, and is not the default.
    pub fn is_chosen(&self) -> bool {
        self.runtime == self.durable
    }

    pub fn lock(&self) -> PathBuf {
        self.runtime.join("lock")
    }

    pub fn journal(&self) -> PathBuf {
        self.runtime.join("journal.json")
    }

    /// A dead agent's, while the next one starts.
    pub fn inherited_journal(&self) -> PathBuf {
        self.runtime.join("inherited.json")
    }

    pub fn throttle_journal(&self) -> PathBuf {
        self.runtime.join("throttles.json")
    }

    pub fn checkpoint(&self) -> PathBuf {
        self.durable.join("checkpoint.json")
    }

    /// What a platform keeps through restarts.
    pub fn platform_checkpoint(&self, platform: &str) -> PathBuf {
        self.durable.join(format!("{platform}.json"))
    }

    pub fn audit_log(&self) -> PathBuf {
        self.durable.join("audit.jsonl")
    }

    pub fn recordings(&self) -> PathBuf {
        self.durable.join("recordings")
    }

    /// Locks the directory until the result is dropped, or says who holds it.
    pub fn try_lock(&self) -> Result<Lock> {
        create_private_dir(&self.runtime).and_then(|()| try_lock(&self.lock())).with_context(|| {
            let dir = self.runtime.display();
            format!("cannot use {dir}: run as root, or name a writable directory with --state-dir")
        })
    }
}

pub enum Lock {
    Ours(File),
    /// With the process id that the holder wrote.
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

pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Options that create a missing file, for its owner alone.
pub fn private_file() -> OpenOptions {
    let mut options = File::options();
    options.create(true).mode(0o600);
    options
}

/// A stored document, behind the version of its format.
#[derive(Serialize, Deserialize)]
pub struct Versioned<T> {
    pub format: u32,
    #[serde(flatten)]
    pub content: T,
}

impl<T: DeserializeOwned> Versioned<T> {
    /// Reads a document of format `newest` or older.
    pub fn parse(json: &[u8], newest: u32) -> Result<T> {
        let Versioned { format, content } =
            serde_json::from_slice::<Versioned<serde_json::Value>>(json)?;
        if format > newest {
            bail!("its format is {format}, from a newer Levee; this one reads up to {newest}");
        }
        Ok(serde_json::from_value(content)?)
    }
}

/// Reads a whole document. `None` if there is no such file.
pub fn load<T: DeserializeOwned>(path: &Path, newest: u32) -> Result<Option<T>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        json => json.map_err(Into::into).and_then(|json| Versioned::parse(&json, newest)).map(Some),
    }
    .with_context(|| format!("reading {}", path.display()))
}

/// Replaces a whole document, so that a crash leaves the old one or the new.
pub fn store<T: Serialize>(path: &Path, format: u32, content: &T) -> Result<()> {
    let replace = || -> io::Result<()> {
        path.parent().map_or(Ok(()), create_private_dir)?;
        let draft = path.with_extension("new");
        let mut file = private_file().write(true).truncate(true).open(&draft)?;
        file.write_all(&serde_json::to_vec(&Versioned { format, content })?)?;
        file.sync_data()?;
        fs::rename(draft, path)
    };
    replace().with_context(|| format!("writing {}", path.display()))
}

pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("removing {}", path.display())),
    }
}

/// Keeps a file that cannot be read from being overwritten, and returns where it is then.
pub fn set_aside(file: &Path) -> PathBuf {
    let aside = file.with_added_extension("unreadable");
    if fs::rename(file, &aside).is_ok() { aside } else { file.into() }
}
