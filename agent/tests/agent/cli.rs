use std::process::Command;

use anyhow::Result;
use levee::record::checkpoint::Checkpoint;
use levee_policies::taints::Taint;

use crate::sample;

/// Whether it succeeded, and all that it printed.
pub fn levee(arguments: &[&str]) -> Result<(bool, String)> {
    let done = Command::new(env!("CARGO_BIN_EXE_levee")).args(arguments).output()?;
    Ok((done.status.success(), String::from_utf8([done.stdout, done.stderr].concat())?))
}

#[test]
fn check_shows_what_a_file_means_or_what_is_wrong_with_it() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let path = file.path().to_string_lossy();

    std::fs::write(&file, "memory.reserve = '1024Mi'")?;
    let (passed, text) = levee(&["check", &path])?;
    assert!(passed && text.contains("Reserve: 1 GiB"), "{text}");

    std::fs::write(&file, "memory.reserve = 'lots'")?;
    let (passed, text) = levee(&["check", &path])?;
    assert!(!passed && text.contains(&format!("{path}:1: memory.reserve")), "{text}");
    Ok(())
}

#[test]
fn a_bad_flag_is_refused_before_anything_is_created() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let state = dir.path().join("state");
    let run =
        ["run", "--dry-run", "--state-dir", &state.to_string_lossy(), "--memory-reserve", "5"];

    let (passed, text) = levee(&run)?;

    assert!(!passed && text.contains("has no unit") && !state.exists(), "{text}");
    Ok(())
}

#[test]
fn audit_explains_each_eviction_with_its_candidates() -> Result<()> {
    let (passed, text) = levee(&["audit", "--state-dir", &sample("format-1").to_string_lossy()])?;
    assert!(passed && text.contains("against a reserve of 300 MiB"), "{text}");
    assert!(text.contains(": chosen") && text.contains(": protected"), "{text}");
    Ok(())
}

#[test]
fn uninstall_removes_only_levees_own_files() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let state = dir.path().to_string_lossy();
    std::fs::write(dir.path().join("notes"), "")?;
    assert!(levee(&["pause", "--state-dir", &state])?.0);
    let files = || dir.path().read_dir().unwrap().count();

    assert!(levee(&["uninstall", "--keep-audit-log", "--state-dir", &state])?.0);
    assert!(files() == 2 && dir.path().join("audit.jsonl").exists());
    assert!(levee(&["uninstall", "--state-dir", &state])?.1.contains("still has files"));
    assert!(files() == 1 && dir.path().join("notes").exists());
    Ok(())
}

#[test]
fn status_says_when_no_agent_runs() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let (passed, text) = levee(&["status", "--state-dir", &dir.path().to_string_lossy()])?;
    assert!(!passed && text.contains("no agent is running"), "{text}");
    Ok(())
}

#[test]
fn with_no_agent_a_taint_and_a_pause_go_to_the_checkpoint_and_only_the_pause_outlasts_a_reset()
-> Result<()> {
    let dir = tempfile::tempdir()?;
    let (state, file) = (dir.path().to_string_lossy(), dir.path().join("checkpoint.json"));
    assert!(!levee(&["pause", "--state-dir", &format!("{state}/typo")])?.0);
    assert!(levee(&["taint", "full", "--state-dir", &state])?.1.contains("high-disk"));

    assert!(levee(&["taint", "High_Disk", "--state-dir", &state])?.0);
    assert!(levee(&["pause", "--state-dir", &state])?.0);
    assert_eq!(Checkpoint::load(&file)?.taints[0].taint, Taint::HighDisk);

    assert!(levee(&["reset", "--all", "--state-dir", &state])?.0);
    assert_eq!(Checkpoint::load(&file)?, Checkpoint { paused: true, ..Checkpoint::default() });
    Ok(())
}

#[test]
fn forecast_scores_each_model_and_draws_them_or_says_what_is_wrong() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let [file, page] =
        ["use.csv", "page.html"].map(|name| dir.path().join(name).display().to_string());
    let rows = |count: i64| {
        String::from_iter(
            (0..count).map(|row| format!("{},{}\n", 1_772_409_600 + row * 300, 1 + row % 48 / 40)),
        )
    };
    std::fs::write(&file, format!("time,<script>\n{}", rows(2000)))?;

    let (passed, text) = levee(&["forecast", &file, "--size", "4", "--json", "--html", &page])?;

    assert!(passed, "{text}");
    let models = &serde_json::from_str::<serde_json::Value>(&text)?["series"][0]["models"];
    assert!(
        models[1]["miss_percent"].as_f64() > Some(10.0) && models[2]["miss_percent"] == 0.0,
        "{text}"
    );
    let page = std::fs::read_to_string(page)?;
    assert!(page.contains("</svg>") && !page.contains("<script>"));

    std::fs::write(&file, rows(500))?;
    let (passed, text) = levee(&["forecast", &file])?;
    assert!(!passed && text.contains("covers 1.7 days"), "{text}");
    Ok(())
}
