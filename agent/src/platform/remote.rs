//! What the tasks that talk to a platform's servers have in common.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use levee_policies::units::Name;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

const LONGEST_PAUSE: Duration = Duration::from_secs(16);
/// A busy node writes a checkpoint no more often than this.
const SAVE_GAP: Duration = Duration::from_secs(1);

/// Growing, random pauses, so that a fleet does not return to a recovering server at once.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    pub async fn wait(&mut self) {
        let longest = Duration::from_secs(1 << self.0.min(8)).min(LONGEST_PAUSE);
        self.0 += 1;
        sleep(longest.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
    }
}

/// The current error of each background task, by the task's name.
#[derive(Clone)]
pub struct Troubles {
    by_task: watch::Sender<BTreeMap<&'static str, String>>,
    changed: Arc<Notify>,
}

impl Troubles {
    /// `changed` is notified whenever an error appears, changes or goes away.
    pub fn new(changed: Arc<Notify>) -> Self {
        Self { by_task: Default::default(), changed }
    }

    pub fn set(&self, task: &'static str, trouble: Option<String>) {
        let is_news = self.by_task.send_if_modified(|all| match trouble {
            Some(trouble) => all.insert(task, trouble.clone()) != Some(trouble),
            None => all.remove(task).is_some(),
        });
        if is_news {
            self.changed.notify_one();
        }
    }

    pub fn has(&self, task: &str) -> bool {
        self.by_task.borrow().contains_key(task)
    }

    /// Returns the errors as warnings. They may quote a server, so they are made safe to print.
    pub fn warnings(&self) -> Vec<String> {
        self.by_task.borrow().values().map(|it| Name::new(it).to_string()).collect()
    }
}

/// Sets the channel's value, and wakes its receivers only if the value has changed.
pub fn update<T: Clone + PartialEq>(word: &watch::Sender<T>, value: T) {
    word.send_if_modified(|old| std::mem::replace(old, value.clone()) != value);
}

/// Loads a checkpoint. If it cannot be read, it is kept under another name, and the platform starts afresh.
pub fn restore<T: Default>(file: &Path, load: fn(&Path) -> Result<T>) -> T {
    load(file).unwrap_or_else(|error| {
        let kept = crate::sys::state_dir::set_aside(file);
        tracing::warn!(
            "{error:#}. It must all be learned again; the file is kept as {}",
            kept.display()
        );
        T::default()
    })
}

type Store<T> = fn(&T, &Path) -> Result<()>;

/// Stores each change of `known`, off the control loop's thread. `lost_on_restart` names what a restart would
/// lose, for the warning if a write fails.
pub async fn keep_stored<T: Clone + Send + 'static>(
    mut known: watch::Receiver<T>,
    (file, store): (PathBuf, Store<T>),
    troubles: Troubles,
    lost_on_restart: &str,
) {
    known.mark_changed();
    while known.changed().await.is_ok() {
        let (latest, file) = (known.borrow_and_update().clone(), file.clone());
        let stored = tokio::task::spawn_blocking(move || store(&latest, &file)).await;
        let failure = stored.unwrap_or_else(|panic| Err(panic.into())).err();
        if failure.is_some() {
            known.mark_changed();
        }
        let trouble =
            failure.map(|error| format!("a restart would forget {lost_on_restart}: {error:#}"));
        troubles.set("checkpoint", trouble);
        sleep(SAVE_GAP).await;
    }
}
