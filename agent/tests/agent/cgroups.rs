//! Cgroup v1 and scopes, on trees of plain files.

use std::fs;
use std::path::Path;

use anyhow::Result;
use levee::cgroup::Cgroup;
use levee_policies::units::Bytes;

#[test]
fn a_cgroup_of_v1_reads_and_writes_as_one_of_v2() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let [memory, cpu, io] = ["memory", "cpu", "blkio"].map(|it| dir.path().join(it));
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
        (&io, "blkio.throttle.read_bps_device", ""),
        (&io, "blkio.throttle.write_bps_device", "8:0 7\n"),
        (&io, "blkio.throttle.io_service_bytes_recursive", "8:0 Read 90\n8:0 Write 8\nTotal 98\n"),
        (&io, "blkio.throttle.io_serviced_recursive", "8:0 Read 2\n8:0 Write 1\nTotal 3\n"),
    ] {
        fs::create_dir_all(top.join("job"))?;
        fs::write(top.join("job").join(file), text)?;
    }
    let job = Cgroup::legacy_root_at(&memory, Some(&cpu), Some(&io))?.open("job")?;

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
    job.write("io.max", "8:0 rbps=4096")?;
    assert_eq!(job.read("io.max")?, "8:0 rbps=4096 wbps=7\n");
    assert_eq!(job.read("io.stat")?, "8:0 rbytes=90 wbytes=8 rios=2 wios=1\n");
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
