//! Network: the bytes that each workload moves over the node's link.
//!
//! Both programs are attached to the node's cgroup, so they see each packet of every socket below
//! it, in any network namespace.

use aya_ebpf::bindings::{__sk_buff, BPF_F_NO_PREALLOC};
use aya_ebpf::helpers::generated::bpf_skb_load_bytes;
use aya_ebpf::macros::{cgroup_skb, map};
use aya_ebpf::maps::lpm_trie::Key;
use aya_ebpf::maps::{HashMap, LpmTrie};
use aya_ebpf::programs::SkBuffContext;
use levee_common::{
    EGRESS, INGRESS, MAX_NETWORKS, MAX_WORKLOADS, Mark, Reach, Signal, Traffic, UNPLACED,
};

use crate::allowance::{Packet, Verdict, judge_offline, note_online};
use crate::cost::counted;
use crate::maps::{add, entry};
use crate::place::socket_owner;

const IPV4: u16 = 0x0800;
const ETHERNET_HEADER: u64 = 14;
/// The usual size of a TCP header, with timestamps.
const TCP_HEADER: u64 = 32;

#[map]
static TRAFFIC: HashMap<u64, Traffic> = HashMap::with_max_entries(MAX_WORKLOADS, 0);

/// The [`Reach`] of each network.
#[map]
static NETWORKS: LpmTrie<[u32; 4], u32> =
    LpmTrie::with_max_entries(MAX_NETWORKS, BPF_F_NO_PREALLOC);

/// Returns 1 to send, 3 to send and signal congestion, or 2 to drop and signal congestion. With 0,
/// which also drops, a UDP sender would get `EPERM`.
#[cgroup_skb(egress)]
pub fn network_egress(context: SkBuffContext) -> i32 {
    match verdict::<EGRESS>(context.skb.skb) {
        Verdict::Pass => 1,
        Verdict::Slow => 3,
        Verdict::Drop => 2,
    }
}

/// Returns 1 to keep the packet, or 0 to drop it.
#[cgroup_skb(ingress)]
pub fn network_ingress(context: SkBuffContext) -> i32 {
    match verdict::<INGRESS>(context.skb.skb) {
        Verdict::Drop => 0,
        Verdict::Pass | Verdict::Slow => 1,
    }
}

/// The direction is a constant, so that each program gets its own copy of the code.
#[inline(always)]
fn verdict<const DIRECTION: u32>(skb: *mut __sk_buff) -> Verdict {
    let mut verdict = Verdict::Pass;
    counted(Signal::Network, || verdict = count_and_judge(skb, DIRECTION));
    verdict
}

#[inline(always)]
fn count_and_judge(skb: *mut __sk_buff, direction: u32) -> Verdict {
    // SAFETY: `skb` is the program's context.
    let (length, segments, is_ipv4) =
        unsafe { ((*skb).len, (*skb).gso_segs.max(1), (*skb).protocol == u32::from(IPV4.to_be())) };
    let reach = reach_of_peer(skb, direction, is_ipv4);
    if reach == Reach::Elsewhere as u32 {
        return Verdict::Pass;
    }
    // A packet of up to 64 KiB crosses the link as many segments, each with its own headers.
    let headers = if is_ipv4 { 20 } else { 40 } + TCP_HEADER;
    let bytes = u64::from(length) + u64::from(segments) * (ETHERNET_HEADER + headers) - headers;
    let (owner, packet) = (socket_owner(skb), Packet { skb, direction, bytes });
    let verdict = if owner.is(Mark::OFFLINE) && reach == Reach::Link as u32 {
        judge_offline(&packet)
    } else {
        note_online(&packet);
        Verdict::Pass
    };
    if owner.workload != UNPLACED
        && packet.crosses_link(verdict)
        && let Some(traffic) = entry(&TRAFFIC, &owner.workload)
    {
        add(&mut traffic.bytes[direction as usize], bytes);
    }
    verdict
}

#[inline(always)]
fn reach_of_peer(skb: *mut __sk_buff, direction: u32, is_ipv4: bool) -> u32 {
    let mapped = |address: u32| [0, 0, 0xffff_u32.to_be(), address];
    let addresses = match is_ipv4 {
        true => load::<[u32; 2]>(skb, 12).map(|[from, to]| [mapped(from), mapped(to)]),
        false => load::<[[u32; 4]; 2]>(skb, 8),
    };
    let Some([from, to]) = addresses else { return Reach::Elsewhere as u32 };
    // A container that talks to its own address is on its loopback device.
    if (0..4).fold(0, |differences, word| differences | (from[word] ^ to[word])) == 0 {
        return Reach::Elsewhere as u32;
    }
    let peer = Key::new(128, if direction == EGRESS { to } else { from });
    NETWORKS.get(&peer).copied().unwrap_or(Reach::Link as u32)
}

/// Reads from the packet, which begins at its IP header.
#[inline(always)]
fn load<T: Default>(skb: *mut __sk_buff, offset: u32) -> Option<T> {
    let mut value = T::default();
    // SAFETY: the helper checks the range, and `T` is always an array of integers.
    let failure = unsafe {
        bpf_skb_load_bytes(skb.cast(), offset, (&raw mut value).cast(), size_of::<T>() as u32)
    };
    (failure == 0).then_some(value)
}
