//! The node's link: its interface, its speed, and which addresses are reached over it.

mod devices;
mod finder;
mod routes;
mod watch;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use ipnet::IpNet;
use levee_common::Reach;
use levee_policies::contention::network::Settings;
use levee_policies::snapshot::NetworkDirection;
use levee_policies::units::{BitRate, Bytes};

use crate::model::config::Config;

pub use finder::LinkFinder;
pub(crate) use watch::LinkWatch;

/// Where the files of a network namespace are.
#[derive(Clone, Debug, PartialEq)]
pub struct NetworkFiles {
    pub proc_net: PathBuf,
    pub interfaces: PathBuf,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Link {
    pub interface: Option<String>,
    pub speed: Option<BitRate>,
    /// How each network is reached. The longest prefix decides.
    pub networks: BTreeMap<IpNet, Reach>,
}

impl NetworkFiles {
    /// The node's own namespace. An agent in a pod may have another, so it looks through PID 1.
    pub fn of_node(config: &Config) -> Self {
        let (proc_net, interfaces) = match config.kubernetes.enabled {
            true => ("/proc/1/net", "/proc/1/root/sys/class/net"),
            false => ("/proc/self/net", "/sys/class/net"),
        };
        Self { proc_net: proc_net.into(), interfaces: interfaces.into() }
    }

    pub fn find_link(&self, settings: &Settings) -> Link {
        LinkFinder::new(self.clone()).find(settings)
    }

    /// Returns the interface's own count of bytes.
    pub fn bytes(&self, interface: &str, direction: NetworkDirection) -> Option<Bytes> {
        let counter = match direction {
            NetworkDirection::Egress => "statistics/tx_bytes",
            NetworkDirection::Ingress => "statistics/rx_bytes",
        };
        self.attribute(interface, counter)?.parse().ok().map(Bytes)
    }

    fn attribute(&self, device: &str, name: &str) -> Option<String> {
        Some(fs::read_to_string(self.interfaces.join(device).join(name)).ok()?.trim().into())
    }
}
