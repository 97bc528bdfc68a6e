//! The metrics of the link, and of each workload's traffic.

use std::fmt;

use levee_policies::contention::network::LinkUse;
use levee_policies::settings::Mode;
use levee_policies::snapshot::{NetworkDirection, Sample};
use levee_policies::units::BitRate;
use prometheus_client::metrics::MetricType::{Counter, Gauge};

use super::identity;
use super::page::{Labels, Page, Value, bytes, whole};
use crate::model::status::Status;

fn labelled(direction: NetworkDirection) -> Labels {
    vec![("direction", direction.to_string())]
}

fn in_bytes(rate: BitRate) -> Value {
    whole(rate.0 / 8)
}

/// Counts the directions in which the allowance has lately held offline work back.
pub(super) fn limiting_directions(status: &Status) -> usize {
    let enforced = status.network_allowance.iter().filter(|it| it.mode == Mode::Enforce);
    enforced
        .flat_map(|it| [it.traffic.egress, it.traffic.ingress])
        .filter(|it| it.is_limiting)
        .count()
}

#[rustfmt::skip]
pub(super) fn link(page: &mut Page<'_>, status: &Status) -> fmt::Result {
    if let Some(network) = &status.snapshot.network {
        let totals = NetworkDirection::ALL.map(|direction| (labelled(direction), network.totals[direction]));
        page.family(Counter, "network_offline_bytes", "Offline traffic that is subject to the allowance and crossed the link.", totals.iter().map(|(labels, it)| (labels.clone(), bytes(it.offline_bytes))))?;
        page.family(Counter, "network_dropped_packets", "Offline packets that were refused. An outgoing TCP packet stays in its socket.", totals.map(|(labels, it)| (labels, whole(it.dropped_packets))))?;
    }
    let Some(network) = &status.network_allowance else { return Ok(()) };
    if let Some(speed) = network.link_bits_per_second {
        page.single(Gauge, "network_link_bytes_per_second", "The speed of the link.", in_bytes(speed))?;
    }
    let mut gauge = |name, help, rate: &dyn Fn(LinkUse) -> Option<BitRate>| {
        let series = NetworkDirection::ALL.into_iter().filter_map(|direction| Some((labelled(direction), in_bytes(rate(network.traffic[direction])?))));
        page.family(Gauge, name, help, series)
    };
    gauge("network_online_bytes_per_second", "Traffic that is not subject to the allowance.", &|it| Some(it.online_bits_per_second))?;
    gauge("network_allowance_bytes_per_second", "What offline work may use, while the rule enforces that.", &|it| it.allowance_bits_per_second.filter(|_| network.mode == Mode::Enforce))
}

pub(super) fn workloads(page: &mut Page<'_>, samples: &[&Sample]) -> fmt::Result {
    let series = samples.iter().flat_map(|sample| {
        NetworkDirection::ALL.into_iter().filter_map(|direction| {
            Some((
                [identity(sample), labelled(direction)].concat(),
                bytes(sample.signals.network_bytes?[direction]),
            ))
        })
    });
    page.family(
        Counter,
        "workload_network_bytes",
        "Bytes that crossed the link, headers included.",
        series,
    )
}
