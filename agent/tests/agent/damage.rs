//! Commands read all that is whole in a damaged audit log or recording, and never abort.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::cli::levee;
use crate::incidents::EVICTION;
use crate::sample;

/// A copy of the stored incident, with `change` made to both of its files.
fn incident_with(change: impl Fn(&str) -> String) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("recordings")).unwrap();
    for file in ["audit.jsonl".into(), format!("recordings/{EVICTION}.jsonl")] {
        let text = fs::read_to_string(sample("format-1/incident").join(&file)).unwrap();
        fs::write(dir.path().join(file), change(&text)).unwrap();
    }
    dir
}

fn commands(dir: &Path) -> [Vec<String>; 4] {
    let (page, dir) = (dir.join("page.html").display().to_string(), dir.display().to_string());
    let commands: [&[&str]; 4] =
        [&["audit"], &["explain", EVICTION], &["replay", "--list"], &["replay", "--html", &page]];
    commands
        .map(|words| [words, &["--state-dir", &dir]].concat().into_iter().map(Into::into).collect())
}

/// What each command prints, without the name of the directory.
fn outputs(dir: &TempDir) -> [String; 4] {
    commands(dir.path()).map(|words| {
        let (passed, text) = levee(&Vec::from_iter(words.iter().map(String::as_str))).unwrap();
        assert!(passed, "{words:?}: {text}");
        text.replace(&*dir.path().to_string_lossy(), "")
    })
}

#[test]
fn blank_lines_and_the_zeros_that_a_crash_leaves_change_nothing() {
    let [audit, explanation, _, replay] = outputs(&incident_with(str::to_owned));
    let (blanks, zeros) = ("\n".repeat(3_000_000), "\0".repeat(100_000));

    for dir in [
        incident_with(|text| text.replacen('\n', &blanks, 3)),
        incident_with(|text| format!("{text}{zeros}")),
        incident_with(|text| text.replacen('\n', &format!("\n{zeros}"), 3)),
    ] {
        // The list gives each file's size.
        let [its_audit, its_explanation, list, its_replay] = outputs(&dir);
        assert_eq!([&its_audit, &its_explanation, &its_replay], [&audit, &explanation, &replay]);
        assert!(list.contains(EVICTION), "{list}");
    }
}

/// Gives each number in `value` whose key is `picked` another value.
fn replace_numbers(value: &mut Value, key: &str, picked: &dyn Fn(&str) -> bool, with: &Value) {
    match value {
        Value::Number(_) if picked(key) => *value = with.clone(),
        Value::Array(all) => all.iter_mut().for_each(|it| replace_numbers(it, key, picked, with)),
        Value::Object(all) => {
            all.iter_mut().for_each(|(key, it)| replace_numbers(it, key, picked, with));
        }
        _ => {}
    }
}

#[test]
fn no_command_aborts_on_an_absurd_number() {
    let endings = ["seconds", "bytes", "percent", "cores", "at", "secs", ""];
    for number in [Value::from(1e308), Value::from(-1e308), Value::from(u64::MAX)] {
        for (ending, every) in endings.into_iter().flat_map(|it| [(it, 1), (it, 2)]) {
            let picked = |key: &str| key.ends_with(ending) && key != "format";
            let spoil = |(index, line): (usize, &str)| {
                let mut value: Value = serde_json::from_str(line).unwrap();
                if index % every == every - 1 {
                    replace_numbers(&mut value, "", &picked, &number);
                }
                format!("{value}\n")
            };
            let dir = incident_with(|text| text.lines().enumerate().map(spoil).collect());

            for words in commands(dir.path()) {
                let done = Command::new(env!("CARGO_BIN_EXE_levee")).args(&words).output().unwrap();
                let error = String::from_utf8_lossy(&done.stderr);
                assert!(matches!(done.status.code(), Some(0 | 1)), "{words:?}, {ending}: {error}");
            }
        }
    }
}
