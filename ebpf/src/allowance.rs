//! Keeping offline traffic within its allowance, with no qdisc.
//!
//! A cgroup program cannot delay a packet. It can only pass it, drop it, or tell TCP to slow down.
//! An outgoing TCP packet that is dropped stays in its socket, and is tried again at the next
//! acknowledgement. With nothing in flight there is none, and the socket sleeps for 200 ms. So one
//! shallow token bucket would leave the link idle, and one deep bucket would let bursts fill its queue.
//!
//! There are therefore two tests. A deep virtual queue holds offline traffic to its mean rate. A
//! shallow one, which online traffic fills too, says when the link is congested. Offline packets
//! are then dropped, except those of one TCP socket at a time, which keeps the link busy with a
//! couple of packets in flight. The others sleep, or back off after their losses.
//!
//! CPUs may race for the queues. That only forgives a packet now and then.

use aya_ebpf::bindings::{__sk_buff, bpf_tcp_sock};
use aya_ebpf::helpers::generated::{bpf_get_socket_cookie, bpf_tcp_sock as as_tcp_socket};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, LruHashMap};
use levee_common::{Allowance, BYTE_TIME_SHIFT, EGRESS, INGRESS, LinkQueues};

use crate::kernel::now;
use crate::maps::add;

const MILLISECOND: u64 = 1_000_000;
/// The depth of the queue that sets the mean rate. It outlasts the sleep of a TCP socket.
const OFFLINE_DEPTH: u64 = 300 * MILLISECOND;
/// Packets that are never dropped are charged to that queue only up to this.
const LONGEST_DEBT: u64 = 1000 * MILLISECOND;
/// The link is congested while its virtual queue is longer than this.
const CONGESTED_ABOVE: u64 = 2 * MILLISECOND;
/// The link's queue is charged only up to this, so that offline work resumes soon after a flood.
const LINK_DEPTH: u64 = 4 * MILLISECOND;
const FLOOR_DEPTH: u64 = 20 * MILLISECOND;
/// A packet up to this size, such as a DNS query, may go deeper into the floor's queue, and beyond
/// the allowance, so that bulk traffic cannot crowd it out.
const SMALL_PACKET: u64 = 512;
const FLOOR_DEPTH_FOR_SMALL: u64 = 200 * MILLISECOND;
/// A TCP packet up to this size is an acknowledgement, a handshake or little more. It is never dropped.
const TCP_CONTROL_PACKET: u64 = 114;
/// The socket whose turn it is may send while it has fewer packets than this in flight.
const IN_FLIGHT: u32 = 2;
/// The socket whose turn it is to receive loses a packet after this many bytes.
const BETWEEN_LOSSES: u64 = 30_000;
/// How long a turn lasts before another socket may take it. Ending a turn to receive wastes the
/// packets that are on their way, so it is longer.
const TURN_TO_SEND: u64 = 20 * MILLISECOND;
const TURN_TO_RECEIVE: u64 = 150 * MILLISECOND;
/// TCP ends a connection after 15 failed tries, which take seven seconds. So a socket that has been
/// refused for this long gets a packet through.
const LONGEST_REFUSAL: u64 = 2000 * MILLISECOND;

#[map]
static ALLOWANCES: Array<Allowance> = Array::with_max_entries(2, 0);

#[map]
static LINK_QUEUES: Array<LinkQueues> = Array::with_max_entries(2, 0);

/// The TCP sockets that were refused by their cookies. For incoming packets the cookie is inverted.
#[map]
static REFUSALS: LruHashMap<u64, Refusal> = LruHashMap::with_max_entries(8192, 0);

#[repr(C)]
struct Refusal {
    since: u64,
    /// The socket's count of bytes in that direction. Once that changes, the refusal is over.
    bytes_moved: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Pass,
    /// Pass the packet, and make a TCP sender cut its window.
    Slow,
    Drop,
}

pub struct Packet {
    pub skb: *mut __sk_buff,
    pub direction: u32,
    /// The packet's size on the link.
    pub bytes: u64,
}

impl Packet {
    /// An incoming packet has used the link, whatever becomes of it.
    #[inline(always)]
    pub fn crosses_link(&self, verdict: Verdict) -> bool {
        verdict != Verdict::Drop || self.direction == INGRESS
    }

    #[inline(always)]
    fn tcp_socket(&self) -> Option<&bpf_tcp_sock> {
        // SAFETY: `skb` is the program's context, and the helper returns null or a valid socket.
        unsafe {
            let socket = (*self.skb).__bindgen_anon_2.sk;
            if socket.is_null() { None } else { as_tcp_socket(socket).as_ref() }
        }
    }

    #[inline(always)]
    fn socket_cookie(&self) -> u64 {
        // SAFETY: `skb` is the program's context.
        unsafe { bpf_get_socket_cookie(self.skb.cast()) }
    }

    /// Charges the packet to a virtual queue.
    #[inline(always)]
    fn charge(&self, until: &mut u64, byte_time: u64, now: u64) {
        let time = (self.bytes * byte_time) >> BYTE_TIME_SHIFT;
        if *until < now { *until = now + time } else { add(until, time) }
    }
}

#[inline(always)]
fn state(direction: u32) -> Option<(&'static Allowance, &'static mut LinkQueues)> {
    // SAFETY: a map value stays valid while the program runs.
    Some((ALLOWANCES.get(direction)?, unsafe { &mut *LINK_QUEUES.get_ptr_mut(direction)? }))
}

/// Counts a packet that is never limited towards the link's congestion.
#[inline(always)]
pub fn note_online(packet: &Packet) {
    if let Some((allowance, queues)) = state(packet.direction)
        && allowance.ceiling_byte_time != 0
    {
        charge_link(packet, allowance, queues, now());
    }
}

#[inline(always)]
fn charge_link(packet: &Packet, allowance: &Allowance, queues: &mut LinkQueues, now: u64) {
    if queues.link_until <= now + LINK_DEPTH {
        packet.charge(&mut queues.link_until, allowance.ceiling_byte_time, now);
    }
}

#[inline(always)]
pub fn judge_offline(packet: &Packet) -> Verdict {
    let Some((allowance, queues)) = state(packet.direction) else { return Verdict::Pass };
    let (now, mut verdict) = (now(), Verdict::Pass);
    if now < allowance.until {
        verdict = judge(packet, allowance, queues, now);
        if verdict == Verdict::Drop {
            add(&mut queues.dropped_packets, 1);
        } else {
            if queues.offline_until <= now + LONGEST_DEBT {
                packet.charge(&mut queues.offline_until, allowance.byte_time, now);
            }
        }
        if packet.crosses_link(verdict) {
            charge_link(packet, allowance, queues, now);
        }
    }
    if packet.crosses_link(verdict) {
        add(&mut queues.offline_bytes, packet.bytes);
    }
    verdict
}

#[inline(always)]
fn judge(packet: &Packet, allowance: &Allowance, queues: &mut LinkQueues, now: u64) -> Verdict {
    let is_within_allowance = queues.offline_until <= now + OFFLINE_DEPTH;
    if is_within_allowance && queues.link_until <= now + CONGESTED_ABOVE {
        return Verdict::Pass;
    }
    if let Some(socket) = packet.tcp_socket() {
        if packet.bytes <= TCP_CONTROL_PACKET {
            return Verdict::Pass;
        }
        let may_go_on = match packet.direction {
            EGRESS => may_send(packet, socket, is_within_allowance, queues, now),
            _ => may_receive(packet, socket, is_within_allowance, queues, now),
        };
        if may_go_on {
            return Verdict::Slow;
        }
        // A few packets more would keep every remote sender awake, so the floor serves incoming TCP
        // only when it is all that offline work has.
        if packet.direction == INGRESS && allowance.byte_time < allowance.floor_byte_time {
            return Verdict::Drop;
        }
    }
    let is_small = packet.bytes <= SMALL_PACKET;
    let depth = if is_small { FLOOR_DEPTH_FOR_SMALL } else { FLOOR_DEPTH };
    if (is_within_allowance || is_small) && queues.floor_until <= now + depth {
        packet.charge(&mut queues.floor_until, allowance.floor_byte_time, now);
        return Verdict::Slow;
    }
    Verdict::Drop
}

/// A socket with enough in flight can be refused, since the next acknowledgement makes it try again.
#[inline(always)]
fn may_send(
    packet: &Packet,
    socket: &bpf_tcp_sock,
    is_within_allowance: bool,
    queues: &mut LinkQueues,
    now: u64,
) -> bool {
    let in_flight = (socket.packets_out + socket.retrans_out)
        .saturating_sub(socket.sacked_out + socket.lost_out);
    if in_flight >= IN_FLIGHT {
        return false;
    }
    let cookie = packet.socket_cookie();
    (is_within_allowance && takes_turn(cookie, queues, now, TURN_TO_SEND))
        || is_starved(cookie, socket.bytes_acked, now)
}

/// Only loss keeps a remote sender's window small, so the socket whose turn it is loses a packet now and then.
#[inline(always)]
fn may_receive(
    packet: &Packet,
    socket: &bpf_tcp_sock,
    is_within_allowance: bool,
    queues: &mut LinkQueues,
    now: u64,
) -> bool {
    let cookie = packet.socket_cookie();
    if !(is_within_allowance && takes_turn(cookie, queues, now, TURN_TO_RECEIVE)) {
        return is_starved(!cookie, socket.bytes_received, now);
    }
    let is_spared = queues.turn_bytes < BETWEEN_LOSSES;
    queues.turn_bytes = if is_spared { queues.turn_bytes + packet.bytes } else { 0 };
    is_spared
}

#[inline(always)]
fn takes_turn(cookie: u64, queues: &mut LinkQueues, now: u64, shortest: u64) -> bool {
    if queues.turn_socket != cookie && now >= queues.turn_began + shortest {
        (queues.turn_socket, queues.turn_began, queues.turn_bytes) = (cookie, now, 0);
    }
    queues.turn_socket == cookie
}

/// Notes a refusal, and returns whether the socket has had nothing but refusals for too long.
#[inline(always)]
fn is_starved(key: u64, bytes_moved: u64, now: u64) -> bool {
    // SAFETY: the value is read at once, and stays valid while the program runs.
    match unsafe { REFUSALS.get(key) } {
        Some(refusal) if refusal.bytes_moved == bytes_moved => {
            now >= refusal.since + LONGEST_REFUSAL
        }
        // If the refusal cannot be noted, the packet goes through.
        _ => REFUSALS.insert(key, Refusal { since: now, bytes_moved }, 0).is_err(),
    }
}
