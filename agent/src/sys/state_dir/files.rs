//! Writing and reading the agent's files: private, versioned, and whole after a crash.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Options that create a missing file, for its owner alone.
pub fn private_file() -> OpenOptions {
    let mut options = File::options();
    options.create(true).mode(0o600);
    options
}

/// A stored document, with the version of its format.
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

/// Reads a journal that is about to be rewritten, like [`load`]. One that cannot be read is set
/// aside first, since it is the only record of what must be undone.
pub fn load_or_set_aside<T: DeserializeOwned>(path: &Path, newest: u32) -> Result<Option<T>> {
    load(path, newest).with_context(|| format!("the file is kept as {}", set_aside(path).display()))
}

/// Replaces a whole document, so that a crash leaves the old one or the new.
pub fn store<T: Serialize>(path: &Path, format: u32, content: &T) -> Result<()> {
    replace(path, format, content, File::sync_data)
}

/// Replaces a whole document without syncing it to disk. Use it for one that means nothing after a reboot.
pub fn store_until_reboot<T: Serialize>(path: &Path, format: u32, content: &T) -> Result<()> {
    replace(path, format, content, |_| Ok(()))
}

fn replace<T: Serialize>(
    path: &Path,
    format: u32,
    content: &T,
    sync: fn(&File) -> io::Result<()>,
) -> Result<()> {
    let replace = || -> io::Result<()> {
        path.parent().map_or(Ok(()), create_private_dir)?;
        let draft = path.with_extension("new");
        let mut file = private_file().write(true).truncate(true).open(&draft)?;
        file.write_all(&serde_json::to_vec(&Versioned { format, content })?)?;
        sync(&file)?;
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

/// Where [`set_aside`] puts a file.
pub fn aside(file: &Path) -> PathBuf {
    file.with_added_extension("unreadable")
}

/// Renames an unreadable file so that it is not overwritten, and returns the path that it then has.
pub fn set_aside(file: &Path) -> PathBuf {
    let aside = aside(file);
    if fs::rename(file, &aside).is_ok() { aside } else { file.into() }
}
