//! The configuration: its shape, and how flags override it.

mod file;
mod origin;
pub mod watch;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use levee_policies::decision::Rule;
use levee_policies::settings::{self, Mode, one_of, parsed};
use levee_policies::units::Name;
use levee_policies::{cache, capacity, cpu, disk, eviction, scratch, taints};
use serde::Deserialize;

use crate::flight;
use crate::platform::{host, kubernetes, yarn};
use crate::serve::metrics;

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
    /// The cgroup that stands for the node, in place of the host.
    pub scope: Option<PathBuf>,
    /// Whether the agent may give cgroups the `cpu` and `io` controllers.
    pub enable_controllers: bool,
    pub memory: settings::Memory,
    pub cpu: cpu::Settings,
    pub disk: disk::Settings,
    pub cache: cache::Settings,
    pub scratch: scratch::Settings,
    pub eviction: eviction::Settings,
    pub protect: settings::Protect,
    pub capacity: capacity::Settings,
    pub taints: taints::Settings,
    pub node: NodeSettings,
    pub host: host::Settings,
    pub kubernetes: kubernetes::Settings,
    pub yarn: yarn::Settings,
    pub probes: ProbeSettings,
    pub metrics: metrics::Settings,
    pub recorder: flight::Settings,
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
            cpu: Default::default(),
            disk: Default::default(),
            cache: Default::default(),
            scratch: Default::default(),
            eviction: Default::default(),
            protect: Default::default(),
            capacity: Default::default(),
            taints: Default::default(),
            node: Default::default(),
            host: host::Settings::default(),
            kubernetes: Default::default(),
            yarn: Default::default(),
            probes: ProbeSettings::default(),
            metrics: Default::default(),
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

    /// A pause lets the rules that hold, throttle or evict only observe. A dry run does so to all.
    pub fn in_effect(&self, paused: bool) -> Self {
        let mut config = self.clone();
        config.kubernetes.capacity.write_limits &= !paused && !self.dry_run;
        let Self { memory, cpu, disk, cache, scratch, capacity, taints, dry_run, .. } = &mut config;
        let taints::Settings { oom, high_load, high_disk, low_resource, need_to_stop } = taints;
        let restrain = |mode: &mut Mode| *mode = Mode::Observe.min(*mode);
        if paused || *dry_run {
            // The other memory rules never go further than this one.
            restrain(&mut memory.mode);
            [
                &mut cpu.mode,
                &mut disk.mode,
                &mut cache.mode,
                &mut scratch.mode,
                &mut need_to_stop.mode,
            ]
            .into_iter()
            .for_each(restrain);
        }
        if *dry_run {
            [
                &mut capacity.mode,
                &mut oom.mode,
                &mut high_load.mode,
                &mut high_disk.mode,
                &mut low_resource.mode,
            ]
            .into_iter()
            .for_each(restrain);
        }
        config
    }

    /// How far a rule may go in evicting.
    pub fn mode_of(&self, rule: Rule) -> Mode {
        match rule {
            Rule::Reserve | Rule::Slope | Rule::Overrun | Rule::Reclaim | Rule::Suspect => {
                self.memory.mode
            }
            Rule::Stall => self.memory.mode.min(self.memory.stall.mode),
            Rule::ExtremeKill | Rule::LastResort => {
                self.memory.mode.min(self.memory.extreme_kill.mode)
            }
            Rule::Cpu => self.cpu.mode,
            Rule::Disk => self.disk.mode,
            Rule::Scratch => self.scratch.mode,
            Rule::StopAll if self.eviction.stop_all => self.cpu.mode.max(self.disk.mode),
            Rule::StopAll => Mode::Off,
            Rule::NeedToStop => self.taints.need_to_stop.mode,
        }
    }

    /// Puts back what a running agent cannot change, and returns the keys that differed.
    pub fn keep_what_needs_a_restart(&mut self, running: &Self) -> Vec<&'static str> {
        fn keep<T: Clone + PartialEq>(new: &mut T, old: &T) -> bool {
            std::mem::replace(new, old.clone()) != *old
        }
        let keys = [
            ("listen", keep(&mut self.listen, &running.listen)),
            ("state_dir", keep(&mut self.state_dir, &running.state_dir)),
            ("dry_run", keep(&mut self.dry_run, &running.dry_run)),
            ("log_format", keep(&mut self.log_format, &running.log_format)),
            ("kubernetes.enabled", keep(&mut self.kubernetes.enabled, &running.kubernetes.enabled)),
            ("scope", keep(&mut self.scope, &running.scope)),
            ("yarn", keep(&mut self.yarn, &running.yarn)),
            ("probes", keep(&mut self.probes, &running.probes)),
        ];
        keys.into_iter().filter_map(|(key, differed)| differed.then_some(key)).collect()
    }

    /// A setting that is wrong only beside another, by its whole key.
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
        one_of([Self::Auto, Self::Kprobe, Self::Off], |it| format!("{it:?}").to_lowercase(), text)
    }
}
