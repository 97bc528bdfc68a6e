//! The `network` probe's maps. Its arrays have an element for each direction.

pub const EGRESS: u32 = 0;
pub const INGRESS: u32 = 1;
/// The most networks that the probe can tell apart. IPv4 addresses are mapped into IPv6.
pub const MAX_NETWORKS: u32 = 8192;
/// The time that a byte takes at some rate is in nanoseconds, shifted left by this many bits.
pub const BYTE_TIME_SHIFT: u32 = 16;

/// How the node reaches a network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Reach {
    /// Over the link. This is also what an unlisted address counts as.
    Link,
    /// Over the link, and the allowance does not apply.
    Exempt,
    /// Within the node, or over another link. Such traffic is not counted.
    Elsewhere,
}

/// The bytes that one workload has moved over the link.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub bytes: [u64; 2],
}

/// The limit on offline traffic in one direction. Each rate is given as the time that a byte takes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Allowance {
    /// The limit ends at this time, unless the agent has renewed it.
    pub until: u64,
    pub byte_time: u64,
    /// The rate of all traffic together above which the link counts as congested, or zero if there is none.
    pub ceiling_byte_time: u64,
    pub floor_byte_time: u64,
}

/// The state of one direction, which only the probe writes.
///
/// A virtual queue holds no packets. It is the time at which a link of its rate would have finished
/// sending all that has been charged to it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct LinkQueues {
    /// The virtual queue of offline traffic, at the allowance's rate.
    pub offline_until: u64,
    /// The virtual queue of all traffic, at the ceiling's rate.
    pub link_until: u64,
    /// The virtual queue of the offline traffic that has passed only because of the floor.
    pub floor_until: u64,
    /// The cookie of the one offline TCP socket that may keep sending on a congested link, and since when.
    pub turn_socket: u64,
    pub turn_began: u64,
    /// The bytes that this socket has received on a congested link since it last lost a packet.
    pub turn_bytes: u64,
    pub offline_bytes: u64,
    pub dropped_packets: u64,
}
