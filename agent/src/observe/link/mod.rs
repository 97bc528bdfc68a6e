//! Finding the node's link: its interface, its speed, and which addresses are reached over it.

mod devices;
mod routes;
mod watch;

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use levee_common::Reach;
use levee_policies::contention::network::Settings;
use levee_policies::snapshot::NetworkDirection;
use levee_policies::units::{BitRate, Bytes};

use self::devices::Devices;
use self::routes::Route;
use crate::model::config::Config;

pub(crate) use watch::LinkWatch;

const ETHERNET: &str = "1";
const LOOPBACK: &str = "772";
/// In IPVS mode, kube-proxy gives this device the address of every Service, wherever its pods are.
const IPVS_DEVICE: &str = "kube-ipvs0";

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
        let routes = routes::routes(&self.proc_net);
        let defaults = routes.iter().filter(|route| route.network.prefix_len() == 0);
        let default = defaults.min_by_key(|route| (route.network.addr().is_ipv6(), route.metric));
        let named = (settings.interface.clone().or(default.map(|route| route.device.clone())))
            .filter(|name| self.attribute(name, "type").is_some());
        let devices = Devices::new(&self.interfaces);
        let interface = named.map(|name| devices.carrier(name));
        let megabits =
            interface.as_ref().and_then(|name| self.attribute(name, "speed")?.parse::<i32>().ok());
        // A device that does not know its speed says -1.
        let speed =
            megabits.and_then(|it| u64::try_from(it).ok()).filter(|it| *it > 0).map(BitRate::mbit);

        let mut own = routes::own_addresses(&self.proc_net);
        if self.attribute(IPVS_DEVICE, "type").is_some() {
            let attached = || routes.iter().filter(|route| route.gateway.is_none());
            own.retain(|address| {
                attached()
                    .any(|route| route.network.contains(address) && route.device != IPVS_DEVICE)
            });
        }
        // This is 0.0.0.0/0. The probe's mapped IPv4 addresses must not fall under IPv6's default route.
        let mut networks = BTreeMap::from([(IpNet::default(), Reach::Link)]);
        if let Some(link) = &interface {
            let mut routes = Vec::from_iter(
                routes.iter().map(|route| (route, self.uses_link(route, link, &own, &devices))),
            );
            // Of two routes to one network, the one that is inserted last counts.
            routes.sort_by_key(|(route, uses_link)| (std::cmp::Reverse(route.metric), *uses_link));
            let reach = |uses_link| if uses_link { Reach::Link } else { Reach::Elsewhere };
            networks.extend(
                routes.into_iter().map(|(route, uses_link)| (route.network, reach(uses_link))),
            );
        }
        for exempt in &settings.exempt {
            let around = networks.iter().rfind(|(network, _)| network.contains(&exempt.0));
            networks.insert(exempt.0, around.map_or(Reach::Link, |(_, reach)| *reach));
            let within = networks.iter_mut().filter(|(network, _)| exempt.0.contains(*network));
            within
                .filter(|(_, reach)| **reach == Reach::Link)
                .for_each(|(_, reach)| *reach = Reach::Exempt);
        }
        let loopback = ["127.0.0.0/8", "::1/128"].into_iter().flat_map(str::parse);
        networks.extend(own.into_iter().chain(loopback).map(|network| (network, Reach::Elsewhere)));
        Link { interface, speed, networks }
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

    /// A route over another physical device does not use the link. Nor does one to a network that is
    /// attached to a bridge or a veth, as containers are. Any other may lead into a tunnel over it.
    fn uses_link(&self, route: &Route, link: &str, own: &[IpNet], devices: &Devices<'_>) -> bool {
        if devices.rests_on(&route.device, link) {
            return true;
        }
        // Cilium reaches the node's own pods through a gateway that is one of the node's addresses.
        let is_remote =
            |gateway: IpAddr| !(route.network.contains(&gateway) && own.contains(&gateway.into()));
        let may_be_tunnel = match self.attribute(&route.device, "type").as_deref() {
            Some(LOOPBACK) => false,
            Some(ETHERNET) => route.gateway.is_some_and(is_remote),
            _ => true,
        };
        may_be_tunnel && !devices.has_hardware(&route.device)
    }
}
