//! oomd, as the benchmarks set it up to compare Levee with.

use serde_json::{Value, json};

pub const RULES_FILE: &str = "/run/oomd.json";

/// The command that starts oomd at its shortest interval, which is one second.
pub fn command() -> String {
    format!("oomd --interval 1 --config {RULES_FILE}")
}

/// Rules that kill one of the cgroups `jobs` once `parent` holds more than `line` bytes.
pub fn rules(parent: &str, jobs: &str, line: i64) -> Value {
    let above = json!({"name": "memory_above", "args": {
        "cgroup": parent, "threshold": format!("{}K", line >> 10), "duration": "0",
    }});
    let kill = json!({"name": "kill_by_memory_size_or_growth", "args": {
        "cgroup": jobs, "post_action_delay": "0",
    }});
    json!({"rulesets": [{
        "name": "line", "silence-logs": "engine,plugins",
        "detectors": [["at the line", above]], "actions": [kill],
    }]})
}
