//! The running agent's configuration, and reloading it.

use std::sync::Arc;

use anyhow::{Result, ensure};
use levee_policies::engine::RuleSettings;
use tokio::sync::Notify;

use super::start::vet;
use crate::cgroup::Cgroup;
use crate::model::config::{Config, Origin};
use crate::model::status::Attributes;

/// Where the configuration comes from.
pub struct Source {
    /// Reads the configuration. It is called at each reload.
    pub read: Box<dyn Fn() -> Result<(Config, Origin)>>,
    /// Notified when the file has changed.
    pub changed: Arc<Notify>,
}

pub struct Configuration {
    pub source: Source,
    pub origin: Origin,
    as_read: Config,
    /// The configuration as it applies now. In a dry run or a pause, rules that may not act only observe.
    pub in_effect: Arc<Config>,
    /// The part of `in_effect` that the engine takes.
    pub rules: RuleSettings,
    pub attributes: Attributes,
    /// Whether `in_effect` was made for a pause.
    pub is_paused: bool,
    /// Why the last reload was refused.
    pub reload_error: Option<String>,
    /// The keys that the file has changed, and that apply only after a restart.
    awaiting_restart: Vec<&'static str>,
}

impl Configuration {
    pub fn new(source: Source, origin: Origin, as_read: Config, is_paused: bool) -> Self {
        let (in_effect, attributes) =
            (Arc::new(as_read.in_effect(is_paused)), Attributes::of_this_node(&as_read.node));
        Self {
            source,
            origin,
            as_read,
            rules: in_effect.rules(),
            in_effect,
            attributes,
            is_paused,
            reload_error: None,
            awaiting_restart: Vec::new(),
        }
    }

    /// Recomputes the configuration that is in effect, and its rule settings.
    pub fn update(&mut self, is_paused: bool) {
        (self.in_effect, self.is_paused) = (self.as_read.in_effect(is_paused).into(), is_paused);
        self.rules = self.in_effect.rules();
    }

    pub fn restart_warning(&self) -> Option<String> {
        let keys = &self.awaiting_restart;
        (!keys.is_empty()).then(|| format!("a restart is needed for {}", keys.join(", ")))
    }

    /// Reads the configuration again. A bad one changes nothing. Call [`Self::update`] next.
    pub fn reread(&mut self, root: &Arc<Cgroup>) -> Result<()> {
        let (mut config, origin) = (self.source.read)()?;
        // An editor or a package may take the file away for a moment.
        let file = &self.origin.text.file;
        ensure!(file.is_empty() || !origin.text.file.is_empty(), "{file} is missing");
        vet(&config, root)?;
        self.awaiting_restart = config.keep_what_needs_a_restart(&self.as_read);
        self.attributes = Attributes::of_this_node(&config.node);
        (self.as_read, self.origin) = (config, origin);
        Ok(())
    }
}
