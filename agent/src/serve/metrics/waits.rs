//! The histograms of services' run-queue waits.

use std::fmt;

use levee_policies::snapshot::{Histogram, Sample, Signals};
use prometheus_client::encoding::NoLabelSet;
use prometheus_client::metrics::MetricType;

use super::identity;
use super::page::Page;

pub(super) fn histograms(page: &mut Page<'_>, samples: &[&Sample]) -> fmt::Result {
    let help = "How long an online workload's threads waited for each time slice.";
    family(page, "workload_wait_seconds", help, samples, |it| {
        Some((it.waits.as_ref()?.all, it.waited_seconds?))
    })?;
    let help = "The part of each such wait during which offline work had the CPU.";
    family(page, "workload_wait_behind_offline_seconds", help, samples, |it| {
        Some((it.waits.as_ref()?.behind_offline, it.waited_behind_offline_seconds?))
    })
}

/// `pick` gives a workload's histogram, and the sum of its waits.
fn family(
    page: &mut Page<'_>,
    name: &str,
    help: &str,
    samples: &[&Sample],
    pick: fn(&Signals) -> Option<(Histogram, f64)>,
) -> fmt::Result {
    let mut family = page.0.encode_descriptor(name, help, None, MetricType::Histogram)?;
    for (sample, (histogram, sum)) in samples.iter().filter_map(|it| Some((it, pick(&it.signals)?)))
    {
        // The encoder writes the largest number as `+Inf`.
        let bounds = Histogram::bounds().map(|bound| bound.as_secs_f64()).chain([f64::MAX]);
        let buckets = Vec::from_iter(bounds.zip(histogram.0));
        let labels = identity(sample);
        family.encode_family(&labels)?.encode_histogram::<NoLabelSet>(
            sum,
            histogram.count(),
            &buckets,
            None,
        )?;
    }
    Ok(())
}
