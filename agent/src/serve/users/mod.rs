//! The socket for ordinary users. It takes the control socket's messages, and trusts none of them:
//! who is calling comes from the kernel.
//!
//! It is a socket of its own, so that an operator never waits behind a user.

mod caller;
mod turns;
mod view;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use levee_policies::admission::Request;
use levee_policies::units::Name;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Mutex, mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use self::caller::Caller;
use self::turns::{ACCEPT_GAP, Connections, Turns};
use super::socket::{DEADLINE, Message, read_message};
use super::{ACCEPT_PAUSE, ControlHandle, QuestionRequest};
use crate::act::entrance::Entrance;
use crate::model::admission::{Question, Reply, plain_name};
use crate::model::command::Command;
use crate::model::config::Config;
use crate::model::owner;
use crate::model::roster::Roster;
use crate::model::status::Status;
use crate::platform::host::Rules;
use crate::sys::state_dir::StateDir;

/// What the server needs from the control loop, besides the status.
#[derive(Clone)]
pub struct NodeState {
    pub config: Arc<Config>,
    pub roster: Arc<Roster>,
}

pub struct Server {
    control: ControlHandle,
    questions: mpsc::Sender<QuestionRequest>,
    node: watch::Receiver<NodeState>,
    dir: StateDir,
    /// Turns at the control loop's thread, and at reading the audit log.
    loop_turns: Turns,
    log_turns: Turns,
}

impl Server {
    pub fn new(
        control: ControlHandle,
        questions: mpsc::Sender<QuestionRequest>,
        node: watch::Receiver<NodeState>,
        dir: StateDir,
    ) -> Arc<Self> {
        let (loop_turns, log_turns) = Default::default();
        Arc::new(Self { control, questions, node, dir, loop_turns, log_turns })
    }

    pub async fn serve(self: Arc<Self>, listener: UnixListener) {
        let mut connections = Connections::default();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            if let Ok(caller) = Caller::of(&stream) {
                let server = self.clone();
                connections.add(caller.uid, |own_turn| server.converse(stream, caller, own_turn));
            }
            sleep(ACCEPT_GAP).await;
        }
    }

    async fn converse(
        self: Arc<Self>,
        mut stream: UnixStream,
        caller: Caller,
        own_turn: Arc<Mutex<()>>,
    ) {
        let Ok(Ok(message)) = timeout(DEADLINE, read_message(&mut stream)).await else { return };
        let Ok(own_turn) = timeout(DEADLINE, own_turn.lock_owned()).await else { return };
        // The work is a task of its own, so that closing the connection does not end the turn early.
        let answered = tokio::spawn(async move {
            let _own_turn = own_turn;
            let refusal = |error| serde_json::to_vec(&Reply::Refused(format!("{error:#}")));
            self.answer(message, caller).await.or_else(refusal)
        });
        if let Ok(Ok(reply)) = answered.await {
            let _ = timeout(DEADLINE, stream.write_all(&reply)).await;
        }
    }

    async fn answer(&self, message: Message, caller: Caller) -> Result<Vec<u8>> {
        let node = self.node.borrow().clone();
        ensure!(node.config.allow_users, "only root may use this agent, as allow_users is false");
        let question = match message {
            Message::Command(Command::Status) => {
                let _turn = self.loop_turns.take().await;
                let status = self.control.after(Command::Status).await?;
                let mut view = view::status(&status, &node.roster, caller.uid);
                view.offline_roots = Vec::from_iter(users_root(&status, &node).map(|root| root.0));
                return Ok(serde_json::to_vec(&view)?);
            }
            Message::Command(_) => bail!("only root may change what the agent does"),
            Message::Question(question) => question,
        };
        let reply = match question {
            Question::Admit { request, will_wait } => {
                let _turn = self.loop_turns.take().await;
                let request = self.vet(request, &caller, &node)?;
                QuestionRequest::ask(&self.questions, Question::Admit { request, will_wait })
                    .await?
            }
            Question::WasEvicted { name, since } => {
                let _turn = self.loop_turns.take().await;
                ensure_own(&name, &caller)?;
                QuestionRequest::ask(&self.questions, Question::WasEvicted { name, since }).await?
            }
            Question::Enter { name } => {
                let root = {
                    let _turn = self.loop_turns.take().await;
                    self.root_for(&name, &caller, &node)?
                };
                // A job that left its offline workload would escape that workload's eviction.
                if !node.config.dry_run && !caller.is_offline(&node.roster) {
                    spawn_blocking(move || caller.enter(&root, &name)).await??;
                }
                Reply::Entered
            }
            Question::OwnRecords => {
                let (_turn, log) = (self.log_turns.take().await, self.dir.audit_log());
                Reply::Records(spawn_blocking(move || view::records(&log, caller.uid)).await??)
            }
        };
        Ok(serde_json::to_vec(&reply)?)
    }

    /// Returns the root for a user's job, unless its name would give it a better standing there.
    fn root_for(&self, name: &str, caller: &Caller, node: &NodeState) -> Result<Entrance> {
        ensure_own(name, caller)?;
        let root =
            users_root(&self.control.last(), node).context("the agent has no offline root")?;
        let unnamed = owner::job_prefix(caller.uid);
        ensure!(
            standing(&root.cgroup_of(name), node) <= standing(&root.cgroup_of(&unnamed), node),
            "only root may use a name for which the configuration has a priority or protection"
        );
        Ok(root)
    }

    /// Replaces everything in the request that could affect another's job.
    fn vet(&self, request: Request, caller: &Caller, node: &NodeState) -> Result<Request> {
        ensure!(request.priority <= 0, "only root may give a job a priority above 0");
        let cgroup = match request.becomes_the_job && !caller.is_offline(&node.roster) {
            true => {
                let name = request.cgroup.file_stem().unwrap_or_default().to_string_lossy();
                self.root_for(&name, caller, node)?.cgroup_of(&name).into()
            }
            false => {
                caller.home(node.roster.root.as_deref().context("the node has no cgroups")?)?
            }
        };
        let job = Name::from(owner::qualified(caller.uid, request.job.as_str()));
        Ok(Request {
            pid: caller.pid.cast_unsigned(),
            user: Some(caller.uid),
            cgroup,
            job,
            ..request
        })
    }
}

fn ensure_own(name: &str, caller: &Caller) -> Result<()> {
    plain_name(name).map_err(|why| anyhow!(why))?;
    ensure!(name.starts_with(&owner::job_prefix(caller.uid)), "{name} is not your job");
    Ok(())
}

/// Returns the offline root for users' jobs: the one whose jobs are evicted first.
fn users_root(status: &Status, node: &NodeState) -> Option<Entrance> {
    let roots = status.offline_roots.iter().cloned().map(Entrance);
    roots.min_by_key(|root| standing(&root.cgroup_of(&owner::job_prefix(0)), node))
}

/// Orders the workloads that could be at a path by how well the configuration treats them.
fn standing(cgroup: &str, NodeState { config, roster }: &NodeState) -> impl Ord + use<> {
    let scope = roster.root.as_ref().map(|root| root.full_path()).unwrap_or_default();
    let path = Path::new(cgroup);
    let policy = Rules::new(&config.host).describe(path.strip_prefix(scope).unwrap_or(path));
    (policy.never_kill, config.protect.covers(&policy), policy.never_hold, policy.priority)
}
