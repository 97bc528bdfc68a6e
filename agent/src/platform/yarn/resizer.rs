//! Keeping the node at the size that is wanted.
//!
//! The NodeManager learns its size from the ResourceManager, so a difference is noticed locally and
//! a steady node need not call the ResourceManager.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use levee_policies::capacity::Resources;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::anchor::Anchoring;
use super::http::Failure;
use super::known::{Known, Node};
use super::replies::Size;
use super::resource_manager::ResourceManager;
use super::{NAME, Seen, Settings, Shared};
use crate::model::audit::{Action, Record};
use crate::platform::PlatformEvent;
use crate::platform::remote::Backoff;

/// The longest random delay before a resize, since a capacity plan changes every node's size in the
/// same second.
const JITTER: Duration = Duration::from_secs(2);
/// How long to wait for the NodeManager to show a size that the ResourceManager has confirmed.
const CATCH_UP: Duration = Duration::from_secs(60);
/// The age at which a resize is repeated. It is well within the 24.8 days by which a resize
/// postpones the scheduler's deadline for killing containers.
const RENEW_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);
const STORE_PATIENCE: Duration = Duration::from_secs(5);
const SMALLEST: Size = Size { memory_mb: 1, vcores: 1 };

/// The node's size with the plans that are in force, and as it would be without them.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Offer {
    pub planned: Size,
    pub unplanned: Size,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    /// Offer this size. A tainted node offers zero, which is raised to the scheduler's minimum allocation.
    Offer(Offer),
    /// Offer this size, but no more than the configured size. Overcommit is safe only while Levee
    /// can evict.
    Capped(Offer),
    /// Leave the node at its configured size, or restore that size.
    Configured,
}

pub struct Resizer {
    shared: Arc<Shared>,
    goal: watch::Receiver<Option<Goal>>,
    checkpoint: PathBuf,
    /// The scheduler's minimum allocation, as last read.
    least: Size,
    anchoring: Anchoring,
    /// The least size that a plan may give the node, or `None` while no plan makes it smaller.
    plan_floor: Option<Size>,
}

impl Resizer {
    pub fn new(
        shared: Arc<Shared>,
        goal: watch::Receiver<Option<Goal>>,
        checkpoint: PathBuf,
    ) -> Self {
        Self {
            shared,
            goal,
            checkpoint,
            least: SMALLEST,
            anchoring: Anchoring::default(),
            plan_floor: None,
        }
    }

    pub async fn run(mut self) {
        let (mut seen, mut backoff) = (self.shared.seen.subscribe(), Backoff::default());
        let size_of = |seen: &Seen| seen.info.as_ref().map(|info| info.size);
        loop {
            self.find_plan_floor().await;
            let present = size_of(&seen.borrow_and_update());
            // What the NodeManager shows may be older than the last resize, so only the
            // ResourceManager can say that the configured size is back.
            let is_handing_back = *self.goal.borrow_and_update() == Some(Goal::Configured);
            let due = self.wanted().zip(present).filter(|((_, size), present)| {
                is_handing_back || size.at_least(self.least) != *present || self.is_stale()
            });
            let Some(((_, size), _)) = due else {
                self.shared.troubles.set("resizer", None);
                tokio::select! {
                    _ = seen.changed() => continue,
                    _ = sleep(CATCH_UP), if self.plan_floor.is_some() => continue,
                    Ok(()) = self.goal.changed() => continue,
                }
            };
            if size != Size::default() {
                sleep(JITTER.mul_f64(fastrand::f64())).await;
            }
            self.find_plan_floor().await;
            let is_handing_back = *self.goal.borrow() == Some(Goal::Configured);
            let Some((node, size)) = self.wanted() else { continue };
            let outcome = self.bring(&node, size).await;
            let trouble = outcome.as_ref().err().map(|it| format!("cannot resize the node: {it}"));
            self.shared.troubles.set("resizer", trouble);
            let Ok(size) = outcome else {
                backoff.wait().await;
                continue;
            };
            backoff = Backoff::default();
            if is_handing_back {
                self.shared
                    .known
                    .send_modify(|it| (it.resized_through, it.resized_at) = (None, None));
            }
            let caught_up = seen.wait_for(|it| size_of(it) == Some(size));
            tokio::select! {
                _ = async { timeout(CATCH_UP, caught_up).await.is_ok() } => {}
                Ok(()) = self.goal.changed() => {}
            }
        }
    }

    /// Asks the ResourceManager only while a plan would take the node below its configured size.
    async fn find_plan_floor(&mut self) {
        let (goal, node) = (*self.goal.borrow(), self.shared.known.borrow().node.clone());
        let (floor, failure) = match goal.zip(node) {
            Some((Goal::Offer(offer) | Goal::Capped(offer), node))
                if offer.planned.at_most(node.configured)
                    != offer.unplanned.at_most(node.configured) =>
            {
                let Shared { manager, settings, .. } = &*self.shared;
                let named = settings.anchor_node.as_deref();
                let (floor, failure) =
                    self.anchoring.floor(manager, &node, offer.unplanned, named).await;
                (Some(floor), failure)
            }
            _ => {
                self.anchoring = Anchoring::default();
                (None, None)
            }
        };
        self.plan_floor = floor;
        let trouble = failure.map(|it| {
            format!(
                "cannot tell whether a plan may shrink the node, so it may have no effect: {it}"
            )
        });
        self.shared.troubles.set("anchor", trouble);
    }

    fn wanted(&self) -> Option<(Node, Size)> {
        let known = self.shared.known.borrow();
        let node = known.node.clone()?;
        let floor = self.plan_floor.unwrap_or(node.configured);
        let size_for = |offer: Offer| offer.planned.at_least(floor.at_most(offer.unplanned));
        let size = match (*self.goal.borrow())? {
            Goal::Offer(offer) => size_for(offer),
            Goal::Capped(offer) => size_for(offer).at_most(node.configured),
            Goal::Configured => known.resized_through.as_ref().map(|_| node.configured)?,
        };
        Some((node, size))
    }

    fn is_stale(&self) -> bool {
        let resized_at = self.shared.known.borrow().resized_at;
        resized_at.and_then(|at| at.elapsed().ok()).is_some_and(|age| age >= RENEW_AFTER)
    }

    /// Resizes the node, and returns the size that it then has. If `size` cannot be set safely, it
    /// sets the closest safe size and returns an error.
    async fn bring(&mut self, node: &Node, mut size: Size) -> Result<Size, Failure> {
        let Shared { manager, settings, known, outbox, .. } = &*self.shared;
        let (mut now, mut shortfall) = (manager.node(&node.id).await?, None);
        // The configured size is known to be enough, since the node registered with it.
        if size.at_least(node.configured) != size {
            match least_allocation(manager, settings).await {
                Ok(least) => self.least = least,
                Err(failure) => (size, shortfall) = (size.at_least(node.configured), Some(failure)),
            }
        }
        size = size.at_least(self.least);
        if now.size != size && !self.persist_resize().await && size.at_most(node.configured) != size
        {
            let why = "it is not enlarged while its own size cannot be stored";
            (size, shortfall) = (size.at_most(node.configured), Some(Failure::Other(why.into())));
        }
        if now.size == size && self.is_stale() {
            // The scheduler ignores a call that changes nothing.
            now.size.memory_mb += 1;
            manager.resize(&node.id, &now, now.size).await?;
        }
        if now.size != size {
            manager.resize(&node.id, &now, size).await?;
            known.send_modify(|known| known.resized_at = Some(SystemTime::now()));
            let summary =
                format!("the ResourceManager has resized {} from {} to {size}", node.id, now.size);
            let record =
                Record { rule: Some(NAME.into()), ..Record::new(Action::Capacity, summary) };
            let _ = outbox.news.send(PlatformEvent::Record(Box::new(record)));
        }
        shortfall.map_or(Ok(size), Err)
    }

    /// Notes that there is a resize to undo, and returns whether that has reached the disk.
    async fn persist_resize(&self) -> bool {
        let access = Some(self.shared.manager.http.access.clone());
        self.shared.known.send_if_modified(|it| {
            std::mem::replace(&mut it.resized_through, access.clone()) != access
        });
        let stored = async {
            loop {
                let file = self.checkpoint.clone();
                match spawn_blocking(move || Known::load(&file)).await {
                    Ok(Ok(known)) if known.resized_through == access => return,
                    _ => sleep(STORE_PATIENCE / 50).await,
                }
            }
        };
        timeout(STORE_PATIENCE, stored).await.is_ok()
    }
}

pub async fn least_allocation(
    manager: &ResourceManager,
    settings: &Settings,
) -> Result<Size, Failure> {
    let unreadable = |failure| {
        Failure::Other(format!(
            "set yarn.minimum_memory and yarn.minimum_vcores, as the least allocation cannot be read: {failure}"
        ))
    };
    let memory_mb = match settings.minimum_memory {
        Some(memory_bytes) => {
            Size::of(Resources { memory_bytes, ..Resources::default() }).memory_mb
        }
        None => manager.minimum_allocation("mb").await.map_err(unreadable)?,
    };
    let vcores = match settings.minimum_vcores {
        Some(vcores) => vcores,
        None => manager.minimum_allocation("vcores").await.map_err(unreadable)?,
    };
    Ok(Size { memory_mb, vcores }.at_least(SMALLEST))
}
