//! Finding the link in the files of hosts that a guest cannot easily be made into.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use levee::observe::link::{Link, LinkFinder, NetworkFiles};
use levee_common::Reach;
use levee_policies::units::BitRate;

/// A device's name, its type, its speed and its other entries.
type Device<'a> = (&'a str, u32, i32, &'a str);
/// A route's network, its gateway and its device.
type Route<'a> = (&'a str, &'a str, &'a str);

fn write_files(dir: &Path, devices: &[Device], routes: &[Route], own: &[&str]) -> NetworkFiles {
    for (name, kind, speed, entries) in devices {
        let device = dir.join(name);
        entries.split(' ').for_each(|entry| fs::create_dir_all(device.join(entry)).unwrap());
        fs::write(device.join("type"), format!("{kind}\n")).unwrap();
        fs::write(device.join("speed"), format!("{speed}\n")).unwrap();
    }
    let hex = |address: Ipv4Addr| format!("{:08X}", u32::from_ne_bytes(address.octets()));
    let mut table = "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\n".to_owned();
    for (network, gateway, device) in routes {
        let network: ipnet::Ipv4Net = network.parse().unwrap();
        let [to, via, mask] =
            [network.addr(), gateway.parse().unwrap(), network.netmask()].map(hex);
        table += &format!("{device}\t{to}\t{via}\t0001\t0\t0\t0\t{mask}\t0\t0\t0\n");
    }
    fs::write(dir.join("route"), table).unwrap();
    let leaves: String =
        own.iter().map(|address| format!("  |-- {address}\n     /32 host LOCAL\n")).collect();
    fs::write(dir.join("fib_trie"), leaves).unwrap();
    NetworkFiles { proc_net: dir.into(), interfaces: dir.into() }
}

fn find(devices: &[Device], routes: &[Route], own: &[&str], config: &str) -> Link {
    let dir = tempfile::tempdir().unwrap();
    let files = write_files(dir.path(), devices, routes, own);
    files.find_link(&crate::read_config(config).unwrap().network)
}

fn reach(link: &Link, address: &str) -> Reach {
    let address: IpAddr = address.parse().unwrap();
    let matching = link.networks.iter().filter(|(network, _)| network.contains(&address));
    *matching.max_by_key(|(network, _)| network.prefix_len()).unwrap().1
}

const DIRECT: &str = "0.0.0.0";

#[test]
fn the_link_of_a_bridge_on_a_vlan_is_the_bond_which_other_vlans_share() {
    let devices = [
        ("eth0", 1, 1000, "device"),
        ("eth1", 1, 25000, "device"),
        ("bond0", 1, 1000, "bonding lower_eth0"),
        ("bond0.100", 1, 1000, "lower_bond0"),
        ("bond0.200", 1, 1000, "lower_bond0"),
        ("tap0", 1, 10000, ""),
        ("br0", 1, 10000, "lower_bond0.100 lower_tap0"),
    ];
    let routes = [
        ("0.0.0.0/0", "10.0.0.1", "br0"),
        ("10.2.0.0/16", DIRECT, "bond0.200"),
        ("10.3.0.0/16", "10.4.0.1", "eth1"),
    ];

    let link = find(&devices, &routes, &["10.0.0.5"], "");

    assert_eq!((link.interface.as_deref(), link.speed), (Some("bond0"), Some(BitRate::mbit(1000))));
    assert_eq!(["192.0.2.1", "10.2.0.9"].map(|it| reach(&link, it)), [Reach::Link; 2]);
    assert_eq!(
        ["10.3.0.9", "10.0.0.5", "127.0.0.53"].map(|it| reach(&link, it)),
        [Reach::Elsewhere; 3]
    );
    let other = find(&devices, &routes, &[], "network.interface = 'eth1'");
    assert_eq!(
        ["192.0.2.1", "10.3.0.9"].map(|it| reach(&other, it)),
        [Reach::Elsewhere, Reach::Link]
    );
}

#[test]
fn pods_on_other_nodes_and_services_are_over_the_link_and_the_nodes_own_pods_are_not() {
    let devices = ["cni0", "flannel.1", "cilium_host", "cali1", "kube-ipvs0"]
        .map(|name| (name, 1, 10000, ""));
    let devices = [&devices[..], &[("eth0", 1, -1, "device"), ("wg0", 65534, -1, "")]].concat();
    let routes = [
        ("0.0.0.0/0", "10.0.0.1", "eth0"),
        ("10.0.0.0/24", DIRECT, "eth0"),
        ("10.1.1.0/24", DIRECT, "cni0"),
        ("10.1.2.0/24", "10.1.2.0", "flannel.1"),
        ("10.2.1.0/24", "10.2.1.5", "cilium_host"),
        ("10.2.1.5/32", DIRECT, "cilium_host"),
        ("10.2.2.0/24", "10.2.1.5", "cilium_host"),
        ("10.3.1.7/32", DIRECT, "cali1"),
        ("10.4.0.0/16", DIRECT, "wg0"),
    ];

    let link = find(&devices, &routes, &["10.0.0.5", "10.2.1.5", "10.96.0.10"], "");

    assert_eq!((link.interface.as_deref(), link.speed), (Some("eth0"), None));
    assert_eq!(
        ["10.1.1.9", "10.2.1.9", "10.3.1.7", "10.0.0.5"].map(|it| reach(&link, it)),
        [Reach::Elsewhere; 4]
    );
    assert_eq!(
        ["10.1.2.9", "10.2.2.9", "10.4.0.9", "10.96.0.10"].map(|it| reach(&link, it)),
        [Reach::Link; 4]
    );
}

#[test]
fn a_listed_network_is_exempt_whatever_routes_lie_within_it() {
    let devices = [("eth0", 1, 1000, "device"), ("docker0", 1, 10000, "")];
    let routes = [
        ("0.0.0.0/0", "10.0.0.1", "eth0"),
        ("10.0.0.0/24", DIRECT, "eth0"),
        ("10.1.0.0/24", DIRECT, "docker0"),
    ];

    let link = find(&devices, &routes, &[], "network.exempt = ['10.0.0.0/8', 'fd00::/16']");

    assert_eq!(
        ["10.0.0.9", "10.200.0.1", "fd00::1"].map(|it| reach(&link, it)),
        [Reach::Exempt; 3]
    );
    assert_eq!(
        ["10.1.0.2", "192.0.2.1"].map(|it| reach(&link, it)),
        [Reach::Elsewhere, Reach::Link]
    );
}

#[test]
fn a_new_speed_shows_at_once_and_a_new_stack_with_a_new_route_or_within_twelve_looks() {
    let (dir, settings) = (tempfile::tempdir().unwrap(), crate::read_config("").unwrap().network);
    let routes = [("0.0.0.0/0", "10.0.0.1", "br0"), ("10.2.0.0/16", DIRECT, "br0")];
    let cards = [("eth0", 1, 1000, "device"), ("eth1", 1, 1000, "device")];
    write_files(dir.path(), &[("br0", 1, 10000, "lower_eth0")], &[], &[]);
    let mut finder = LinkFinder::new(write_files(dir.path(), &cards, &routes[..1], &[]));
    let move_bridge = |from: &str, to: &str| {
        let [from, to] = [from, to].map(|card| dir.path().join(format!("br0/lower_{card}")));
        fs::rename(from, to).unwrap();
    };
    assert_eq!(finder.find(&settings).interface.as_deref(), Some("eth0"));

    fs::write(dir.path().join("eth0/speed"), "100\n").unwrap();
    move_bridge("eth0", "eth1");
    let link = finder.find(&settings);
    assert_eq!((link.interface.as_deref(), link.speed), (Some("eth0"), Some(BitRate::mbit(100))));

    write_files(dir.path(), &[], &routes, &[]);
    assert_eq!(finder.find(&settings).interface.as_deref(), Some("eth1"));

    move_bridge("eth1", "eth0");
    assert!((0..12).any(|_| finder.find(&settings).interface.as_deref() == Some("eth0")));
}
