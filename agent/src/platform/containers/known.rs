//! The containers that have been looked up, and the look-ups that are under way.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::engines::Store;
use super::helper::{self, MAX_IDS, Query};
use crate::model::config::containers::Container;

/// The pause after a failed look-up doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A container that is still unknown after this long gets a warning.
const OVERDUE: Duration = Duration::from_secs(5);
/// The most helpers that read one store at a time. One that hangs does not delay new containers.
const MAX_HELPERS: usize = 4;

struct Entry {
    container: Option<Arc<Container>>,
    seen_at: Instant,
    /// When to look the container up, or `None` if that is under way or done.
    due_at: Option<Instant>,
    pause: Duration,
}

#[derive(Default)]
struct StoreState {
    entries: HashMap<String, Entry>,
    helpers: usize,
}

/// Containers by store and id. The tasks that run helpers share it with the platform.
#[derive(Clone)]
pub struct Known {
    stores: watch::Sender<HashMap<Store, StoreState>>,
    label_keys: BTreeSet<String>,
    survey_is_stale: Arc<Notify>,
}

impl Known {
    pub fn new(survey_is_stale: Arc<Notify>) -> Self {
        Self { stores: Default::default(), label_keys: BTreeSet::new(), survey_is_stale }
    }

    /// Has every container read again, with these labels. Until then each keeps its class.
    pub fn read_again(&mut self, label_keys: BTreeSet<String>) {
        self.label_keys = label_keys;
        self.stores.send_modify(|stores| {
            let entries = stores.values_mut().flat_map(|state| state.entries.values_mut());
            entries.for_each(|entry| entry.due_at = Some(Instant::now()));
        });
    }

    pub fn get(&self, (store, id): (Store, &str)) -> Option<Arc<Container>> {
        self.stores.borrow().get(&store)?.entries.get(id)?.container.clone()
    }

    /// Whether a container should have been found by now.
    pub fn is_overdue(&self, (store, id): (Store, &str)) -> bool {
        let stores = self.stores.borrow();
        let entry = stores.get(&store).and_then(|state| state.entries.get(id));
        entry.is_some_and(|entry| entry.container.is_none() && entry.seen_at.elapsed() >= OVERDUE)
    }

    /// Forgets all containers but these, and starts the look-ups that are due.
    pub fn follow(&self, present: &HashSet<(Store, &str)>) {
        let now = Instant::now();
        self.stores.send_modify(|stores| {
            for (store, id) in present {
                let new =
                    Entry { container: None, seen_at: now, due_at: Some(now), pause: FIRST_PAUSE };
                stores.entry(*store).or_default().entries.entry(id.to_string()).or_insert(new);
            }
            for (store, state) in stores.iter_mut() {
                state.entries.retain(|id, _| present.contains(&(*store, id)));
                self.start_helper(*store, state, now);
            }
            stores.retain(|_, state| state.helpers > 0 || !state.entries.is_empty());
        });
    }

    /// Waits until no look-up is under way.
    pub async fn settle(&self) {
        let is_idle =
            |stores: &HashMap<Store, StoreState>| stores.values().all(|it| it.helpers == 0);
        let _ = self.stores.subscribe().wait_for(is_idle).await;
    }

    fn start_helper(&self, store: Store, state: &mut StoreState, now: Instant) {
        let is_due = |entry: &Entry| entry.due_at.is_some_and(|at| at <= now);
        // A retry may hang again, so retries never take the place that a new container needs.
        let has_new = state.entries.values().any(|it| is_due(it) && it.pause == FIRST_PAUSE);
        if state.helpers >= if has_new { MAX_HELPERS } else { 1 } {
            return;
        }
        let due = state.entries.iter_mut().filter(|(_, entry)| is_due(entry)).take(MAX_IDS);
        let ids = Vec::from_iter(due.map(|(id, entry)| {
            entry.due_at = None;
            id.clone()
        }));
        if !ids.is_empty() {
            state.helpers += 1;
            tokio::spawn(self.clone().look_up(Query {
                store,
                ids,
                label_keys: self.label_keys.clone(),
            }));
        }
    }

    async fn look_up(self, query: Query) {
        let mut missing: HashSet<_> = query.ids.iter().collect();
        let asked = helper::ask(&query, |id, container| {
            if missing.remove(&id) {
                self.update(query.store, |state| {
                    state.entries.entry(id).and_modify(|it| it.container = Some(container.into()));
                });
            }
        });
        if let Err(error) = asked.await {
            debug!("looking up containers of {:?}: {error:#}", query.store);
        }
        let mut longest_pause = None;
        self.update(query.store, |state| {
            state.helpers -= 1;
            for (_, entry) in state.entries.iter_mut().filter(|(id, _)| missing.contains(id)) {
                entry.due_at = Some(Instant::now() + entry.pause);
                longest_pause = longest_pause.max(Some(entry.pause));
                entry.pause = (entry.pause * 2).min(LONGEST_PAUSE);
            }
        });
        if let Some(pause) = longest_pause {
            sleep(pause).await;
            self.survey_is_stale.notify_one();
        }
    }

    fn update(&self, store: Store, change: impl FnOnce(&mut StoreState)) {
        self.stores.send_modify(|stores| change(stores.entry(store).or_default()));
        self.survey_is_stale.notify_one();
    }
}
