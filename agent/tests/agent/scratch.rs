use std::fs;
use std::path::Path;

use anyhow::Result;
use levee::observe::scratch::{Owners, read};
use levee_policies::scratch::Settings;
use levee_policies::units::{Name, Percent};

/// Each job's mebibytes.
fn scan(dir: &Path, max_entries: usize) -> Vec<u64> {
    let settings = Settings {
        dirs: vec![dir.into()],
        above: Percent(0.0),
        max_entries,
        ..Settings::default()
    };
    let owners: Owners = ["many", "plain"].map(|name| (Name::new(name), Name::new(name))).into();
    read(&settings, Some(&owners)).scans[0].jobs.values().map(|size| size.0 >> 20).collect()
}

#[test]
fn a_scan_counts_real_blocks_once_and_a_crowded_job_hides_no_other() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let (many, plain) = (dir.path().join("many"), dir.path().join("plain"));
    [&many, &plain].into_iter().try_for_each(fs::create_dir)?;
    (0..20).try_for_each(|number| fs::write(many.join(number.to_string()), vec![1; 1 << 20]))?;
    fs::write(plain.join("data"), vec![1; 3 << 20])?;
    fs::hard_link(plain.join("data"), plain.join("same"))?;
    fs::File::create(plain.join("holes"))?.set_len(1 << 30)?;
    std::os::unix::fs::symlink(&many, plain.join("link"))?;

    assert_eq!(scan(dir.path(), 1000), [20, 3]);
    assert_eq!(scan(dir.path(), 12), [5, 3]);
    Ok(())
}

#[test]
fn a_missing_directory_is_unknown_and_not_empty() {
    let reading =
        read(&Settings { dirs: vec!["/no/such/dir".into()], ..Settings::default() }, None);
    assert!(reading.volumes == [None] && reading.warnings[0].contains("/no/such/dir"));
}
