//! `levee report`, on a history that is written by hand.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cli::levee;

/// 2026-05-04 at midnight, UTC.
const MIDNIGHT: i64 = 1_777_852_800_000;
const HOUR: i64 = 3_600_000;

/// An hour in which batch work used one of two cores, and half of 4 GiB.
fn hour(number: i64, finished: u64) -> String {
    let start = MIDNIGHT + number * HOUR;
    let period = json!({
        "format": 1, "start": start, "end": start + HOUR, "seconds": 3600.0,
        "cpu": {"batch": 3600.0, "node": 5400.0, "capacity": 7200.0},
        "memory": {"batch": 7200.0, "node": 10800.0, "capacity": 14400.0},
        "jobs_finished": finished,
        "done": {"parked": 3, "parked_seconds": 9.0, "evicted": 1, "lost_cpu_seconds": 40.0},
        "services": {"<b>db\u{1b}[2J": {"waited_seconds": 2.0}},
    });
    format!("{period}\n")
}

/// Two hours in the log, with a damaged line between them, and the current one in its own file.
fn history() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("usage.jsonl.1"), hour(0, 100)).unwrap();
    fs::write(dir.path().join("usage.jsonl"), format!("{{\"form\n{}", hour(1, 20))).unwrap();
    fs::write(dir.path().join("usage.json"), hour(2, 3)).unwrap();
    dir
}

fn report(dir: &TempDir, flags: &[&str]) -> String {
    let (passed, text) =
        levee(&[&["report", "--state-dir", dir.path().to_str().unwrap()], flags].concat()).unwrap();
    assert!(passed, "{text}");
    text
}

fn totals(dir: &TempDir, flags: &[&str]) -> Value {
    serde_json::from_str(report(dir, &[flags, &["--json"]].concat()).lines().next().unwrap())
        .unwrap()
}

#[test]
fn it_sums_the_periods_that_were_asked_for_and_skips_a_damaged_line() {
    let dir = history();
    let all = totals(&dir, &[]);
    assert_eq!(
        (&all["jobs_finished"], &all["jobs_evicted"], &all["jobs_parked"]),
        (&json!(123), &json!(3), &json!(9))
    );
    assert_eq!(
        (&all["batch_cpu_hours"], &all["batch_memory_gib_hours"]),
        (&json!(3.0), &json!(6.0))
    );
    assert_eq!((&all["mean_cpu_percent"], &all["lost_cpu_seconds"]), (&json!(75.0), &json!(120.0)));
    assert_eq!(
        (&all["services"][0]["waited_seconds"], &all["services"][0]["stalled_seconds"]),
        (&json!(6.0), &Value::Null)
    );
    assert!(report(&dir, &[]).contains("skipped"));

    assert_eq!(totals(&dir, &["--since", "2026-05-04 01:00"])["jobs_finished"], 23);
    assert_eq!(
        totals(&dir, &["--since", "2026-05-04 01:00", "--until", "2026-05-04 02:00"])["jobs_finished"],
        20
    );
    assert!(report(&dir, &["--until", "2026-01-01"]).contains("Nothing was measured"));
}

#[test]
fn a_period_that_a_crash_left_in_both_files_counts_once() {
    let dir = history();
    fs::write(dir.path().join("usage.json"), hour(1, 20)).unwrap();
    assert_eq!(totals(&dir, &[])["jobs_finished"], 120);
}

#[test]
fn the_page_has_charts_and_a_services_name_stays_text_everywhere() {
    let dir = history();
    let file = dir.path().join("report.html");
    let table = report(&dir, &["--html", file.to_str().unwrap()]);
    let page = fs::read_to_string(file).unwrap();
    assert_eq!(page.matches("<svg").count(), 4);
    assert!(page.contains("&lt;b&gt;db") && !page.contains("<b>db"));
    assert!(
        table.contains("3, or 2.38% of those that ended") && !table.contains('\u{1b}'),
        "{table}"
    );
}
