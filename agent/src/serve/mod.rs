//! The agent's servers: read-only HTTP, a root-only socket for whatever changes state, and a socket
//! for ordinary users' own jobs.

pub mod http;
pub mod metrics;
pub mod socket;
pub(crate) mod users;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{mpsc, oneshot, watch};

use crate::model::admission::{Question, Reply};
use crate::model::command::Command;
use crate::model::status::Status;

pub use crate::compat::in_serve::*;

/// The pause after a failed `accept`, for example when file descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A command on its way to the control loop.
pub struct CommandRequest {
    pub command: Command,
    pub done: oneshot::Sender<()>,
}

/// A job's question on its way to the control loop.
pub(crate) struct QuestionRequest {
    pub question: Question,
    pub reply: oneshot::Sender<Reply>,
}

impl QuestionRequest {
    async fn ask(control_loop: &mpsc::Sender<Self>, question: Question) -> Result<Reply> {
        let (reply, replied) = oneshot::channel();
        control_loop.send(Self { question, reply }).await?;
        Ok(replied.await?)
    }
}

/// The handle through which the servers read the status and send commands to the control loop.
#[derive(Clone)]
pub struct ControlHandle {
    pub latest: watch::Receiver<Arc<Status>>,
    pub orders: mpsc::Sender<CommandRequest>,
}

impl ControlHandle {
    /// Returns the latest status. Its measurements may be some seconds old, if the control loop is resting.
    fn last(&self) -> Arc<Status> {
        self.latest.borrow().clone()
    }

    /// Sends a command, and returns the status once it has been carried out. [`Command::Status`]
    /// makes a resting loop measure the node.
    async fn after(&self, command: Command) -> Result<Arc<Status>> {
        let (done, is_done) = oneshot::channel();
        self.orders.send(CommandRequest { command, done }).await?;
        Ok(is_done.await.map(|()| self.last())?)
    }
}
