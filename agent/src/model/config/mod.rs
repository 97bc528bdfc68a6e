//! The configuration: its shape, and how flags override it.

pub mod containers;
mod file;
pub mod host;
pub mod kubernetes;
pub mod metrics;
pub mod notify;
mod origin;
pub mod recorder;
pub mod watch;
pub mod yarn;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use levee_policies::contention::{self, cache, cpu, disk, network};
use levee_policies::engine::RuleSettings;
use levee_policies::settings::{self, Enforcement, one_of, parsed};
use levee_policies::units::Name;
use levee_policies::{capacity, eviction, scratch, taints};
use serde::Deserialize;

pub use file::Text;
pub use origin::Origin;

pub const DEFAULT_FILE: &str = "/etc/levee/levee.toml";

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "parsed")]
    pub listen: Listen,
    pub state_dir: Option<PathBuf>,
    pub dry_run: bool,
    #[serde(deserialize_with = "parsed")]
    pub log_format: LogFormat,
    /// The cgroup to treat as the node, in place of the whole host.
    pub scope: Option<PathBuf>,
    /// Whether the agent may give cgroups the `cpu`, `cpuset` and `io` controllers.
    pub enable_controllers: bool,
    /// Whether ordinary users may start jobs, and see their own.
    pub allow_users: bool,
    pub memory: settings::Memory,
    pub cpu: cpu::Settings,
    pub disk: disk::Settings,
    pub cache: cache::Settings,
    pub network: network::Settings,
    pub scratch: scratch::Settings,
    pub eviction: eviction::Settings,
    pub protect: settings::Protect,
    pub capacity: capacity::Settings,
    pub taints: taints::Settings,
    pub node: NodeSettings,
    pub host: host::Settings,
    pub containers: containers::Settings,
    pub kubernetes: kubernetes::Settings,
    pub yarn: yarn::Settings,
    pub probes: ProbeSettings,
    pub metrics: metrics::Settings,
    pub notify: notify::Settings,
    pub recorder: recorder::Settings,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: Listen((Ipv4Addr::LOCALHOST, 9631).into()),
            state_dir: None,
            dry_run: false,
            log_format: LogFormat::Text,
            scope: None,
            memory: settings::Memory::default(),
            enable_controllers: true,
            allow_users: true,
            cpu: Default::default(),
            disk: Default::default(),
            cache: Default::default(),
            network: Default::default(),
            scratch: Default::default(),
            eviction: Default::default(),
            protect: Default::default(),
            capacity: Default::default(),
            taints: Default::default(),
            node: Default::default(),
            host: host::Settings::default(),
            containers: Default::default(),
            kubernetes: Default::default(),
            yarn: Default::default(),
            probes: ProbeSettings::default(),
            metrics: Default::default(),
            notify: Default::default(),
            recorder: Default::default(),
        }
    }
}

impl Config {
    /// Reads `file`, or else the default file if there is one.
    pub fn find(file: Option<&Path>) -> anyhow::Result<Self> {
        Text::find(file)?.parse()
    }

    pub fn read(file: &Path) -> anyhow::Result<Self> {
        Text::read(file)?.parse()
    }

    /// The settings of the rules, as the engine takes them.
    pub(crate) fn rules(&self) -> RuleSettings {
        let Self {
            memory,
            cpu,
            disk,
            cache,
            network,
            scratch,
            eviction,
            protect,
            capacity,
            taints,
            ..
        } = self.clone();
        let contention = contention::Settings { cpu, disk, cache, network };
        RuleSettings { memory, contention, scratch, eviction, protect, capacity, taints }
    }

    /// Returns the configuration as it applies in a pause or a dry run, where rules that may not
    /// act only observe.
    pub fn in_effect(&self, paused: bool) -> Self {
        let enforcement = Enforcement::new(self.dry_run, paused);
        let RuleSettings { memory, contention, scratch, eviction, protect, capacity, taints } =
            self.rules().restrained(enforcement);
        let contention::Settings { cpu, disk, cache, network } = contention;
        let mut config = Self {
            memory,
            cpu,
            disk,
            cache,
            network,
            scratch,
            eviction,
            protect,
            capacity,
            taints,
            ..self.clone()
        };
        config.kubernetes.capacity.write_limits &= enforcement == Enforcement::Full;
        config
    }

    /// Restores the settings that a running agent cannot change, and returns the keys that differed.
    pub fn keep_what_needs_a_restart(&mut self, running: &Self) -> Vec<&'static str> {
        fn keep<T: Clone + PartialEq>(new: &mut T, old: &T) -> bool {
            std::mem::replace(new, old.clone()) != *old
        }
        // Every field is named, so that adding one forces a decision on whether it needs a restart.
        let Self {
            listen,
            state_dir,
            dry_run,
            log_format,
            scope,
            kubernetes,
            yarn,
            probes,
            enable_controllers: _,
            memory: _,
            cpu: _,
            disk: _,
            cache: _,
            network: _,
            scratch: _,
            eviction: _,
            protect: _,
            capacity: _,
            taints: _,
            node: _,
            allow_users: _,
            host: _,
            containers: _,
            notify: _,
            metrics: _,
            recorder: _,
        } = self;
        let keys = [
            ("listen", keep(listen, &running.listen)),
            ("state_dir", keep(state_dir, &running.state_dir)),
            ("dry_run", keep(dry_run, &running.dry_run)),
            ("log_format", keep(log_format, &running.log_format)),
            ("kubernetes.enabled", keep(&mut kubernetes.enabled, &running.kubernetes.enabled)),
            ("scope", keep(scope, &running.scope)),
            ("yarn", keep(yarn, &running.yarn)),
            ("probes", keep(probes, &running.probes)),
        ];
        keys.into_iter().filter_map(|(key, differed)| differed.then_some(key)).collect()
    }

    /// Finds a setting that is invalid in combination with others, and returns its full key and the reason.
    fn conflict(&self) -> Option<(String, String)> {
        let relative = self.scratch.dirs.iter().find(|dir| dir.is_relative());
        let relative =
            relative.map(|dir| ("scratch.dirs".into(), format!("{dir:?} must begin with /")));
        let within = |table| move |(key, why)| (format!("{table}.{key}"), why);
        let capacity = self.capacity.conflict().map(within("capacity"));
        let kubernetes = self.kubernetes.conflict().map(within("kubernetes"));
        let yarn = self.yarn.conflict().map(within("yarn"));
        self.taints
            .conflict()
            .map(within("taints"))
            .or(capacity)
            .or(self.containers.conflict().map(within("containers")))
            .or(kubernetes)
            .or(yarn)
            .or(relative)
    }
}

/// The attributes that the node cannot find out by itself.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NodeSettings {
    pub lifecycle: Option<Name>,
    pub cpuperf: Option<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LogFormat {
    Text,
    Json,
}

impl FromStr for LogFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of([Self::Text, Self::Json], |it| format!("{it:?}").to_lowercase(), text)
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
    #[serde(deserialize_with = "parsed")]
    pub network: ProbeChoice,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ProbeChoice {
    /// Use the fastest mechanism that the kernel accepts.
    #[default]
    Auto,
    /// Use a kprobe, and never fentry. Probes that use neither are not affected.
    Kprobe,
    Off,
}

impl FromStr for ProbeChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of([Self::Auto, Self::Kprobe, Self::Off], |it| format!("{it:?}").to_lowercase(), text)
    }
}
