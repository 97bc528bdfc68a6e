//! The names of ordinary users' workloads, which say whose they are.
//!
//! Only root can make the first part of such a name, so a user cannot claim another's workload.

const JOB_PREFIX: &str = "levee-user-";

/// Returns how the names of the jobs that this user starts with `levee exec` begin.
pub fn job_prefix(uid: u32) -> String {
    format!("{JOB_PREFIX}{uid}-")
}

/// Returns the workload name for something that a user has named, such as a rootless container.
pub fn qualified(uid: u32, name: &str) -> String {
    if uid == 0 { name.into() } else { format!("user@{uid}/{name}") }
}

/// Returns the user whom a workload's name points to, if any.
pub fn of(workload: &str) -> Option<u32> {
    workload.split('/').find_map(|part| {
        let of_manager = || part.strip_prefix("user@").map(|it| it.trim_end_matches(".service"));
        let of_job = part.strip_prefix(JOB_PREFIX).and_then(|rest| rest.split('-').next());
        of_job.or_else(of_manager)?.parse().ok()
    })
}
