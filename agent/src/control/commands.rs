//! What an operator can ask of a running agent: its commands, and a reload.

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::capacity::Offer;
use super::{Control, start};
use crate::audit::{Action, Record};
use crate::reflex::Request;
use crate::sense::machine::Attributes;
use crate::serve::Order;
use crate::serve::socket::Command;
use crate::throttler::Orders;

/// How long a reply waits for the change to reach the cgroups and the disk.
const PATIENCE: Duration = Duration::from_secs(5);

impl Control {
    pub(super) fn obey(
        &mut self,
        Order { command, done }: Order,
        finished: &mpsc::UnboundedSender<oneshot::Sender<()>>,
    ) {
        self.stir();
        let records = self.store.checkpoint.obey(command);
        self.store.save();
        records.into_iter().for_each(|record| self.store.audit(record));
        self.taints.reread_checkpoint();
        self.reprieve();
        let undone = match command {
            Command::Reset { all } => {
                self.reflex.link.request(Request::ReleaseHolds);
                self.rules = Default::default();
                self.restart_flight();
                if all {
                    (self.offer, self.taints) = (Offer::default(), Default::default());
                }
                self.throttler.order(Orders::default())
            }
            Command::Pause | Command::Resume => self.apply_config(),
            Command::Allow(_) => {
                self.scan();
                self.order_throttles()
            }
            Command::Status | Command::Taint { .. } => self.order_throttles(),
        };
        // The reply is the status, which must be made again once the change has been carried out.
        let (stored, finished) = (self.store.flush(), finished.clone());
        tokio::spawn(async move {
            let _ = timeout(PATIENCE, async { (undone.await, stored.await) }).await;
            let _ = finished.send(done);
        });
    }

    /// Reads the configuration again. A bad one changes nothing.
    pub(super) fn reload(&mut self) {
        let outcome = self.try_reload();
        let failed = |error: &anyhow::Error| {
            format!("the last good configuration stays in force: {error:#}")
        };
        self.reload_error = outcome.as_ref().err().map(failed);
        let summary = outcome.unwrap_or_else(|error| format!("FAILED: {}", failed(&error)));
        self.store.audit(Record::new(Action::Reload, summary));
    }

    fn try_reload(&mut self) -> Result<String> {
        let (mut config, origin) = (self.source.read)()?;
        // An editor or a package may take the file away for a moment.
        let file = &self.origin.text.file;
        ensure!(file.is_empty() || !origin.text.file.is_empty(), "{file} is missing");
        start::vet(&config, &self.discovery.root)?;
        let kept = config.keep_what_needs_a_restart(&self.configured);
        self.attributes = Attributes::of_this_node(&config.node);
        (self.configured, self.origin) = (config, origin);
        self.apply_config();
        Ok(match kept[..] {
            [] => "the configuration was read again".into(),
            _ => format!(
                "the configuration was read again; a restart is needed for {}",
                kept.join(", ")
            ),
        })
    }

    pub(super) fn is_paused(&self) -> bool {
        self.store.checkpoint.paused || self.paused_by_platform
    }

    /// Follows a pause that was begun or ended through a platform.
    pub(super) fn heed_platforms(&mut self) {
        if self.discovery.platforms.is_paused() == self.paused_by_platform {
            return;
        }
        let was_paused = self.is_paused();
        self.apply_config();
        if self.is_paused() != was_paused {
            self.store.audit(Record::of_pause(!was_paused));
        }
    }

    /// The marks go first, so that nothing is held after the reflex has let go.
    fn apply_config(&mut self) -> oneshot::Receiver<()> {
        self.paused_by_platform = self.discovery.platforms.is_paused();
        self.config = self.configured.in_effect(self.is_paused());
        self.discovery.platforms.configure(&self.config);
        self.discovery.arming.memory = self.config.memory.clone();
        self.scan();
        self.reflex.link.request(Request::Configure(Box::new(self.config.clone())));
        self.restart_flight();
        self.reprieve();
        self.order_throttles()
    }
}
