//! Stores a map as a list of pairs, since JSON's keys can only be text.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::traffic::StreamId;

pub fn serialize<S: Serializer>(
    map: &BTreeMap<StreamId, impl Serialize>,
    to: S,
) -> Result<S::Ok, S::Error> {
    to.collect_seq(map)
}

pub fn deserialize<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<BTreeMap<StreamId, T>, D::Error> {
    Vec::<(StreamId, T)>::deserialize(from).map(BTreeMap::from_iter)
}
