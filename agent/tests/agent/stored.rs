//! The stored formats. The samples were written by the agent, and must never be edited.

use std::fs;

use anyhow::Result;
use levee::act::journal;
use levee::model::audit::{Action, Record, Undone};
use levee::record::audit_log::AuditLog;
use levee::record::checkpoint::Checkpoint;
use levee::sys::state_dir::StateDir;
use levee_policies::taints::Taint;
use levee_policies::units::Bytes;
use serde_json::Value;

use crate::sample;

#[test]
fn an_audit_log_of_format_1_opens_whole() {
    let files =
        ["", "policy/", "incident/"].map(|dir| sample(&format!("format-1/{dir}audit.jsonl")));
    let text: String = files.iter().map(|file| fs::read_to_string(file).unwrap()).collect();
    let records: Vec<_> =
        files.iter().flat_map(|file| levee::record::audit_log::read(file).unwrap()).collect();
    assert_eq!(records.len(), text.lines().count());
    for (line, record) in text.lines().zip(records) {
        let (stored, read): (Value, _) =
            (serde_json::from_str(line).unwrap(), serde_json::to_value(record.unwrap()).unwrap());
        for (key, value) in stored.as_object().unwrap().iter().filter(|(key, _)| *key != "format") {
            assert_eq!(&read[key], value);
        }
    }
}

#[test]
fn a_checkpoint_of_format_1_opens_and_a_newer_one_is_refused() {
    let checkpoint = Checkpoint::load(&sample("format-1/checkpoint.json")).unwrap();
    assert_eq!(checkpoint.taints[0].taint, Taint::Oom);
    let full = Checkpoint::load(&sample("format-1/policy/checkpoint.json")).unwrap();
    assert!(full.paused && full.taint(Taint::NeedToStop).is_some());
    assert_eq!(full.capacity.unwrap().cpu_millicores.0, 92);

    let newer = tempfile::NamedTempFile::new().unwrap();
    fs::write(&newer, r#"{"format": 99}"#).unwrap();
    assert!(format!("{:#}", Checkpoint::load(newer.path()).unwrap_err()).contains("newer Levee"));
}

/// They are from another boot, so reading them undoes nothing.
#[test]
fn the_journals_of_format_1_open() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let state = StateDir::new(Some(dir.path()));
    fs::copy(sample("format-1/journal.json"), state.journal())?;
    fs::copy(sample("format-1/throttles.json"), state.throttle_journal())?;

    assert!(journal::undo(&state)? == Undone::default());
    assert_eq!(dir.path().read_dir()?.count(), 0);
    Ok(())
}

#[test]
fn rotation_keeps_the_newest_records_in_order() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let file = dir.path().join("audit.jsonl");
    let log = AuditLog::new(file.clone()).rotating_at(Bytes(1));
    (0..9).try_for_each(|number| log.append(&Record::new(Action::Hold, number.to_string())))?;

    let kept: Vec<_> =
        levee::record::audit_log::read(&file)?.into_iter().flatten().map(|it| it.summary).collect();
    assert_eq!(kept, ["5", "6", "7", "8"]);
    Ok(())
}

#[test]
fn a_torn_line_spoils_no_other() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, r#"{"format":1,"id":"#)?;
    AuditLog::new(file.path().into()).append(&Record::new(Action::Hold, "whole".into()))?;

    let records = levee::record::audit_log::read(file.path())?;
    assert!(matches!(&records[..], [Err(_), Ok(record)] if record.summary == "whole"));
    Ok(())
}
