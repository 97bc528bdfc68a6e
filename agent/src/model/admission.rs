//! What `levee exec` and `levee wait` ask the agent, and what it replies.

use levee_policies::admission::{Answer, Request};
use levee_policies::units::{Moment, Name};
use serde::{Deserialize, Serialize};

use super::audit::Record;
use super::status::ActiveTaint;

const MAX_NAME: usize = 200;

/// Checks the name of a workload that `levee exec` starts.
pub fn plain_name(text: &str) -> Result<String, &'static str> {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "-_".contains(it);
    let valid = !text.is_empty() && text.len() <= MAX_NAME && text.chars().all(is_plain);
    valid.then(|| text.into()).ok_or("use up to 200 letters, digits, `-` and `_`")
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "question", rename_all = "kebab-case")]
pub enum Question {
    /// May this job start? It keeps its place in the queue only if it `will_wait`.
    Admit { request: Request, will_wait: bool },
    /// Has the workload that `levee exec` gave this name been evicted since then?
    WasEvicted { name: String, since: Moment },
    /// An ordinary user asks to be moved into a new offline workload of this name.
    Enter { name: String },
    /// An ordinary user asks for the audit records of their own jobs.
    OwnRecords,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    Admission {
        answer: Answer,
        taints: Vec<ActiveTaint>,
    },
    /// The notice for the job's owner, if the job was evicted.
    WasEvicted(Option<Name>),
    Entered,
    Records(Vec<Record>),
    Refused(String),
}
