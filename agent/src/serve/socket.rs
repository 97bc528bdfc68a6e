//! The control socket. A client sends one line of JSON, which is a command or a job's question. The
//! reply to a command is the agent's status.

use std::fmt;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::{ACCEPT_PAUSE, ControlHandle, QuestionRequest};
use crate::model::admission::{Question, Reply};
use crate::model::status::Status;
use crate::sys::state_dir::StateDir;

pub use crate::model::command::Command;

const NAME: &str = "control.sock";
const USERS_NAME: &str = "users.sock";
const MAX_REQUEST_BYTES: u64 = 4096;
pub(super) const DEADLINE: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Message {
    Command(Command),
    Question(Question),
}

/// Runs `action` on a socket's path. The path goes through the open directory, since a socket's
/// path may have only 107 bytes.
fn at_socket<T>(
    dir: &StateDir,
    name: &str,
    action: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    let dir = File::options().read(true).custom_flags(nix::libc::O_PATH).open(&dir.runtime)?;
    action(Path::new(&format!("/proc/self/fd/{}/{name}", dir.as_raw_fd())))
}

/// Creates the control socket. The caller holds the directory's lock, so any existing socket was
/// left by a dead agent, and is replaced.
pub fn bind(dir: &StateDir) -> Result<UnixListener> {
    unbind(dir);
    bind_with_mode(dir, NAME, 0o600)
}

/// Creates the socket for ordinary users. Call it after [`bind`].
pub(crate) fn bind_for_users(dir: &StateDir) -> Result<UnixListener> {
    bind_with_mode(dir, USERS_NAME, 0o666)
}

fn bind_with_mode(dir: &StateDir, name: &str, mode: u32) -> Result<UnixListener> {
    let bound = at_socket(dir, name, |path| {
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(mode)).map(|()| listener)
    });
    bound.with_context(|| format!("creating {}", dir.runtime.join(name).display()))
}

pub fn unbind(dir: &StateDir) {
    for name in [NAME, USERS_NAME] {
        let _ = fs::remove_file(dir.runtime.join(name));
    }
}

/// Whether this process must use the socket for ordinary users.
pub(crate) fn is_ordinary_user(dir: &StateDir) -> bool {
    let (me, socket) = (nix::unistd::geteuid(), fs::metadata(dir.runtime.join(NAME)));
    !me.is_root() && socket.is_ok_and(|socket| socket.uid() != me.as_raw())
}

/// Whether this process may give commands to the directory's agent, or could if one were running.
pub(crate) fn may_command(dir: &StateDir) -> bool {
    let me = nix::unistd::geteuid();
    let agents_file = fs::metadata(dir.runtime.join(NAME)).or_else(|_| fs::metadata(&dir.runtime));
    me.is_root() || !agents_file.is_ok_and(|file| file.uid() != me.as_raw())
}

pub(super) async fn read_message(stream: &mut UnixStream) -> Result<Message> {
    let mut line = String::new();
    BufReader::new(stream.take(MAX_REQUEST_BYTES)).read_line(&mut line).await?;
    Ok(serde_json::from_str(&line)?)
}

/// Serves commands alone.
pub async fn serve(listener: UnixListener, control: ControlHandle) {
    serve_with_questions(listener, control, mpsc::channel(1).0).await;
}

pub(crate) async fn serve_with_questions(
    listener: UnixListener,
    control: ControlHandle,
    questions: mpsc::Sender<QuestionRequest>,
) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(timeout(
                DEADLINE,
                answer(stream, control.clone(), questions.clone()),
            ))),
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn answer(
    mut stream: UnixStream,
    control: ControlHandle,
    questions: mpsc::Sender<QuestionRequest>,
) -> Result<()> {
    let peer = stream.peer_cred()?;
    ensure!(peer.uid() == 0 || peer.uid() == nix::unistd::geteuid().as_raw(), "a stranger");
    let reply = match read_message(&mut stream).await? {
        Message::Command(command) => serde_json::to_vec(&*control.after(command).await?)?,
        Message::Question(mut question) => {
            // The client may be in another PID namespace, and so know itself by another number.
            if let (Question::Admit { request, .. }, Some(pid)) = (&mut question, peer.pid()) {
                request.pid = pid.cast_unsigned();
            }
            serde_json::to_vec(&QuestionRequest::ask(&questions, question).await?)?
        }
    };
    Ok(stream.write_all(&reply).await?)
}

/// Sends a command to the running agent, and returns its status. This is the client's side of the socket.
pub fn ask(dir: &StateDir, command: &Command) -> Result<Status> {
    exchange(dir, command)
}

pub(crate) fn ask_question(dir: &StateDir, question: &Question) -> Result<Reply> {
    exchange(dir, question)
}

fn exchange<Response: DeserializeOwned>(
    dir: &StateDir,
    message: &impl Serialize,
) -> Result<Response> {
    let place = dir.runtime.display();
    let name = if is_ordinary_user(dir) { USERS_NAME } else { NAME };
    let connected = at_socket(dir, name, |path| std::os::unix::net::UnixStream::connect(path));
    let mut stream = connected.map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => anyhow!("only root may talk to the agent in {place}"),
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
            anyhow!("no agent is running with {place}: start one with `levee run`, or name its --state-dir")
        }
        _ => anyhow!("cannot reach the agent in {place}: {error}"),
    })?;
    stream.set_read_timeout(Some(DEADLINE))?;
    writeln!(stream, "{}", serde_json::to_string(message)?)?;
    let reply: Value = serde_json::from_reader(io::BufReader::new(stream))
        .with_context(|| format!("the agent in {place} gave no answer within {DEADLINE:?}"))?;
    if let Ok(Reply::Refused(reason)) = Reply::deserialize(&reply) {
        return Err(Refusal(reason).into());
    }
    Ok(serde_json::from_value(reply)?)
}

/// The agent's reason for not doing what it was asked. Asking again will not help.
#[derive(Debug)]
pub(crate) struct Refusal(String);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}
