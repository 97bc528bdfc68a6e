//! The configuration: its shape, and how flags override it.

mod file;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use levee_policies::settings::{self, Mode, parsed};
use serde::Deserialize;

use crate::platform::host;

pub const DEFAULT_FILE: &str = "/etc/levee/levee.toml";

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "parsed")]
    pub listen: Listen,
    pub state_dir: Option<PathBuf>,
    pub dry_run: bool,
    pub memory: settings::Memory,
    pub protect: settings::Protect,
    pub taints: settings::Taints,
    pub host: host::Settings,
    pub probes: ProbeSettings,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: Listen((Ipv4Addr::LOCALHOST, 9631).into()),
            state_dir: None,
            dry_run: false,
            memory: settings::Memory::default(),
            protect: settings::Protect::default(),
            taints: settings::Taints::default(),
            host: host::Settings::default(),
            probes: ProbeSettings::default(),
        }
    }
}

impl Config {
    /// Turns every rule that would enforce into one that observes.
    pub fn make_dry(&mut self) {
        self.dry_run = true;
        // The other memory rules never go further than this one.
        self.memory.mode = self.memory.mode.min(Mode::Observe);
        self.taints.oom.mode = self.taints.oom.mode.min(Mode::Observe);
    }

    /// Whether this agent may signal processes.
    pub fn enforces(&self) -> bool {
        self.memory.mode == Mode::Enforce
    }
}

/// The address of the HTTP server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listen(pub SocketAddr);

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = text.trim().to_ascii_lowercase().replace("localhost:", "127.0.0.1:");
        address.parse().map(Self).map_err(|_| {
            format!(
                "{text:?} is not an address and port such as \"127.0.0.1:9631\" or \"[::]:9631\""
            )
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProbeSettings {
    #[serde(deserialize_with = "parsed")]
    pub memory: ProbeChoice,
    #[serde(deserialize_with = "parsed")]
    pub stall: ProbeChoice,
    #[serde(deserialize_with = "parsed")]
    pub load: ProbeChoice,
    #[serde(deserialize_with = "parsed")]
    pub disk: ProbeChoice,
    #[serde(deserialize_with = "parsed")]
    pub oom: ProbeChoice,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ProbeChoice {
    /// The fastest mechanism that the kernel accepts.
    #[default]
    Auto,
    /// Never fentry. Probes that use only tracepoints are not affected.
    Kprobe,
    Off,
}

impl FromStr for ProbeChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "kprobe" => Ok(Self::Kprobe),
            "off" => Ok(Self::Off),
            _ => Err(format!("{text:?} is not \"auto\", \"kprobe\" or \"off\"")),
        }
    }
}
