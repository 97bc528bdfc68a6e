//! The generated parts of the manual, and the annotated configuration files.
//!
//! `cargo xtask docs` runs these with `WRITE` set, and they then rewrite what has drifted.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::Arc;

use levee::model::config::Config;
use levee::serve::metrics;

use crate::{read_config, repository, status};

const WRITE: &str = "LEVEE_WRITE_DOCS";
const END: &str = "<!-- end -->\n";
/// Lists every setting, and is the source of the configuration reference.
const FULL_FILE: &str = "deploy/levee.full.toml";
/// Lists the common settings, and is installed as `/etc/levee/levee.toml`.
const SHORT_FILE: &str = "deploy/levee.toml";

#[derive(Default)]
struct Setting {
    table: String,
    /// In an array of tables.
    is_entry: bool,
    key: String,
    value: String,
    /// Where `value` is only an example.
    default: Option<String>,
    meaning: String,
}

impl Setting {
    fn header(&self) -> String {
        match self.table.as_str() {
            "" => String::new(),
            table if self.is_entry => format!("[[{table}]]"),
            table => format!("[{table}]"),
        }
    }
}

fn settings(file: &str) -> Vec<Setting> {
    let (mut all, mut next) = (Vec::new(), Setting::default());
    for line in fs::read_to_string(repository(file)).unwrap().lines() {
        if let Some(text) = line.strip_prefix("##") {
            next.meaning += text;
        } else if line.starts_with('[') || line.starts_with("#[[") {
            (next.table, next.is_entry) =
                (line.trim_matches(['#', '[', ']']).into(), line.starts_with('#'));
        } else if let Some((key, rest)) = line.strip_prefix('#').and_then(|it| it.split_once(" = "))
        {
            let (value, default) =
                rest.split_once("  # default: ").map_or((rest, None), |(a, b)| (a, Some(b.into())));
            let (table, meaning) = (next.table.clone(), std::mem::take(&mut next.meaning));
            all.push(Setting {
                table,
                is_entry: next.is_entry,
                key: key.into(),
                value: value.into(),
                default,
                meaning,
            });
        }
    }
    all
}

/// Checks each block of a page against what `generate` makes of its opening comment.
fn check_blocks(page: &str, mut generate: impl FnMut(&str) -> String) {
    let old = fs::read_to_string(repository(page)).unwrap();
    let mut new = String::new();
    for part in old.split_inclusive(END) {
        match part.split_once(" -->\n").filter(|_| part.ends_with(END)) {
            Some((start, _)) => {
                let table = generate(start.rsplit("<!-- ").next().unwrap());
                new += &format!("{start} -->\n\n{table}\n{END}");
            }
            None => new += part,
        }
    }
    if std::env::var_os(WRITE).is_some() {
        fs::write(repository(page), new).unwrap();
    } else {
        assert!(new == old, "{page} has drifted: run `cargo xtask docs`");
    }
}

#[test]
fn the_full_file_changes_nothing_and_states_the_true_defaults() {
    assert_eq!(Config::read(&repository(FULL_FILE)).unwrap(), Config::default());
    for it in settings(FULL_FILE).iter().filter(|it| !it.is_entry) {
        // The rest of `[yarn]` is refused without this.
        let needs = it.table == "yarn" && it.key != "resource_managers";
        let start = it.header() + if needs { "\nresource_managers = ['http://rm']" } else { "" };
        let text = format!("{start}\n{} = {}", it.key, it.value);
        let is_default = read_config(&text).unwrap() == read_config(&start).unwrap();
        assert_eq!(is_default, it.default.is_none(), "{text}");
    }
}

#[test]
fn the_full_file_has_every_key_and_no_other() {
    let all = settings(FULL_FILE);
    let mut listed = BTreeMap::<String, BTreeSet<&str>>::new();
    for it in &all {
        listed.entry(it.header()).or_default().insert(&it.key);
        let parts: Vec<_> = it.table.split_terminator('.').collect();
        for depth in 0..parts.len() {
            let parent = Setting { table: parts[..depth].join("."), ..Setting::default() };
            listed.entry(parent.header()).or_default().insert(parts[depth]);
        }
    }
    // It is described with `offline`, whose keys it shares.
    listed.entry("[kubernetes]".into()).or_default().insert("treat");
    // Other names for the two that are listed.
    listed.entry("[capacity.cpu_by_arch]".into()).or_default().extend(["amd64", "arm64"]);
    for (header, keys) in listed {
        // The error for an unknown key names those that are known.
        let error = read_config(format!("{header}\nunknown = 1")).unwrap_err().to_string();
        let known: BTreeSet<_> = error.split('`').skip(3).step_by(2).collect();
        assert_eq!(keys, known, "in {header:?}");
    }
}

#[test]
fn the_short_file_changes_nothing_and_agrees_with_the_full_file() {
    assert_eq!(Config::read(&repository(SHORT_FILE)).unwrap(), Config::default());
    let full = settings(FULL_FILE);
    let in_full = |table: &str, key: &str, value: &str| {
        let found = full.iter().find(|it| it.table == table && it.key == key && it.value == value);
        found.unwrap_or_else(|| panic!("{FULL_FILE} lacks `{key} = {value}` in [{table}]"))
    };
    for it in settings(SHORT_FILE) {
        // An entry is written inline here, so that it takes only one line to uncomment.
        if let Some(entry) = it.value.strip_prefix("[{ ").and_then(|it| it.strip_suffix(" }]")) {
            for (key, value) in entry.split(", ").map(|pair| pair.split_once(" = ").unwrap()) {
                in_full(&format!("{}.{}", it.table, it.key), key, value);
            }
        } else {
            assert_eq!(in_full(&it.table, &it.key, &it.value).default, it.default, "{}", it.key);
        }
    }
}

#[test]
fn any_one_setting_of_the_short_file_can_be_uncommented() {
    let text = fs::read_to_string(repository(SHORT_FILE)).unwrap();
    for it in settings(SHORT_FILE) {
        let line = format!("{} = {}", it.key, it.value);
        let (before, after) = text.split_at(text.find(&it.header()).unwrap());
        let edited = before.to_owned() + &after.replacen(&format!("#{line}"), &line, 1);
        let alone = format!("{}\n{line}", it.header());
        assert_eq!(read_config(edited).unwrap(), read_config(&alone).unwrap(), "{alone}");
    }
}

#[test]
fn the_configuration_reference_is_current() {
    let (all, mut shown) = (settings(FULL_FILE), 0);
    check_blocks("docs/configuration.md", |comment| {
        let tops: Vec<_> = comment.split(' ').skip(1).map(|it| it.trim_matches('.')).collect();
        let mut table =
            "| Key | Default | Meaning, and the reason for the default |\n|---|---|---|\n"
                .to_owned();
        for it in all.iter().filter(|it| tops.contains(&it.table.split('.').next().unwrap())) {
            let key = match it.is_entry {
                true => format!("{} {}", it.header(), it.key),
                false => format!("{}.{}", it.table, it.key).trim_start_matches('.').into(),
            };
            let default = it.default.clone().unwrap_or(format!("`{}`", it.value));
            table += &format!("| `{key}` | {default} |{} |\n", it.meaning.trim_end_matches('.'));
            shown += 1;
        }
        table
    });
    assert_eq!(shown, all.len(), "each key belongs in one table");
}

fn metrics_page() -> String {
    let mut status = status();
    status.exported = (0..status.snapshot.workloads.len()).collect();
    metrics::render(Arc::new(status)).unwrap()
}

#[test]
fn the_metrics_reference_is_current() {
    let mut table = "| Metric | Type | Labels | Says |\n|---|---|---|---|\n".to_owned();
    for family in metrics_page().split("# HELP ").skip(1) {
        let [help, kind, series, ..] = family.lines().chain(["#"]).collect::<Vec<_>>()[..] else {
            panic!("{family}")
        };
        assert!(!series.starts_with('#'), "give samples/status.json a series for {help}");
        let (name, labels) = series.split_once(['{', ' ']).unwrap();
        let labels = labels
            .split('"')
            .step_by(2)
            .filter_map(|it| it.trim_start_matches(',').strip_suffix('='));
        let labels = Vec::from_iter(labels.map(|it| format!("`{it}`"))).join(", ");
        let (kind, help) = (kind.rsplit(' ').next().unwrap(), help.split_once(' ').unwrap().1);
        let name = if kind == "histogram" { name.replace("_sum", "_bucket") } else { name.into() };
        table += &format!("| `{name}` | {kind} | {labels} | {} |\n", help.trim_end_matches('.'));
    }
    check_blocks("docs/metrics.md", |_| table.clone());
}

#[test]
fn the_alerts_the_dashboard_and_the_manual_name_only_real_metrics() {
    let page = metrics_page();
    let docs = fs::read_dir(repository("docs")).unwrap().map(|it| it.unwrap().path());
    let others = ["deploy/prometheus/levee.rules.yml", "deploy/grafana/levee.json"].map(repository);
    for file in docs.filter(|it| it.extension().is_some_and(|it| it == "md")).chain(others) {
        let text = fs::read_to_string(&file).unwrap();
        let words = text.split(|it: char| !it.is_ascii_alphanumeric() && !"_:".contains(it));
        for name in words.filter(|it| it.starts_with("levee_") && !it.contains(char::is_uppercase))
        {
            let is_served = page.lines().any(|line| line.split(['{', ' ']).next() == Some(name));
            assert!(is_served, "{} names {name}", file.display());
        }
    }
}

#[test]
fn each_alert_has_a_test_and_a_runbook_that_it_links_to() {
    let [rules, tests, runbooks] = [
        "deploy/prometheus/levee.rules.yml",
        "deploy/prometheus/levee.test.yml",
        "docs/runbooks.md",
    ]
    .map(|file| fs::read_to_string(repository(file)).unwrap());
    let alerts: Vec<_> = rules.split("- alert: ").skip(1).collect();
    assert_eq!(alerts.len(), runbooks.matches("\n## Levee").count());
    for alert in alerts {
        let name = alert.lines().next().unwrap();
        assert!(alert.contains(&format!("runbooks.md#{}\n", name.to_lowercase())), "{name}");
        assert!(
            runbooks.contains(&format!("\n## {name}\n"))
                && tests.contains(&format!("alertname: {name}\n")),
            "{name}"
        );
    }
}
