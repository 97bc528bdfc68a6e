//! What `levee exec` and `levee wait` ask the agent, and what it replies.

use levee_policies::admission::{Answer, Request};
use levee_policies::units::Moment;
use serde::{Deserialize, Serialize};

use super::status::ActiveTaint;

#[derive(Serialize, Deserialize)]
#[serde(tag = "question", rename_all = "kebab-case")]
pub enum Question {
    /// May this job start? It keeps its place in the queue only if it `will_wait`.
    Admit { request: Request, will_wait: bool },
    /// Has the workload that `levee exec` gave this name been evicted since then?
    WasEvicted { name: String, since: Moment },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    Admission { answer: Answer, taints: Vec<ActiveTaint> },
    WasEvicted(bool),
}
