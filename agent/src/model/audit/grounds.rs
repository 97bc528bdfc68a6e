//! Putting a decision's figures into words.

use std::time::Duration;

use levee_policies::contention::describe_harm;
use levee_policies::decision::{Considered, Figures, JobFacts, Rule};
use levee_policies::snapshot::Pool;
use levee_policies::units::{Bytes, Name};
use nix::unistd::User;

pub fn reason(rule: Rule, figures: &Figures) -> String {
    let standing = standing(figures);
    match rule {
        Rule::Reserve => match (&figures.repeat_offender, &figures.grown_workload) {
            (Some(job), _) => format!("{standing}, and {job} has caused such a shortage before"),
            (None, Some(grown)) => format!("{standing}, after {grown} grew"),
            (None, None) => standing,
        },
        Rule::Reclaim => {
            format!("it grew while the kernel failed to reclaim memory, although {standing}")
        }
        Rule::Suspect => {
            format!(
                "{standing}, and it is the likeliest cause, having spent by far the most time in the kernel"
            )
        }
        Rule::Slope => format!(
            "{standing}, falling by {} a second, and that growth cannot be held",
            figures.falling_bytes_per_second.unwrap_or_default()
        ),
        Rule::Stall => format!(
            "it grew while {} spent {} of its time stalled on memory",
            figures.stalled_workload.as_ref().map_or("online work", |name| name.as_str()),
            figures.stalled_percent.unwrap_or_default()
        ),
        Rule::Overrun => format!("it went on allocating while held, and {standing}"),
        Rule::ExtremeKill => format!("{standing}, and evicting unprotected work would not help"),
        Rule::LastResort => format!(
            "it went on allocating while held, so the eBPF probe killed it, {} into the reserve",
            figures.needed_bytes.unwrap_or_default()
        ),
        Rule::Cpu | Rule::Disk => {
            format!(
                "{}, although its throttle was already at the lowest allowed",
                describe_harm(figures)
            )
        }
        Rule::StopAll => format!("{}, and evictions have not helped", describe_harm(figures)),
        Rule::Scratch if let Some(inodes) = &figures.inodes => format!(
            "its job is disk-heavy: it has {} inodes on {}, where {} of them are in use",
            figures.scratch_inodes.unwrap_or_default(),
            inodes.name,
            inodes.used()
        ),
        Rule::Scratch => figures.volume.as_ref().map_or(String::new(), |volume| {
            let size = figures.scratch_bytes.unwrap_or_default();
            format!(
                "its job is disk-heavy: it has {size} on {}, which is {} full",
                volume.name,
                volume.used()
            )
        }),
        Rule::NeedToStop => {
            "an operator set the need-to-stop taint, and the drain period is over".into()
        }
    }
}

pub fn standing(figures: &Figures) -> String {
    let mut text = figures.pool.as_ref().map(Pool::to_string).unwrap_or_default();
    if let Some(lead) = figures.lead_bytes {
        text += &format!(", with offline work still growing less than {lead} from the reserve");
    }
    if let Some(taken) = figures.unaccounted_bytes {
        text += &format!(
            ", and since the earlier evictions {taken} has been taken without being charged to any cgroup"
        );
    }
    if let Some(returning) = figures.returning_bytes.filter(|bytes| *bytes > Bytes::ZERO) {
        text += &format!(", with {returning} to come from earlier victims");
    }
    text
}

/// Writes a time in the unit that suits its length.
pub fn duration(seconds: f64) -> String {
    match Duration::try_from_secs_f64(seconds.round()) {
        Ok(long) if seconds >= 120.0 => humantime::format_duration(long).to_string(),
        _ if seconds >= 1.0 || seconds == 0.0 => format!("{seconds:.1} s"),
        _ => format!("{:.1} ms", seconds * 1e3),
    }
}

/// Names a job by its command, its user and its age. Looking the user up may be slow, so the agent
/// itself never calls this.
pub fn job(JobFacts { command, uid, age_seconds, cpu_seconds }: &JobFacts) -> String {
    let command =
        command.as_ref().map_or("an unknown command".into(), |command| format!("`{command}`"));
    let user = uid.map(|uid| match User::from_uid(uid.into()) {
        Ok(Some(user)) => format!(" of user {}", Name::new(&user.name)),
        _ => format!(" of user {uid}"),
    });
    let (age, cpu) = (duration(*age_seconds), duration(*cpu_seconds));
    format!(
        "{command}{}, which was {age} old and had used {cpu} of CPU time",
        user.unwrap_or_default()
    )
}

/// Describes a candidate's part in a shortage: the memory it would free, or its share of the harm.
pub fn part(Considered { relief_bytes, share_percent, .. }: &Considered) -> String {
    let relief = relief_bytes.map_or("unknown".into(), |bytes| bytes.to_string());
    share_percent.map_or(format!("{relief} to give back"), |share| format!("{share} of the cause"))
}
