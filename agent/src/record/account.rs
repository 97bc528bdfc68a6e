//! A record in full, for a person: its rule, each figure, and each candidate's fate.

use levee_policies::decision::{Considered, Figures, Rule, Verdict};
use levee_policies::units::{Bytes, Name, Percent};
use serde_json::{Value, json};

use crate::model::audit::grounds::{duration, part};
use crate::model::audit::{Action, Record};

pub struct Account {
    /// The rule's name, and what it does.
    pub rule: Option<String>,
    pub figures: Vec<(String, String)>,
    /// One row for each candidate, with the columns of [`Self::COLUMNS`].
    pub candidates: Vec<[String; 4]>,
}

impl Account {
    pub const COLUMNS: [&str; 4] = ["Candidate", "Priority", "Size", "Why"];

    pub fn of(record: &Record) -> Self {
        let rule = record.rule.as_deref().map(|name| match purpose(record.action, name) {
            Some(purpose) => format!("{name}: {purpose}"),
            None => Name::new(name).to_string(),
        });
        let mut figures = Vec::new();
        // The candidates' table has the work, and the record's own text has the job.
        let work_done = &record.figures.work_done;
        let rest = Figures { work_done: Default::default(), job: None, ..record.figures.clone() };
        list("", &json!(rest), &mut figures);
        let reaction = record.reaction_seconds.map(|it| ("reaction".into(), duration(it)));
        figures.extend(reaction);
        let row = |it: &Considered| {
            let work = work_done.get(&it.name).map(|work| format!(", {} of work", duration(*work)));
            let size = part(it) + &work.unwrap_or_default();
            [it.name.to_string(), it.priority.to_string(), size, why(it, record)]
        };
        Self { rule, figures, candidates: record.candidates.iter().map(row).collect() }
    }
}

fn purpose(action: Action, rule: &str) -> Option<&'static str> {
    Some(match (action, rule) {
        (Action::DropOff | Action::Taint | Action::Untaint | Action::Capacity, _) => return None,
        (Action::Park, _) => {
            "freezes a job until there is room for it, so that none need be evicted"
        }
        (Action::Throttle | Action::Unthrottle | Action::NotThrottled, "cpu") => {
            "limits offline work that online work waits behind"
        }
        (Action::Throttle | Action::Unthrottle | Action::NotThrottled, "disk") => {
            "limits offline IO that slows online IO"
        }
        (Action::Throttle | Action::Unthrottle | Action::NotThrottled, "cache") => {
            "limits a reader that pushes out online work's files"
        }
        _ => match Rule::ALL.into_iter().find(|it| it.to_string() == rule)? {
            Rule::Reserve => "evicts once available memory is down to the reserve",
            Rule::Slope => "evicts ahead of the reserve, when the growth cannot be held",
            Rule::Stall => "evicts work that grew while online work stalled on memory",
            Rule::Reclaim => "evicts work that grows while the kernel cannot reclaim memory",
            Rule::Suspect => "evicts the likeliest taker of memory that no cgroup is charged for",
            Rule::Overrun => "kills work that goes on allocating while it is held",
            Rule::ExtremeKill => {
                "kills the largest offline workload, even a protected one, when nothing else would help"
            }
            Rule::LastResort => {
                "the eBPF probe kills a held process that has allocated far into the reserve"
            }
            Rule::Cpu => {
                "evicts when online work still waits for a CPU with the quota at its lowest"
            }
            Rule::Disk => "evicts when online IO is still slow with the IO limit at its lowest",
            Rule::Scratch => "evicts the job that uses most of a scratch disk that is nearly full",
            Rule::StopAll => "stops all offline work when evictions bring no relief",
            Rule::NeedToStop => "stops what is left at the end of an operator's drain",
        },
    })
}

/// A figure's name ends in its unit, so a new one needs no code here.
fn list(name: &str, value: &Value, figures: &mut Vec<(String, String)>) {
    let bytes = |it: f64| Bytes(it as u64).to_string();
    let with_unit = |number: f64| match name.rsplit_once('_').unwrap_or_default() {
        (_, "second") => {
            (name.replace("bytes_per_second", "rate"), format!("{} a second", bytes(number)))
        }
        (stem, "bytes") => (stem.into(), bytes(number)),
        (stem, "percent") => (stem.into(), Percent(number).to_string()),
        (stem, "seconds") => (stem.into(), duration(number)),
        _ => (name.into(), number.to_string()),
    };
    let (name, text): (String, _) = match value {
        Value::Object(parts) => {
            return parts.iter().for_each(|(key, it)| list(&format!("{name} {key}"), it, figures));
        }
        Value::Number(number) => with_unit(number.as_f64().unwrap_or_default()),
        Value::String(text) => (name.into(), Name::new(text).to_string()),
        other => (name.into(), other.to_string()),
    };
    figures.push((name.trim().replace('_', " "), text));
}

fn why(one: &Considered, record: &Record) -> String {
    let chosen = || record.candidates.iter().filter(|it| it.verdict == Verdict::Chosen);
    let is_smaller = |it: &Considered| {
        one.relief_bytes < it.relief_bytes || one.share_percent < it.share_percent
    };
    let (is_throttle, rule) = (
        matches!(record.action, Action::Throttle | Action::NotThrottled),
        record.rule.as_deref().unwrap_or(""),
    );
    // ExtremeKill passes over a larger workload only for a protected one that overran.
    let was_passed_over = |it: &Considered| {
        matches!(it.verdict, Verdict::NotNeeded | Verdict::Protected)
            && chosen().all(|victim| victim.relief_bytes < it.relief_bytes)
    };
    let by_overrun = ["overrun", "last-resort"].contains(&rule)
        || (rule == "extreme-kill" && record.candidates.iter().any(was_passed_over));
    let by_size = ["extreme-kill", "scratch"].contains(&rule);
    let figures = &record.figures;
    let by_work = !figures.work_done.is_empty();
    let has_grown = |it: &Considered| figures.grown_workload.as_ref() == Some(&it.name);
    let reason = match one.verdict {
        Verdict::Chosen if is_throttle => "it causes a real share of the harm",
        Verdict::NotNeeded if is_throttle => "its share of the harm is too small to matter",
        Verdict::Chosen if by_overrun => "it overran its hold",
        Verdict::NotNeeded if by_overrun => "another overran its hold",
        Verdict::Chosen if rule == "suspect" => "it spent most time in the kernel",
        Verdict::NotNeeded if rule == "suspect" => "another is likelier to have taken the memory",
        Verdict::Chosen if rule == "reclaim" => "it was growing",
        Verdict::NotNeeded if rule == "reclaim" => "one that was growing was enough",
        Verdict::Chosen if by_size => "it uses most",
        Verdict::NotNeeded if by_size && chosen().any(is_smaller) => "another uses more",
        Verdict::NotNeeded if by_size => "the others were enough",
        Verdict::Protected if rule == "extreme-kill" => "this rule may end it, but chose another",
        Verdict::Chosen if has_grown(one) && figures.repeat_offender.is_some() => {
            "its job has caused a shortage before, so it goes first"
        }
        Verdict::NotNeeded if figures.repeat_offender.is_some() => {
            "a job that keeps causing a shortage goes first"
        }
        Verdict::Chosen if has_grown(one) => {
            "lowest priority first, then the one whose growth is the cause"
        }
        Verdict::Chosen if by_work => {
            "lowest priority first, then most memory for the least work lost"
        }
        Verdict::Chosen => "lowest priority first, then the largest",
        Verdict::NotNeeded if chosen().all(|it| it.priority < one.priority) => {
            "its priority is higher"
        }
        Verdict::NotNeeded if by_work && !chosen().any(has_grown) => {
            "another loses less work for the memory that it frees"
        }
        Verdict::NotNeeded if chosen().any(is_smaller) => "a larger one was enough",
        Verdict::NotNeeded if chosen().any(has_grown) => {
            "the one whose growth is the cause goes first"
        }
        Verdict::NotNeeded => "the others were enough",
        Verdict::WouldNotHelp if figures.unaccounted_bytes.is_some() => {
            "whatever is taking the memory would take this too"
        }
        Verdict::WouldNotHelp => "it would give back too little",
        Verdict::Protected => "ordinary eviction skips it",
        Verdict::NeverKill | Verdict::Unmeasured | Verdict::Refused => {
            return one.verdict.to_string();
        }
    };
    format!("{}: {reason}", one.verdict)
}
