//! `audit`, `explain` and `replay` on a stored incident: a throttled leak that was then evicted.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::cli::levee;
use crate::sample;

pub const EVICTION: &str = "66384835bcb0a";

fn recording() -> PathBuf {
    sample("format-1/incident/recordings").join(EVICTION).with_extension("jsonl")
}

fn run(words: &[&str]) -> (bool, String) {
    levee(&[words, &["--state-dir", &sample("format-1/incident").to_string_lossy()]].concat())
        .unwrap()
}

fn actions(filters: &[&str]) -> Vec<String> {
    let (passed, text) = run(&[&["audit", "--json"], filters].concat());
    assert!(passed, "{text}");
    let action =
        |line| serde_json::from_str::<Value>(line).unwrap()["action"].as_str().unwrap().into();
    text.lines().map(action).collect()
}

/// Each decision as its change, its action and its workload.
fn replay_with(config: &str) -> Vec<String> {
    replay_of(EVICTION, config)
}

fn replay_of(recording: &str, config: &str) -> Vec<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, config).unwrap();
    let (_, text) =
        run(&["replay", recording, "--json", "--config", &file.path().to_string_lossy()]);
    let words = |it: &Value| {
        format!("{} {} {}", it["change"], it["action"], it["workload"]).replace('"', "")
    };
    serde_json::from_str::<Value>(&text).unwrap()["decisions"]
        .as_array()
        .unwrap()
        .iter()
        .map(words)
        .collect()
}

/// What `levee replay` says of a file with these contents, and the page that it writes.
fn replay_file(contents: &str) -> (bool, String, String) {
    let dir = tempfile::tempdir().unwrap();
    let [file, page] = ["copy", "page.html"].map(|name| dir.path().join(name));
    fs::write(&file, contents).unwrap();
    let (passed, text) =
        run(&["replay", &file.to_string_lossy(), "--html", &page.to_string_lossy()]);
    (passed, text, fs::read_to_string(page).unwrap_or_default())
}

#[test]
fn audit_filters_by_job_action_and_time() {
    for job in ["batch/leak", "leak", "batch/l*k"] {
        assert_eq!(actions(&["--job", job]), ["throttle", "hold", "evict"]);
    }
    assert_eq!(actions(&["--action", "Evict,drop-off"]), ["drop-off", "evict"]);
    let window = ["--since", "2026-12-26 07:37:20", "--until", "2026-12-26T08:37:22+01:00"];
    assert_eq!(actions(&window), ["throttle"]);
    assert_eq!(actions(&["--job", "leak", "--since", "100 years ago"]).len(), 3);
    assert_eq!(run(&["audit", "--job", "lea"]), (true, "No record matches.\n".into()));
    assert!(!run(&["audit", "--since", "lately"]).0);
}

#[test]
fn explain_says_why_each_candidate_was_chosen_or_skipped() {
    let (passed, text) = run(&["explain", &EVICTION.to_uppercase()]);

    let line = |name| text.lines().find(|it| it.trim_start().starts_with(name)).unwrap_or("");
    assert!(
        passed && line("Rule").contains("reserve") && line("pool reserve").contains("1.3 GiB"),
        "{text}"
    );
    assert!(line("batch/leak").contains("chosen") && line("batch/ledger").contains("protected"));
    assert!(line("batch/report").contains("a larger one was enough"));
    let json: Value = serde_json::from_str(&run(&["explain", EVICTION, "--json"]).1).unwrap();
    assert_eq!(json["recording"], *recording().to_string_lossy());
    assert!(matches!(run(&["explain", "123"]), (false, text) if text.contains("no record")));
}

#[test]
fn explain_credits_priority_and_protection_only_to_rules_that_go_by_them() {
    let log = fs::read_to_string(sample("format-1/incident/audit.jsonl")).unwrap();
    let log = log.replace(r#"report","priority":0"#, r#"report","priority":9"#);
    for (rule, report, ledger) in [
        ("reserve", "its priority is higher", "ordinary eviction skips it"),
        ("overrun", "another overran its hold", "ordinary eviction skips it"),
        ("extreme-kill", "another uses more", "this rule may end it"),
    ] {
        let dir = tempfile::tempdir().unwrap();
        let log = log.replace(r#""rule":"reserve""#, &format!(r#""rule":"{rule}""#));
        fs::write(dir.path().join("audit.jsonl"), log).unwrap();

        let words = ["explain", EVICTION, "--state-dir", &dir.path().to_string_lossy()];
        let (_, text) = levee(&words).unwrap();

        let says = |name, why| text.lines().any(|it| it.contains(name) && it.contains(why));
        assert!(says("batch/report", report) && says("batch/ledger", ledger), "{text}");
    }
}

#[test]
fn a_recording_of_format_1_replays_as_it_was_and_shows_what_another_configuration_changes() {
    let (throttle, eviction) = ("same throttle batch/leak", "same evict batch/leak");
    assert!(run(&["replay"]).1.contains("0 of 2 decision(s) would differ"));
    assert_eq!(replay_with(""), [throttle, eviction]);

    assert_eq!(replay_with("memory.reserve = '1400 MiB'"), [throttle, "earlier evict batch/leak"]);
    assert_eq!(replay_with("memory.reserve = '1 GiB'"), [throttle, "dropped evict batch/leak"]);
    assert_eq!(replay_with("cpu.mode = 'off'"), ["dropped throttle batch/leak", eviction]);
    let spared = replay_with("[[host.offline]]\ncgroup = 'batch/leak'\nprotected = true");
    assert_eq!(spared, [throttle, "dropped evict batch/leak", "added evict batch/ledger"]);
}

#[test]
fn a_replay_tries_the_selectors_of_kubernetes_and_yarn() {
    let pod = json!({"namespace": "etl", "marks": {"labels": {"levee.sh/class": "offline"}, "annotations": {}}});
    let master = json!({"container": "container_1700000000000_0001_01_000001", "applications": {}});
    let managers = "yarn.resource_managers = ['http://127.0.0.1:8088']\n";
    let spared = ["dropped evict batch/leak", "added evict batch/ledger"];
    for (platform, input, recorded, other) in [
        ("kubernetes", pod, String::new(), "kubernetes.namespaces = ['other']"),
        ("yarn", master, format!("{managers}yarn.protect_masters = false\n"), managers),
    ] {
        // The stored incident, as if the leak had been a pod or a container.
        let inputs = json!({"672": [platform, input]});
        let text = fs::read_to_string(recording()).unwrap();
        let text = text.replacen(
            r#""judged":{"#,
            &format!(r#""judged":{{"selector_inputs":{inputs},"#),
            1,
        );
        let text =
            text.replacen("scratch.dirs", &(recorded.replace('\n', "\\n") + "scratch.dirs"), 1);
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        let replay = |config| replay_of(&file.path().to_string_lossy(), config);

        assert!(replay(&recorded).contains(&"same evict batch/leak".into()), "{platform}");
        assert!(
            replay(other).ends_with(&spared.map(String::from)),
            "{platform}: {:?}",
            replay(other)
        );
    }
}

#[test]
fn the_page_stands_alone_and_names_stay_text() {
    let text =
        fs::read_to_string(recording()).unwrap().replace("batch/leak", "batch/<script>\\u001b[2J");

    let (passed, output, page) = replay_file(&text);

    assert!(passed && !output.contains('\x1b'), "{output}");
    assert!(page.contains("batch/&lt;script&gt;") && page.matches("<svg").count() >= 4);
    assert!(["<script", "src=", "href=", "url("].iter().all(|it| !page.contains(it)));
}

#[test]
fn a_torn_recording_opens_and_a_damaged_or_newer_one_says_what_is_wrong() {
    let text = fs::read_to_string(recording()).unwrap();
    assert!(replay_file(&text[..text.len() - 40]).1.contains("0 of 2"));
    assert!(replay_file(&text.replace('\n', "\r\n")).1.contains("0 of 2"));

    let damaged = text.replacen("{\"pass\"", "{\"gas\"", 1);
    let newer = text.replacen("\"format\":1", "\"format\":2", 1);
    for (contents, cause) in [("", "empty"), (&damaged, "line 3"), (&newer, "newer Levee")] {
        assert!(
            matches!(replay_file(contents), (false, text, _) if text.contains(cause)),
            "{cause}"
        );
    }
}
