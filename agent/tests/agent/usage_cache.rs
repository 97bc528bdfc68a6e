#![expect(deprecated, reason = "the library offers the cache only under its earlier name")]

use levee::reflex::Weights as UsageCache;
use levee_policies::snapshot::{Sample, Signals, Snapshot, Usage, Workload};
use levee_policies::units::{Bytes, CgroupId};

const JOB: CgroupId = CgroupId(7);

/// A cache from a snapshot in which the job runs, and has been charged this much.
fn cache_of_running_job(charged: Bytes) -> UsageCache {
    let job = Sample {
        workload: Workload {
            id: JOB,
            name: "job".to_owned().into(),
            offline: Some(Default::default()),
        },
        populated: true,
        memory: Some(Usage::default()),
        swap_bytes: None,
        cache: None,
        cpu: None,
        limit_hits: None,
        signals: Signals { charged_bytes: Some(charged), ..Signals::default() },
    };
    UsageCache::new(&Snapshot { workloads: vec![job], ..Snapshot::default() }, Default::default())
}

#[test]
fn a_victim_that_has_gone_stays_gone_until_its_job_allocates_again() {
    let (before, after) = (Bytes::mib(10), Bytes::mib(11));
    let mut cache = cache_of_running_job(before);
    cache.note_departure(JOB);

    for _ in 0..2 {
        cache.replace_with(cache_of_running_job(before));
        assert_eq!(cache.cached_size(JOB, before), Some(None));
    }

    cache.replace_with(cache_of_running_job(after));
    assert!(matches!(cache.cached_size(JOB, after), Some(Some(_))));
}
