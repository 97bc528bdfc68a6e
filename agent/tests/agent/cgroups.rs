//! Cgroup v1 and scopes, on trees of plain files.

use std::fs;
use std::path::Path;

use anyhow::Result;
use levee::cgroup::Cgroup;
use levee_policies::units::Bytes;

#[test]
fn a_cgroup_of_v1_reads_and_writes_as_one_of_v2() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let (memory, cpu) = (dir.path().join("memory"), dir.path().join("cpu"));
    let stat = "shmem 1\ntotal_shmem 300\ntotal_mapped_file 200\ntotal_active_file 1000\ntotal_inactive_file 2000\n";
    for (top, file, text) in [
        (&memory, "memory.stat", stat),
        (&memory, "memory.usage_in_bytes", "10000\n"),
        (&memory, "memory.kmem.usage_in_bytes", "700\n"),
        (&memory, "memory.limit_in_bytes", "9223372036854771712\n"),
        (&memory, "memory.failcnt", "3\n"),
        (&memory, "memory.oom_control", "oom_kill_disable 0\noom_kill 1\n"),
        (&memory, "cgroup.procs", ""),
        (&cpu, "cpuacct.usage", "2500000000\n"),
        (&cpu, "cpu.stat", "nr_throttled 4\n"),
        (&cpu, "cpu.cfs_quota_us", "-1"),
        (&cpu, "cpu.cfs_period_us", "100000\n"),
    ] {
        fs::create_dir_all(top.join("job"))?;
        fs::write(top.join("job").join(file), text)?;
    }
    let job = Cgroup::legacy_root_at(&memory, Some(&cpu))?.open("job")?;

    let (usage, time) = (job.usage().unwrap(), job.cpu(0).unwrap());
    assert_eq!(
        [usage.private_bytes, usage.shared_bytes, usage.shared_mapped_bytes],
        [6000, 300, 200].map(Bytes)
    );
    assert_eq!((time.used_seconds, time.throttled_periods), (2.5, 4));
    assert_eq!(
        (job.limit(), job.limit_hits(), job.counter("memory.events", "oom_kill")),
        (None, Some(3), Some(1))
    );
    assert_eq!((job.is_populated(), job.cores()), (false, None));
    job.write("cpu.max", "50000 100000")?;
    assert_eq!(job.cores(), Some(0.5));
    Ok(())
}

#[test]
fn a_scope_is_a_root_of_its_own_and_never_the_whole_host() -> Result<()> {
    let dir = tempfile::tempdir()?;
    fs::create_dir_all(dir.path().join("pods/one/batch"))?;
    let root = Cgroup::root_at(dir.path())?;
    let scope = |text: &str| root.scope(Path::new(text), Path::new("pods/one/levee"));
    for text in ["pods/one", "/pods/one/", "/sys/fs/cgroup/pods/one", ".."] {
        let batch = scope(text)?.open("batch")?;
        assert_eq!((batch.name().as_str(), batch.full_path()), ("batch", "pods/one/batch".into()));
    }
    for text in ["", "/", "../../..", "../../../..", "pods/two"] {
        assert!(scope(text).is_err(), "{text}");
    }
    Ok(())
}
