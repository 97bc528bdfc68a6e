//! Sharing the agent's time and connections between users, so that none can tie it up.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

/// The pause after each connection that is accepted.
pub const ACCEPT_GAP: Duration = Duration::from_millis(1);
const MAX_CONNECTIONS: usize = 256;
/// Users' requests take at most one part in this many of the time.
const DUTY: u32 = 4;
/// A request may only have waited, for a disk or the control loop, so the rest after it is bounded.
const LONGEST_REST: Duration = Duration::from_secs(1);

#[derive(Default)]
struct User {
    connections: VecDeque<JoinHandle<()>>,
    /// Held while one of the user's requests is served. So a user with many requests waits in
    /// [`Turns`] with only one.
    turn: Arc<Mutex<()>>,
}

#[derive(Default)]
pub struct Connections(HashMap<u32, User>);

impl Connections {
    /// Starts a task for a new connection. If there are too many, the user who has the most loses
    /// their oldest.
    pub fn add<Task>(&mut self, uid: u32, serve: impl FnOnce(Arc<Mutex<()>>) -> Task)
    where
        Task: Future<Output = ()> + Send + 'static,
    {
        self.0.retain(|_, user| {
            user.connections.retain(|connection| !connection.is_finished());
            !user.connections.is_empty() || Arc::strong_count(&user.turn) > 1
        });
        if self.0.values().map(|user| user.connections.len()).sum::<usize>() >= MAX_CONNECTIONS {
            let greediest = self.0.values_mut().max_by_key(|user| user.connections.len());
            greediest
                .and_then(|user| user.connections.pop_front())
                .inspect(|oldest| oldest.abort());
        }
        let user = self.0.entry(uid).or_default();
        user.connections.push_back(tokio::spawn(serve(user.turn.clone())));
    }
}

/// Lets one request run at a time, with a rest after each. It holds the time at which that rest ends.
#[derive(Default)]
pub struct Turns(Mutex<Option<Instant>>);

pub struct Turn<'a> {
    rest_ends: MutexGuard<'a, Option<Instant>>,
    began: Instant,
}

impl Turns {
    pub async fn take(&self) -> Turn<'_> {
        let rest_ends = self.0.lock().await;
        if let Some(end) = *rest_ends {
            sleep_until(end).await;
        }
        Turn { rest_ends, began: Instant::now() }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let rest = (self.began.elapsed() * (DUTY - 1)).min(LONGEST_REST);
        *self.rest_ends = Some(Instant::now() + rest);
    }
}
