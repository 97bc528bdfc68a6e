//! Working out the link, and what is reached over it, from the routes and the devices.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use levee_common::Reach;
use levee_policies::contention::network::Settings;
use levee_policies::units::BitRate;
use nix::libc::{ARPHRD_ETHER, ARPHRD_LOOPBACK};

use super::devices::Devices;
use super::routes::{self, Route};
use super::{Link, NetworkFiles};

/// While the routes stay the same, the devices are read only at one look in this many.
const READ_DEVICES_EVERY: u32 = 12;
/// In IPVS mode, kube-proxy gives this device the address of every Service, wherever its pods are.
const IPVS_DEVICE: &str = "kube-ipvs0";

/// Looks for the link repeatedly. A node has a device for each container, and reading them all is
/// most of what a look costs, so they are remembered from one look to the next.
pub struct LinkFinder {
    files: NetworkFiles,
    routes: Vec<Route>,
    devices: Devices,
    looks: u32,
}

impl LinkFinder {
    pub fn new(files: NetworkFiles) -> Self {
        Self { devices: Devices::new(&files.interfaces), files, routes: Vec::new(), looks: 0 }
    }

    pub fn find(&mut self, settings: &Settings) -> Link {
        self.refresh();
        let Self { files, routes, devices, .. } = &*self;
        let defaults = routes.iter().filter(|route| route.network.prefix_len() == 0);
        let default = defaults.min_by_key(|route| (route.network.addr().is_ipv6(), route.metric));
        let named = (settings.interface.clone().or(default.map(|route| route.device.clone())))
            .filter(|name| files.attribute(name, "type").is_some());
        let interface = named.map(|name| devices.carrier(name));
        let megabits =
            interface.as_ref().and_then(|name| files.attribute(name, "speed")?.parse::<i32>().ok());
        // A device that does not know its speed says -1.
        let speed =
            megabits.and_then(|it| u64::try_from(it).ok()).filter(|it| *it > 0).map(BitRate::mbit);

        let mut own = routes::own_addresses(&files.proc_net);
        if files.attribute(IPVS_DEVICE, "type").is_some() {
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
                routes.iter().map(|route| (route, uses_link(route, link, &own, devices))),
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

    /// Reads the routes, and forgets the devices if they may have changed.
    fn refresh(&mut self) {
        let routes = routes::routes(&self.files.proc_net);
        if routes != self.routes || self.looks.is_multiple_of(READ_DEVICES_EVERY) {
            (self.routes, self.devices) = (routes, Devices::new(&self.files.interfaces));
        }
        self.looks = self.looks.wrapping_add(1);
    }
}

/// A route over another physical device does not use the link. Nor does one to a network that is
/// attached to a bridge or a veth, as containers are. Any other may lead into a tunnel over it.
fn uses_link(route: &Route, link: &str, own: &[IpNet], devices: &Devices) -> bool {
    if devices.rests_on(&route.device, link) {
        return true;
    }
    // Cilium reaches the node's own pods through a gateway that is one of the node's addresses.
    let is_remote =
        |gateway: IpAddr| !(route.network.contains(&gateway) && own.contains(&gateway.into()));
    let may_be_tunnel = match devices.kind(&route.device) {
        Some(ARPHRD_LOOPBACK) => false,
        Some(ARPHRD_ETHER) => route.gateway.is_some_and(is_remote),
        _ => true,
    };
    may_be_tunnel && !devices.has_hardware(&route.device)
}
