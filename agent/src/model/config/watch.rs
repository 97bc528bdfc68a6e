//! Noticing that the configuration file has changed.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tokio::sync::Notify;

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Starts a thread that notifies `changed` when the file changes. It polls, since a ConfigMap is
/// updated by swapping a symlink above the file. A change counts only once two polls agree, so that
/// a half-written file is not read.
pub fn start(file: PathBuf, changed: Arc<Notify>) -> std::io::Result<()> {
    let look = move || fs::metadata(&file).ok().map(|it| (it.ino(), it.ctime(), it.ctime_nsec()));
    let mut loaded = look();
    let watch = move || {
        let mut last = loaded;
        loop {
            thread::sleep(LOOK_EVERY);
            let now = look();
            if now == std::mem::replace(&mut last, now) && now != loaded {
                loaded = now;
                changed.notify_one();
            }
        }
    };
    thread::Builder::new().name("config".into()).spawn(watch).map(drop)
}
