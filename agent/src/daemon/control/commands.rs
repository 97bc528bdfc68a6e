//! What an operator can ask of a running agent: its commands, and a reload.

use std::sync::Arc;
use std::time::Duration;

use levee_policies::engine::{Engine, EngineEvent};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::Control;
use crate::act::actuators::WantedLimits;
use crate::daemon::reflex::Request;
use crate::model::audit::{Action, Record};
use crate::model::command::Command;
use crate::serve::CommandRequest;
use crate::sys;

/// How long a reply waits for the change to reach the cgroups and the disk.
const PATIENCE: Duration = Duration::from_secs(5);

impl Control {
    /// Carries out a command, and sends the request's `done` to `finished` once it has taken effect.
    pub(super) fn handle_command(
        &mut self,
        CommandRequest { command, done }: CommandRequest,
        finished: &mpsc::UnboundedSender<oneshot::Sender<()>>,
    ) {
        self.pace.mark_active();
        let store = &mut self.records.store;
        let records = store.checkpoint.apply_command(command);
        store.save();
        records.into_iter().for_each(|record| store.audit(record));
        if command == (Command::Reset { all: true }) {
            self.engine = Engine::default();
        }
        self.tell_engine(EngineEvent::OperatorCommand(
            self.records.store.checkpoint.stored_taints(),
        ));
        self.send_permits();
        let limits_set = match command {
            Command::Reset { .. } => {
                self.reflex.link.request(Request::ReleaseHolds);
                self.engine.rules = Default::default();
                self.restart_recorder();
                self.actuators.set_limits(WantedLimits::default(), &self.discovery.roster)
            }
            Command::Pause | Command::Resume => self.apply_configuration(),
            Command::Allow(_) => {
                self.scan();
                self.set_limits()
            }
            Command::Status | Command::Taint { .. } => self.set_limits(),
        };
        // The reply is the status, which must be rebuilt once the change has been carried out.
        let (stored, finished) = (self.records.store.flush(), finished.clone());
        tokio::spawn(async move {
            let _ = timeout(PATIENCE, async { (limits_set.await, stored.await) }).await;
            let _ = finished.send(done);
        });
    }

    /// Reloads the configuration. An invalid configuration changes nothing.
    pub(super) fn reload(&mut self) {
        self.configuration.reload_error = None;
        let summary = match self.configuration.reread(&self.discovery.root) {
            Ok(()) => {
                self.apply_configuration();
                let restart = self.configuration.restart_warning().map(|it| format!("; {it}"));
                format!("the configuration was read again{}", restart.unwrap_or_default())
            }
            Err(error) => {
                let warning = format!("the last good configuration stays in force: {error:#}");
                format!("FAILED: {}", self.configuration.reload_error.insert(warning))
            }
        };
        self.records.store.audit(Record::new(Action::Reload, summary));
    }

    /// Pauses or resumes the agent if an operator has done so through a platform.
    pub(super) fn sync_platform_pause(&mut self) {
        if self.should_be_paused() != self.configuration.is_paused {
            self.apply_configuration();
            self.records.store.audit(Record::of_pause(self.configuration.is_paused));
        }
    }

    fn should_be_paused(&self) -> bool {
        self.records.store.checkpoint.paused || self.discovery.platforms.is_paused()
    }

    /// Puts the configuration and the pause state into effect. The returned channel closes once the
    /// limits have been set. The scan updates the probes' marks before the reflex is told, so that
    /// the probe holds nothing after the reflex has released its holds.
    fn apply_configuration(&mut self) -> oneshot::Receiver<()> {
        let is_paused = self.should_be_paused();
        self.actuators.gate.set_paused(is_paused);
        self.configuration.update(is_paused);
        let config = self.configuration.in_effect.clone();
        self.discovery.platforms.configure(&config);
        self.observer.link.iter_mut().for_each(|link| link.refresh(&config.network, sys::now()));
        self.discovery.arming.memory = config.memory.clone();
        self.scan();
        self.send_permits();
        self.reflex.link.request(Request::Configure(Box::new(Arc::unwrap_or_clone(config))));
        self.restart_recorder();
        self.set_limits()
    }

    pub(super) fn send_permits(&self) {
        self.reflex
            .link
            .request(Request::Permit(Box::new(self.engine.permits(&self.configuration.rules))));
    }

    /// Makes the flight recorder start afresh. Call it after any change that a replay could not reproduce.
    pub(super) fn restart_recorder(&mut self) {
        self.pace.mark_active();
        self.record_passes();
        let Self { configuration, engine, observer, .. } = self;
        self.records.recorder.start_over(
            &configuration.origin,
            &configuration.in_effect,
            configuration.is_paused,
            engine,
            &observer.snapshot,
        );
    }
}
