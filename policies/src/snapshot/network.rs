//! The node's network link, and the traffic over it.

use std::fmt::{self, Display};
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

use crate::units::{BitRate, Bytes, Name};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NetworkDirection {
    Egress,
    Ingress,
}

impl NetworkDirection {
    pub const ALL: [Self; 2] = [Self::Egress, Self::Ingress];
}

impl Display for NetworkDirection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A value for each direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BothWays<T> {
    pub egress: T,
    pub ingress: T,
}

impl<T> BothWays<T> {
    pub fn from_fn(value: impl FnMut(NetworkDirection) -> T) -> Self {
        let [egress, ingress] = NetworkDirection::ALL.map(value);
        Self { egress, ingress }
    }
}

impl<T> Index<NetworkDirection> for BothWays<T> {
    type Output = T;

    fn index(&self, direction: NetworkDirection) -> &T {
        match direction {
            NetworkDirection::Egress => &self.egress,
            NetworkDirection::Ingress => &self.ingress,
        }
    }
}

impl<T> IndexMut<NetworkDirection> for BothWays<T> {
    fn index_mut(&mut self, direction: NetworkDirection) -> &mut T {
        match direction {
            NetworkDirection::Egress => &mut self.egress,
            NetworkDirection::Ingress => &mut self.ingress,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeNetwork {
    /// The interface of the link, or `None` if there is no such interface or no default route.
    pub interface: Option<Name>,
    /// The speed that the interface reports.
    pub speed_bits_per_second: Option<BitRate>,
    pub totals: BothWays<LinkTotals>,
}

/// The running totals of the link in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LinkTotals {
    /// The interface's own count. It includes traffic that has no socket on the node.
    pub interface_bytes: Option<Bytes>,
    /// The offline traffic that is subject to the allowance and has crossed the link. That includes
    /// incoming packets that were then dropped.
    pub offline_bytes: Bytes,
    pub dropped_packets: u64,
}

/// The offline tier's share of the link in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NetworkAllowance {
    pub direction: NetworkDirection,
    pub bits_per_second: BitRate,
    /// The link less its margin, if its speed is known. Offline work gives way at once whenever all
    /// traffic together exceeds this.
    pub ceiling_bits_per_second: Option<BitRate>,
    /// The rate that offline work keeps even then.
    pub floor_bits_per_second: BitRate,
}
