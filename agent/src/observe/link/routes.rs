//! The kernel's routes and the node's own addresses, as `/proc/net` lists them.

use std::fs::File;
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use ipnet::IpNet;

/// No more than this is read of one table. It holds about 8,000 routes.
const MAX_TABLE_BYTES: u64 = 1 << 20;
const RTF_REJECT: u32 = 0x200;

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub network: IpNet,
    pub device: String,
    pub gateway: Option<IpAddr>,
    pub metric: u32,
}

/// Lists the IPv4 routes and then the IPv6 ones, without those that lead nowhere.
pub fn routes(proc_net: &Path) -> Vec<Route> {
    let (v4, v6) = (table(proc_net, "route"), table(proc_net, "ipv6_route"));
    v4.lines().filter_map(v4_route).chain(v6.lines().filter_map(v6_route)).collect()
}

/// Lists the addresses and the ranges that are the node's own.
pub fn own_addresses(proc_net: &Path) -> Vec<IpNet> {
    let (trie, mut address, mut own) = (table(proc_net, "fib_trie"), None, Vec::new());
    // A line such as `|-- 10.0.0.1` is followed by lines such as `/32 host LOCAL`.
    for line in trie.lines().map(str::trim) {
        if let Some(leaf) = line.strip_prefix("|-- ") {
            address = leaf.parse::<IpAddr>().ok();
        } else if let Some(length) =
            line.strip_prefix('/').and_then(|it| it.strip_suffix(" host LOCAL"))
        {
            own.extend(
                address
                    .zip(length.parse().ok())
                    .and_then(|(address, length)| IpNet::new(address, length).ok()),
            );
        }
    }
    let v6 = table(proc_net, "if_inet6");
    own.extend(
        v6.lines().filter_map(|line| Some(IpNet::from(v6_address(line.split(' ').next()?)?))),
    );
    own
}

/// A table that is missing, as where IPv6 is off, is empty.
fn table(proc_net: &Path, name: &str) -> String {
    File::open(proc_net.join(name))
        .and_then(|file| io::read_to_string(file.take(MAX_TABLE_BYTES)))
        .unwrap_or_default()
}

fn hex(digits: &str) -> Option<u32> {
    u32::from_str_radix(digits, 16).ok()
}

fn v6_address(digits: &str) -> Option<IpAddr> {
    Some(Ipv6Addr::from_bits(u128::from_str_radix(digits, 16).ok()?).into())
}

fn v4_address(digits: &str) -> Option<IpAddr> {
    Some(Ipv4Addr::from(hex(digits)?.to_ne_bytes()).into())
}

fn v4_route(line: &str) -> Option<Route> {
    let words = Vec::from_iter(line.split_whitespace());
    let [device, destination, gateway, flags, _, _, metric, mask, ..] = words[..] else {
        return None;
    };
    leads_somewhere(device, flags)?.then_some(Route {
        network: IpNet::new(v4_address(destination)?, hex(mask)?.count_ones() as u8).ok()?,
        device: device.into(),
        gateway: v4_address(gateway).filter(|address| !address.is_unspecified()),
        metric: metric.parse().ok()?,
    })
}

fn v6_route(line: &str) -> Option<Route> {
    let words = Vec::from_iter(line.split_whitespace());
    let [destination, length, _, _, gateway, metric, _, _, flags, device] = words[..] else {
        return None;
    };
    leads_somewhere(device, flags)?.then_some(Route {
        network: IpNet::new(v6_address(destination)?, hex(length)? as u8).ok()?,
        device: device.into(),
        gateway: v6_address(gateway).filter(|address| !address.is_unspecified()),
        metric: hex(metric)?,
    })
}

/// A black hole has `*` for its device.
fn leads_somewhere(device: &str, flags: &str) -> Option<bool> {
    Some(hex(flags)? & RTF_REJECT == 0 && device != "*")
}
