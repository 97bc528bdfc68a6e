//! A network link inside the guest: a veth pair that leads to a server in a namespace of its own.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::{Load, NETWORK_BLOCK, Node, PROGRAMS, Workload, kernel, run};

pub const PORT: u16 = 7000;
/// The addresses of the server at the far end.
pub const FAR: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 9, 0, 2)), PORT);
pub const FAR_V6: SocketAddr =
    SocketAddr::new(IpAddr::V6(Ipv6Addr::new(0xfd09, 0, 0, 0, 0, 0, 0, 2)), PORT);
pub const FAR_EXEMPT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 77, 0, 1)), PORT);

/// An address for documentation, to which a guest's namespace has no route.
pub const NOWHERE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1)), PORT);

pub struct Link {
    /// The server. It is in the root cgroup, so it is no workload of the node.
    pub far: Workload,
}

impl Link {
    /// Makes `link0` the interface of the node's default route. It reports 10 Gbit/s.
    pub fn new(node: &Node) -> Result<Self> {
        kernel::load_module("drivers/net/veth")?;
        connect(node, ("far", "link0"), 9)?;
        run("ip route add default via 10.9.0.2")?;
        run("ip -n far address add 10.77.0.1/32 dev lo")?;
        let far = Workload::spawn_by("", inside("far").arg("--here"))?;
        far.run(Load::Serve(PORT))?;
        Ok(Self { far })
    }

    /// Slows the link to this many Mbit/s, with 200 ms of buffer at each end.
    pub fn slowed_to(self, rate: u32) -> Result<Self> {
        kernel::load_module("net/sched/sch_tbf")?;
        for (namespace, device) in [("", "link0"), ("-n far", "eth0")] {
            run(&format!(
                "tc {namespace} qdisc add dev {device} root tbf rate {rate}mbit burst 16k latency 200ms"
            ))?;
        }
        Ok(self)
    }

    /// Starts a workload in a namespace of its own, which the node routes for, as it does for a pod.
    /// The pod is 10.8.0.2, and reaches the node at 10.8.0.1.
    pub fn pod(&self, node: &Node, path: &str) -> Result<Workload> {
        node.sysctl("net.ipv4.ip_forward", 1)?;
        node.sysctl("net.ipv6.conf.all.forwarding", 1)?;
        connect(node, ("pod", "pod0"), 8)?;
        node.cgroup(path)?;
        Workload::spawn_by(path, inside("pod").args(["--in", path]))
    }
}

/// Joins a new namespace to the node's by a veth pair, with the addresses 10.N.0.x and fd0N::x.
fn connect(node: &Node, (namespace, device): (&str, &str), subnet: u8) -> Result<()> {
    node.change(&format!("ip netns add {namespace}"), &format!("ip netns delete {namespace}"))?;
    node.change(
        &format!("ip link add {device} type veth peer name eth0 netns {namespace}"),
        &format!("ip link delete {device}"),
    )?;
    let within = format!("ip -n {namespace}");
    for (ip, device, host) in [("ip", device, 1), (&within, "eth0", 2)] {
        run(&format!("{ip} address add 10.{subnet}.0.{host}/24 dev {device}"))?;
        run(&format!("{ip} address add fd0{subnet}::{host}/64 dev {device} nodad"))?;
        run(&format!("{ip} link set {device} up"))?;
    }
    run(&format!("{within} link set lo up"))?;
    run(&format!("{within} route add default via 10.{subnet}.0.1"))?;
    run(&format!("{within} -6 route add default via fd0{subnet}::1")).map(drop)
}

fn inside(namespace: &str) -> Command {
    let mut command = Command::new("nsenter");
    command.arg(format!("--net=/run/netns/{namespace}")).arg(format!("{PROGRAMS}/load"));
    command
}

/// The Mbit/s of data that reach a workload over the next so many seconds.
pub fn megabits(receiver: &Workload, seconds: u64) -> Result<f64> {
    receiver.run(Load::Forget)?;
    let began = Instant::now();
    sleep(Duration::from_secs(seconds));
    let blocks = receiver.run(Load::Rounds)? as f64;
    Ok(blocks * NETWORK_BLOCK as f64 * 8.0 / 1e6 / began.elapsed().as_secs_f64())
}
