//! Telling the `network` probe how each address is reached.

use std::collections::BTreeMap;

use aya::maps::lpm_trie::Key;
use aya::maps::{LpmTrie, MapData, MapError};
use ipnet::IpNet;
use levee_common::Reach;

pub(crate) struct NetworkMap {
    map: LpmTrie<MapData, [u8; 16], u32>,
    written: BTreeMap<IpNet, Reach>,
}

impl NetworkMap {
    pub(super) fn new(map: LpmTrie<MapData, [u8; 16], u32>) -> Self {
        Self { map, written: BTreeMap::new() }
    }

    /// Makes the map match `wanted`.
    pub fn set(&mut self, wanted: &BTreeMap<IpNet, Reach>) -> Result<(), MapError> {
        self.written.retain(|network, _| {
            wanted.contains_key(network) || self.map.remove(&key(network)).is_err()
        });
        // In case the map fills, the networks that must not be limited come first.
        let (over_link, others): (Vec<_>, Vec<_>) =
            wanted.iter().partition(|(_, reach)| **reach == Reach::Link);
        for (network, reach) in others.into_iter().chain(over_link) {
            if self.written.get(network) != Some(reach) {
                self.map.insert(&key(network), *reach as u32, 0)?;
                self.written.insert(*network, *reach);
            }
        }
        Ok(())
    }
}

fn key(network: &IpNet) -> Key<[u8; 16]> {
    let (address, unused_bits) = match network {
        IpNet::V4(network) => (network.network().to_ipv6_mapped(), 96),
        IpNet::V6(network) => (network.network(), 0),
    };
    Key::new(unused_bits + u32::from(network.prefix_len()), address.octets())
}
